"""A blocking call that Ctrl-C interrupts, at any line and however often, leaves nothing going on."""

import asyncio
import contextlib
import itertools
import signal
import sys
import threading

import numpy as np
import pytest
from support import PATIENCE

import kvflow
from kvflow.blocking import runner


@contextlib.contextmanager
def interrupted(first, second):
    """Raises before that many lines of the runner have run, and again that many calls later."""
    lines, calls, raised = itertools.count(), itertools.count(), []

    def again(frame, event, _):
        if event == "call" and frame.f_code.co_filename == runner.__file__ and next(calls) == second:
            raise KeyboardInterrupt

    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_filename == runner.__file__ and next(lines) == first:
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
            for _ in range(int(PATIENCE * 100)):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                if handled.acquire(timeout=0.01):
                    break

    previous = signal.signal(signal.SIGUSR1, handle)
    try:
        with kvflow.blocking.Engine() as engine:
            cache = engine.register_cache("kv", [blocks])
            engine._runner._running[0].call_soon_threadsafe(signal_twice)
            assert busy.wait(PATIENCE)
            with pytest.raises(error):
                if submitted:
                    engine.submit(engine.copy_blocks, cache, cache, [0], [1])
                else:
                    engine.copy_blocks(cache, cache, [0], [1])
            blocks[1] = 9
            engine.unregister(cache)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (blocks[1] == 9).all()
