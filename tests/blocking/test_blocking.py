"""kvflow.blocking.Engine, called with no event loop running."""

import asyncio
import concurrent.futures
import os
import subprocess
import sys
import threading
import time

import pytest
from support import (
    FAR,
    LARGE,
    NEAR,
    REUSED,
    WAIT_TIMEOUT,
    Pool,
    Side,
    any_transport,
    both_sizes,
    eventually,
    moved,
    tcp_only,
)

import kvflow
import kvflow.blocking
from kvflow.engine.lowlevel import PULL

ALL = range(16)


@pytest.fixture
def run(new_lab):
    """Runs one of the harness's awaitables; its loop stands still in between."""

    async def call(function, args, kwargs):
        return await function(*args, **kwargs)

    with asyncio.Runner() as runner:
        runner.run(new_lab.__aenter__())
        yield lambda function, *args, **kwargs: runner.run(call(function, args, kwargs))
        runner.run(new_lab.__aexit__(None, None, None))


@pytest.fixture
def far(new_lab, run):
    child = run(new_lab.far)
    run(child.add_cache)
    return child


@pytest.fixture
def pool(block_nbytes):
    return Pool(NEAR, block_nbytes=block_nbytes)


@pytest.fixture
def new_engine(new_lab, run):
    return lambda **options: kvflow.blocking.Engine("near", **new_lab.options(**options))


@both_sizes
def test_blocks_move_without_await(new_engine, far, pool, run, transport):
    with new_engine() as engine:
        cache, peer = engine.register_cache("kv", pool.layers), engine.link(far.address)
        remote = peer.cache("kv")
        assert engine.peers == {"far": peer}
        assert engine.pull_blocks(remote, cache, [0, 1], [2, 3]).transport == peer.transport == transport
        engine.push_blocks(cache, remote, [4], [5])
        engine.copy_blocks(cache, cache, [6], [7])
        engine.unregister(cache)
        engine.unlink(peer)
        peer.closed()
        assert not engine.peers
    assert pool.received() == moved(FAR, [0, 1], [2, 3]) | moved(NEAR, [6], [7])
    assert run(far.received) == moved(NEAR, [4], [5])


def test_regions_and_messages_work_without_await(new_engine, far, run):
    async def answer(side):
        peer, value = await side.engine.receive()
        await side.engine.send(peer, [value, bytes(side.buffer)])

    def register(side):
        side.buffer = bytearray(b"far.")
        side.engine.register_region("flat", side.buffer, access="rw")

    run(far.run, register)
    with new_engine() as engine:
        peer, buffer = engine.link(far.address), bytearray(b"___!")
        local, remote = engine.register_region("flat", buffer), peer.region("flat")
        assert list(peer.regions()) == ["flat"]
        engine.read(remote, local, [(0, 0, 3)])
        engine.write(local, remote, [(3, 3, 1)], notify="written")
        run(far.run, answer)
        assert engine.receive() == (peer, ["written", b"far!"])
    assert buffer == b"far!"


def test_peers_are_served_while_the_caller_does_something_else(new_engine, far, pool, run):
    with new_engine(listen=None) as engine:
        engine.register_cache("kv", pool.layers, access="r")
        engine.listen("127.0.0.1:0")
        run(far.connect, engine.address)
        engine.stop_listening()
        run(far.run, lambda side: side.engine.pull_blocks(side.remote, side.cache, [0], [1]))
    assert run(far.received) == moved(NEAR, [0], [1])


@any_transport
def test_errors_are_the_asyncio_engines(new_engine, far, pool):
    with pytest.raises(kvflow.InvalidArgumentError, match=far.address), new_engine(listen=far.address):
        pass
    with new_engine() as engine:
        cache, remote = engine.register_cache("kv", pool.layers), engine.link(far.address).cache("kv")
        with pytest.raises(kvflow.InvalidArgumentError, match="99"):
            engine.pull_blocks(remote, cache, [99], [0])
        with pytest.raises(kvflow.InvalidArgumentError, match="99"):
            engine.submit(engine.pull_blocks, remote, cache, [99], [0]).result()
        with pytest.raises(kvflow.DeadlineError):
            engine.receive(timeout=0.01)
    with pytest.raises(kvflow.ClosedError):
        engine.pull_blocks(remote, cache, [0], [0])


@both_sizes
def test_many_threads_share_one_engine(new_engine, far, pool):
    def work(block):
        cache = engine.register_cache(f"view-{block}", pool.layers)
        remote = engine.link(far.address).cache("kv")
        for _ in range(20):
            engine.pull_blocks(remote, cache, [15 - block], [block])
        engine.unregister(cache)

    with new_engine() as engine, concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(work, ALL))
    assert pool.received() == moved(FAR, ALL[::-1], ALL)


