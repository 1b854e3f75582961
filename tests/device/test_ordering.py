"""A call neither reads what the caller's stream has yet to write, nor overwrites what it has yet to read."""

import asyncio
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
    acl,
    any_transport,
    both_wires,
    moved,
    on_devices,
    on_npu,
    outcome,
    standin,
    started,
    still_pending,
    tcp_only,
)

import kvflow
import kvflow.blocking
from kvflow.compat._addresses.streams import QueuedWork, Stream
from kvflow.memory.devices import ACCELERATORS, HOST

ALL = range(16)
WHOLE = [(0, 0, 16 * 1024)]
READERS = ["push", "write", "deliver", "offer", "copy_out"]
WRITERS = ["pull", "read", "fetch", "reserve", "copy_in"]
every_call = pytest.mark.parametrize("call", READERS + WRITERS)


def add_region(side):
    return side.engine.register_region("flat", side.pool.layers[0], access="rw")


async def make(call, pair, **options):
    """Make a call that moves all of the near pool, and return what to await for its end."""
    engine, far = pair.engine, pair.far
    match call:
        case "push" | "pull":
            return pair.move(call, ALL, ALL, **options)
        case "write" | "read":
            await far.do(add_region)
            ends = add_region(pair.near), await pair.peer.region("flat")
            return getattr(engine, call)(*(ends if call == "write" else ends[::-1]), WHOLE, **options)
        case "deliver":
            return pair.deliver(ALL, await pair.reserve(ALL), **options)
        case "fetch":
            return pair.fetch(await pair.offer(ALL), ALL, **options)
        case "offer":
            ticket = engine.offer(pair.cache.select(ALL), **options).ticket
            return far.run(lambda side: side.engine.fetch(ticket, side.cache.select(ALL)))
        case "reserve":
            ticket = engine.reserve(pair.cache.select(ALL), **options).ticket
            return far.run(lambda side: side.engine.deliver(side.cache.select(ALL), ticket))
    ends = pair.cache, pair.near.add_cache("swap", seed=FAR, layers=1, memory="ordinary")
    return engine.copy_blocks(*(ends if call == "copy_out" else ends[::-1]), ALL, ALL, **options)


async def comes_after_the_stream(lab, call, stream, *, head_start):
    """Give the call a head start on a stream that is held, and say whether the bytes are right."""
    pair, other = await lab.pair(layers=1), Pool(REUSED, layers=1, memory=stream.memory)
    stream.hold()
    stream.copy(*((other, pair.pool) if call in READERS else (pair.pool, other)))
    task = asyncio.ensure_future(await make(call, pair, stream=stream))
    await asyncio.wait([task], timeout=head_start)
    stream.release()
    await task
    stream.synchronize()
    if call in WRITERS:
        return (other.received(), pair.pool.received()) == (moved(NEAR, ALL, ALL), moved(FAR, ALL, ALL))
    received = pair.near.received("swap") if call == "copy_out" else await pair.far.received()
    return received == moved(REUSED, ALL, ALL)


@both_wires
@every_call
@pytest.mark.parametrize("memory", [pytest.param("npu", marks=pytest.mark.standin), "cuda"])
async def test_a_call_comes_after_the_callers_stream(lab, call, stream):
    assert await comes_after_the_stream(lab, call, stream, head_start=0.1)


@pytest.mark.standin
@both_wires
@every_call
@on_devices
async def test_without_the_wait_the_bytes_are_wrong(lab, call, stream, monkeypatch):
    monkeypatch.setattr(ACCELERATORS[stream.memory], "stream_handle", lambda device, stream: None)
    assert not await comes_after_the_stream(lab, call, stream, head_start=WAIT_TIMEOUT)


@both_wires
@on_devices
async def test_a_push_comes_after_a_stream_that_is_merely_busy(lab, stream, memory):
    pair = await lab.pair(block_nbytes=4 * LARGE)
    idle, fresh = (Pool(seed, block_nbytes=4 * LARGE, memory=memory) for seed in (NEAR, REUSED))
    for source in [idle] * 100 + [fresh]:
        stream.copy(source, pair.pool)
    await pair.push(ALL, ALL, stream=stream.handle)
    assert await pair.far.received() == moved(REUSED, ALL, ALL)


@pytest.mark.standin
@tcp_only
@every_call
@on_devices
async def test_work_queued_after_the_call_was_made_is_not_waited_for(lab, call, stream):
    pair = await lab.pair(layers=1)
    stream.hold()
    unawaited = await make(call, pair, stream=stream)
    standin.hang_next_copy()
    stream.copy(Pool(NEAR, memory=stream.memory), Pool(NEAR, memory=stream.memory))
    stream.release()
    try:
        assert (await unawaited).nbytes == 16 * 1024
    finally:
        standin.resume()


@pytest.mark.standin
@tcp_only
@on_devices
async def test_a_waiting_call_holds_up_no_other(pair, stream):
    stream.hold()
    waiting = await started(pair.pull([8], [9], stream=stream))
    await pair.assert_unharmed()
    assert not waiting.done()
    stream.release()
    await waiting


