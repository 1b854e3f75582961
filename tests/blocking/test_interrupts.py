"""A blocking call that Ctrl-C interrupts, at any line and however often, leaves nothing going on."""

import asyncio
import contextlib
import itertools
import signal
import sys
import threading

import numpy as np
import pytest
from support import WAIT_TIMEOUT

import kvflow
from kvflow.blocking import runner
from kvflow.engine import transfers


@contextlib.contextmanager
def interrupted(first, second, module=runner):
    """Raises before that many lines of the module have run, and again that many calls later."""
    lines, calls, raised = itertools.count(), itertools.count(), []

    def again(frame, event, _):
        if event == "call" and frame.f_code.co_filename == module.__file__ and next(calls) == second:
            raise KeyboardInterrupt

    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_filename == module.__file__ and next(lines) == first:
            raised.append(True)
            sys.setprofile(again)
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    try:
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(trace)
            yield raised
    finally:
        sys.settrace(previous)
        sys.setprofile(None)


def other_tasks(engine):
    async def count():
        return len(asyncio.all_tasks()) - 1

    return engine._runner.run(count())


# A coroutine that is interrupted before the runner has it is never started.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
twice = pytest.mark.parametrize("second", [None, 0, 1, 2, 3, 4])


@twice
def test_an_interrupted_submit_leaves_no_call_behind(second):
    with kvflow.blocking.Engine() as engine:
        idle = other_tasks(engine)
        for first in itertools.count():
            with interrupted(first, second) as raised:
                engine.submit(engine.receive)
            if not raised:
                break
            assert other_tasks(engine) == idle, first
        assert first > 10


@twice
def test_an_interrupted_call_opens_no_memory_that_its_caller_cannot_close(second):
    with kvflow.blocking.Engine(listen="127.0.0.1:0") as engine:
        cache = engine.register_cache("kv", [np.zeros((2, 64), np.uint8)])
        for call in (
            lambda: engine.register_region("flat", bytearray(64), access="rw"),
            lambda: engine.reserve(cache.select([0])),
        ):
            before = engine.stats()
            for first in itertools.count():
                with interrupted(first, second) as raised:
                    call()
                if not raised:
                    break
                assert engine.stats() == before, first
            assert engine.stats() != before


@twice
def test_an_interrupted_close_still_lets_go_of_the_memory(second):
    for first in itertools.count(8, 3):  # Until then, it has not begun.
        engine, buffer = kvflow.blocking.Engine().start(), bytearray(64)
        engine.register_region("flat", buffer)
        with interrupted(first, second) as raised:
            engine.close()
        buffer.clear()
        assert "kvflow-loop" not in [thread.name for thread in threading.enumerate()]
        if not raised:
            break


@contextlib.contextmanager
def slow_copy():
    """An engine and a copy of single bytes, which takes long enough to be caught under way."""
    blocks = np.zeros((2, 1 << 23), np.uint8)[:, ::2]
    blocks[0] = 7
    with kvflow.blocking.Engine() as engine:
        cache = engine.register_cache("kv", [blocks])
        yield engine, blocks, lambda: engine.copy_blocks(cache, cache, [0], [1])


def test_a_transfer_on_the_callers_thread_may_be_interrupted_at_any_line():
    with slow_copy() as (engine, _, copy):
        for first in itertools.count():
            with interrupted(first, None, transfers) as raised:
                copy()
            assert engine.stats()["operations"] == 0, first
            if not raised:
                break
        assert first > 10


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, TimeoutError])
def test_signals_cancel_a_transfer_that_waits_on_the_callers_thread(error):
    def handle(_, frame):
        if frame.f_code.co_name == "run_blocking":
            raise error

    previous = signal.signal(signal.SIGUSR1, handle)
    done = threading.Event()

    def keep_signalling():
        while not done.wait(0.0002):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    signaller = threading.Thread(target=keep_signalling)
    try:
        with slow_copy() as (engine, blocks, copy):
            signaller.start()
            cut_short = False
            for _ in range(200):
                blocks[1] = 0
                with contextlib.suppress(error):
                    copy()
                landed = np.count_nonzero(blocks[1])
                assert engine.stats()["operations"] == 0
                assert np.count_nonzero(blocks[1]) == landed
                if cut_short := landed < blocks[1].size and engine.stats()["transfers_failed"]:
                    break
            assert cut_short
    finally:
        done.set()
        signaller.join()
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, TimeoutError])
@pytest.mark.parametrize("submitted", [False, True])
def test_no_byte_lands_after_real_signals(error, submitted):
    """The loop is busy while they come, as it is with another thread's call."""
    blocks, handled, busy = (
        np.array([[7] * 64, [0] * 64], np.uint8),
        threading.Semaphore(0),
        threading.Event(),
    )

    def handle(_, frame):
        if frame.f_code.co_name == "wait" and frame.f_code.co_filename == runner.__file__:
            handled.release()
            raise error

    def signal_twice():
        busy.set()
        for _ in range(2):
            for _ in range(int(WAIT_TIMEOUT * 100)):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                if handled.acquire(timeout=0.01):
                    break

    previous = signal.signal(signal.SIGUSR1, handle)
    try:
        with kvflow.blocking.Engine() as engine, kvflow.blocking.Store(engine, capacity="1MiB") as store:
            cache = engine.register_cache("kv", [blocks])
            store.put("key", blocks[0])
            engine._runner._running[0].call_soon_threadsafe(signal_twice)
            assert busy.wait(WAIT_TIMEOUT)
            with pytest.raises(error):
                if submitted:
                    engine.submit(engine.copy_blocks, cache, cache, [0], [1])
                else:
                    store.batch_get(["key"], [blocks[1]])
            blocks[1] = 9
            engine.unregister(cache)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (blocks[1] == 9).all()