@both_sizes
def test_transfers_need_nothing_of_the_engines_loop(new_engine, far, pool, run):
    with new_engine() as engine:
        cache, remote = engine.register_cache("kv", pool.layers), engine.link(far.address).cache("kv")
        engine._runner._running[0].call_soon_threadsafe((stalled := threading.Event()).wait)
        try:
            engine.pull_blocks(remote, cache, [0, 1], [2, 3])
            engine.push_blocks(cache, remote, [4], [5])
            engine.copy_blocks(cache, cache, [6], [7])
        finally:
            stalled.set()
    assert pool.received() == moved(FAR, [0, 1], [2, 3]) | moved(NEAR, [6], [7])
    assert run(far.received) == moved(NEAR, [4], [5])


@tcp_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_and_a_close_are_safe_while_threads_wait(new_engine, far, pool, run):
    with concurrent.futures.ThreadPoolExecutor(4) as threads, new_engine() as engine:
        cache, remote = engine.register_cache("kv", pool.layers), engine.link(far.address).cache("kv")
        run(far.freeze)
        pulls = [threads.submit(engine.pull_blocks, remote, cache, [0], [block]) for block in range(4)]
        run(eventually, lambda: engine.stats()["operations"] == 4)
        if (child := os.fork()) == 0:
            try:
                engine.pull_blocks(remote, cache, [0], [0])
            except kvflow.ClosedError:
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    far.thaw()
    assert [type(pull.exception()) for pull in pulls] == [kvflow.PeerLostError] * 4
    assert not pool.received()


@both_sizes
def test_closing_fails_threads_that_keep_submitting(new_engine, far, pool):
    def work(block):
        while True:
            engine.pull_blocks(remote, cache, [0], [block])
            engine.copy_blocks(cache, cache, [8], [block])
            pulled.release()

    for _ in range(5):
        pulled = threading.Semaphore(0)
        with concurrent.futures.ThreadPoolExecutor(4) as threads, new_engine() as engine:
            cache, remote = engine.register_cache("kv", pool.layers), engine.link(far.address).cache("kv")
            workers = [threads.submit(work, block) for block in range(4)]
            assert all(pulled.acquire(timeout=WAIT_TIMEOUT) for _ in range(20))
        assert {type(each.exception()) for each in workers} <= {kvflow.ClosedError, kvflow.PeerLostError}


@tcp_only
@pytest.mark.parametrize("blocks", [False, True], ids=["awaited", "blocking"])
@pytest.mark.parametrize("error", [kvflow.CapacityError, MemoryError])
def test_a_batch_that_cannot_all_begin_stops_those_that_have(new_engine, far, pool, run, blocks, error):
    def refuse(_):
        raise error("no room")

    with new_engine() as engine:
        cache, remote = engine.register_cache("kv", pool.layers), engine.link(far.address).cache("kv")
        transfers = engine._lowlevel.transfers
        batch = [transfers.blocks(PULL, remote, cache, [0], [block], None, None, None) for block in range(2)]
        batch.append(((refuse,), PULL, remote, cache))
        run(far.freeze)
        with pytest.raises(error, match="no room"):
            if blocks:
                transfers.run_all_blocking(batch, WAIT_TIMEOUT)
            else:
                engine._runner.run(transfers.run_all(batch, WAIT_TIMEOUT))
        assert engine.stats()["operations"] == 0
        far.thaw()
        engine.pull_blocks(remote, cache, [3], [4])
    assert pool.received() == moved(FAR, [3], [4])


def test_a_wrong_timeout_for_start_leaves_the_engine_running():
    with kvflow.blocking.Engine() as engine:
        with pytest.raises(kvflow.InvalidArgumentError, match="timeout"):
            engine.start(timeout=-1)
        assert engine.stats()["caches"] == 0


def test_the_twins_refuse_what_their_originals_do_not_take():
    with pytest.raises(TypeError, match="colour"):
        kvflow.blocking.Engine(colour="red")
    with kvflow.blocking.Engine() as engine:
        cache = engine.register_cache("kv", [bytearray(8)])
        with pytest.raises(TypeError, match="notify"):
            engine.copy_blocks(cache, cache, [0], [1], notify="copied")


def test_the_twins_share_their_originals_docstrings():
    for name in "pull_blocks", "link", "offer", "unregister", "peers":
        assert getattr(kvflow.blocking.Engine, name).__doc__ == getattr(kvflow.Engine, name).__doc__


def test_a_submitted_call_runs_in_the_background(new_engine, far, pool, run):
    with new_engine() as engine:
        cache, remote = engine.register_cache("kv", pool.layers), engine.link(far.address).cache("kv")
        run(far.freeze)
        call = engine.submit(engine.push_blocks, cache, remote, [0], dst_blocks=[1])
        with pytest.raises(TimeoutError):
            call.result(timeout=0.05)
        assert not call.done()
        far.thaw()
        assert call.result().nbytes == 2048
        assert call.done()
    assert run(far.received) == moved(NEAR, [0], [1])