@pytest.mark.standin
@tcp_only
@pytest.mark.parametrize("call", ["pull", "push", "read", "fetch", "deliver", "copy_in"])
@pytest.mark.parametrize("ending", ["cancel", "timeout", "close"])
@on_devices
async def test_a_call_that_waits_for_its_stream_can_end_at_once(lab, call, ending, stream):
    pair = await lab.pair(layers=1)
    stream.hold()
    task = await started(await make(call, pair, stream=stream, timeout=0.05 if ending == "timeout" else 1000))
    if ending == "cancel":
        task.cancel()
    elif ending == "close":
        await pair.engine.close()
    errors = {"cancel": asyncio.CancelledError, "timeout": kvflow.DeadlineError, "close": kvflow.KVFlowError}
    assert isinstance(await outcome(task), errors[ending])
    stream.release()
    stream.synchronize()
    assert (pair.pool.received(), await pair.far.received()) == ({}, {})


@pytest.mark.standin
@both_wires
@pytest.mark.parametrize("ending", ["expired", "revoked"])
@on_devices
async def test_an_offer_that_ends_before_its_stream_is_ready_fails_its_reader(pair, ending, stream):
    stream.hold()
    offer = pair.engine.offer(pair.cache.select(ALL), stream=stream)
    ticket = offer.ticket
    fetching = pair.far.run(lambda side: side.engine.fetch(ticket, side.cache.select(ALL)))
    assert await still_pending(fetching)
    offer.renew(0.01) if ending == "expired" else await offer.revoke()
    assert await offer == ending
    assert isinstance(await outcome(fetching), kvflow.ExpiredError)
    assert await pair.far.received() == {}


@pytest.mark.standin
@both_wires
@on_devices
async def test_an_offer_becomes_ready_while_its_issuers_loop_is_blocked(pair, stream):
    await pair.push([0], [0])  # links and look-ups do need the loop
    stream.hold()
    stream.copy(Pool(REUSED, memory=stream.memory), pair.pool)
    offer = pair.engine.offer(pair.cache.select(ALL), stream=stream)
    ticket = offer.ticket
    fetching = pair.far.run(lambda side: side.engine.fetch(ticket, side.cache.select(ALL)))
    assert await still_pending(fetching)
    stream.release()
    deadline = time.monotonic() + WAIT_TIMEOUT
    while pair.engine.stats()["offers"]:
        assert time.monotonic() < deadline
    await fetching
    assert await pair.far.received() == moved(REUSED, ALL, ALL)


@pytest.mark.standin
@any_transport
@on_npu
async def test_a_blocking_call_reads_its_stream_on_the_calling_thread(lab, stream):
    readers = []

    class Watched:
        @property
        def npu_stream(self):
            readers.append(threading.current_thread())
            return stream.npu_stream

    pool = Pool(NEAR, memory="npu")
    with kvflow.blocking.Engine(**lab.options()) as engine:
        cache = engine.register_cache("kv", pool.layers)
        stream.hold()
        stream.copy(Pool(REUSED, memory="npu"), pool)
        copying = engine.submit(engine.copy_blocks, cache, cache, [0], [1], stream=Watched())
        engine.offer(cache.select([2]), stream=Watched()).revoke()
        engine.reserve(cache.select([3]), stream=Watched()).revoke()
        assert not copying.done()
        stream.release()
        copying.result()
    assert readers == [threading.current_thread()] * 3
    assert pool.received()[1] == (REUSED, 0)


@tcp_only
@pytest.mark.parametrize("wrong", ["default", 1.5, -1])
@on_devices
async def test_what_is_not_a_stream_is_refused(pair, wrong):
    with pytest.raises(kvflow.InvalidArgumentError, match="stream"):
        await pair.pull([4], [5], stream=wrong)
    await pair.assert_unharmed()


@pytest.mark.standin
@tcp_only
@on_devices
async def test_a_call_that_is_awaited_late_does_not_wait_behind_a_later_one(pair, stream):
    pulling = pair.pull([8], [9], stream=stream, timeout=WAIT_TIMEOUT)
    stream.synchronize()
    stream.hold()
    pair.engine.offer(pair.cache.select([0]), stream=stream)
    await pulling
    assert pair.pool.received() == moved(FAR, [8], [9])


@pytest.mark.standin
@any_transport
@on_npu
async def test_a_stream_counts_for_the_source_of_a_copy_between_devices(lab, stream):
    near = await lab.near()
    caches = near.add_cache("src", seed=FAR), near.add_cache(memory="npu_other")
    stream.hold()
    copying = await started(near.engine.copy_blocks(*caches, [0], [1], stream=stream))
    assert await still_pending(copying)
    stream.release()
    await copying
    assert near.received() == moved(FAR, [0], [1])


@pytest.fixture
def busy_default_stream(lab):
    """ACL's default stream, whose handle is 0, has a copy on it until `standin.resume`."""
    src, dst = (Pool(NEAR, memory="npu") for _ in range(2))
    standin.hang_next_copy()
    with acl.on(0):
        acl.call("aclrtMemcpyAsync", dst.layers[0].address, 8, src.layers[0].address, 8, acl.ON_DEVICE, None)
    yield
    standin.resume()
    with acl.on(0):
        acl.call("aclrtSynchronizeStream", None)


@pytest.mark.standin
@tcp_only
@on_npu
async def test_stream_0_is_waited_for(pair, busy_default_stream):
    await pair.pull([8], [8])
    pulling = await started(pair.pull([9], [9], stream=0))
    assert await still_pending(pulling)
    standin.resume()
    await pulling


@pytest.mark.standin
@any_transport
@on_npu
async def test_a_drop_in_layer_waits_for_stream_0_even_for_host_memory(lab, busy_default_stream):
    assert QueuedWork([HOST], Stream(0)) and not QueuedWork([HOST], None)