@tcp_only
@pytest.mark.parametrize("block_nbytes", [LARGE])
def test_a_cancelled_call_is_done_only_after_its_fence(new_lab, new_engine, far, pool, run):
    def until_done(call):
        deadline = time.monotonic() + WAIT_TIMEOUT
        while not call.done():
            assert time.monotonic() < deadline
            run(asyncio.sleep, 0)  # the relay runs on the harness's loop
        return call

    relay = run(new_lab.relay, far.address)
    with new_engine() as engine:
        cache = engine.register_cache("kv", pool.layers)
        peer = until_done(engine.submit(engine.link, relay.address)).result()
        remote = until_done(engine.submit(peer.cache, "kv")).result()
        relay.inbound.pause(after=16 * LARGE)
        call = engine.submit(engine.pull_blocks, remote, cache, ALL, ALL)
        run(relay.inbound.holding)
        call.cancel()
        until_done(call)
        pool.fill(REUSED)
        with pytest.raises((concurrent.futures.CancelledError, asyncio.CancelledError)):
            call.result()
        relay.inbound.resume()
        until_done(engine.submit(engine.pull_blocks, remote, cache, [0], [1])).result()
    assert pool.received() == moved(FAR, [0], [1])


@any_transport
def test_close_ends_calls_that_are_still_waiting(new_engine):
    with new_engine() as engine:
        call = engine.submit(engine.receive)
    assert call.done()
    with pytest.raises(kvflow.ClosedError):
        call.result()


@any_transport
@pytest.mark.parametrize(("call", "arguments"), [("copy_blocks", 4), ("read", 3), ("stats", 0)])
def test_every_call_says_the_same_of_an_engine_that_is_not_started(new_engine, call, arguments):
    with pytest.raises(kvflow.ClosedError, match="it is not started, is closed, or belongs"):
        getattr(new_engine(), call)(*[None] * arguments)


def test_a_scheduler_with_no_loop_hands_off_both_ways(new_engine, far, pool, run):
    with new_engine() as engine:
        cache = engine.register_cache("kv", pool.layers)
        ticket = kvflow.ticket(run(far.run, lambda side: side.engine.endpoint), "early")
        fetching = engine.submit(engine.fetch, ticket, cache.select([2]))
        engine.renew(ticket, 60)
        assert not fetching.done()
        run(far.run, Side.issue, "offer", [1], "job", {"key": "early"})
        assert fetching.result(WAIT_TIMEOUT).nbytes == 2048
        engine.deliver(cache.select([4]), run(far.run, Side.issue, "reserve", [5], "job", {}))

        offer, slot = engine.offer(cache.select([6]), key="mine"), engine.reserve(cache.select([9]))
        tickets = kvflow.ticket(engine.endpoint, "mine"), slot.ticket
        offer.renew(60)
        layer = engine.submit(slot.layer, 1)
        assert (offer.outcome, slot.outcome, layer.done()) == (None, None, False)
        run(far.run, lambda side: side.engine.fetch(tickets[0], side.cache.select([7])))
        run(far.run, lambda side: side.engine.deliver(side.cache.select([8]), tickets[1]))
        layer.result(WAIT_TIMEOUT)
        assert offer.wait() == slot.wait() == slot.revoke() == "done"

        declined, cancelled, left = (engine.offer(cache.select([0])) for _ in range(3))
        engine.decline(declined.ticket)
        waiting = engine.submit(cancelled.wait)
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            waiting.result(WAIT_TIMEOUT)
        assert (declined.wait(), cancelled.outcome) == ("declined", "revoked")
    assert left.outcome == left.wait() == left.revoke() == "revoked"
    assert pool.received() == moved(FAR, [1, 8], [2, 9])
    assert run(far.received) == moved(NEAR, [4, 6], [5, 7])


def test_a_signal_handler_may_close_the_engine_at_any_moment():
    program = """
import signal, kvflow
for attempt in range(300):
    with kvflow.blocking.Engine() as engine:
        signal.signal(signal.SIGALRM, lambda *_: engine.close())
        signal.setitimer(signal.ITIMER_REAL, 0.0003 + attempt * 1e-6)
        try:
            while True:
                engine.stats()
        except kvflow.ClosedError:
            pass
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@any_transport
def test_a_call_from_the_engines_own_thread_raises_rather_than_hangs(new_engine):
    def layers():  # runs there, as a finalizer may
        with pytest.raises(kvflow.InvalidArgumentError, match="own thread"):
            engine.close()
        yield 0

    with new_engine() as engine:
        cache = engine.register_cache("kv", [bytearray(8)])
        assert (
            engine.submit(engine.copy_blocks, cache, cache, [0], [1], src_layers=layers()).result().nbytes
            == 1
        )
