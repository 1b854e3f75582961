"""The promises hold while a device is slow, fails a copy or hangs."""

import asyncio
import logging

import pytest
from support import (
    FAR,
    NEAR,
    REUSED,
    any_transport,
    both_ways,
    both_wires,
    eventually,
    local_only,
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

pytestmark = pytest.mark.standin
FAULT = r"507053.*injected memory fault"


def in_flight():
    return standin.gauge("queued_copies")


@both_wires
@pytest.mark.parametrize("ending", ["cancel", "deadline", "unregister", "unlink", "close"])
@on_devices
async def test_a_pull_ends_only_once_its_copy_has(pair, ending):
    await pair.pull([0], [0])
    standin.pause()
    waiting = [pulling := await started(pair.pull([1], [2], timeout=0.5 if ending == "deadline" else 1000))]
    await eventually(in_flight)
    if ending == "cancel":
        pulling.cancel()
        await asyncio.sleep(0)
        pulling.cancel()
    elif ending == "unregister":
        waiting.append(await started(pair.engine.unregister(pair.cache)))
    elif ending == "unlink":
        waiting.append(await started(pair.engine.unlink(pair.peer, force=True)))
    elif ending == "close":
        waiting.append(await started(pair.engine.close()))
    assert await still_pending(*waiting, seconds=0.6 if ending == "deadline" else 0.1)
    standin.resume()
    await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
    assert not in_flight()
    await outcome(pulling)
    await asyncio.gather(*waiting[1:])


@tcp_only
@pytest.mark.parametrize("ending", ["unregister", "revoke"])
@on_devices
async def test_a_source_is_let_go_only_once_the_copy_out_of_it_is_over(pair, ending):
    offer = pair.engine.offer(pair.cache.select([1]))
    ticket = offer.ticket
    standin.pause()
    fetching = pair.far.run(lambda side: side.engine.fetch(ticket, side.cache.select([2])))
    await eventually(in_flight)
    letting_go = await started(offer.revoke() if ending == "revoke" else pair.engine.unregister(pair.cache))
    assert await still_pending(letting_go)
    standin.resume()
    await letting_go
    assert not in_flight()
    assert isinstance(await outcome(fetching), kvflow.ExpiredError | kvflow.NotFoundError)


@both_wires
@on_devices
async def test_a_reservation_ends_only_once_the_copy_into_it_is_over(pair):
    slot = pair.engine.reserve(pair.cache.select([1]))
    ticket = slot.ticket
    standin.pause()
    delivering = pair.far.run(lambda side: side.engine.deliver(side.cache.select([2]), ticket))
    await eventually(in_flight)
    revoking = await started(slot.revoke())
    assert await still_pending(revoking)
    standin.resume()
    assert (await revoking, in_flight()) == ("revoked", 0)
    assert isinstance(await outcome(delivering), kvflow.ExpiredError)


@both_wires
@on_devices
async def test_a_copy_that_runs_after_its_source_was_reused_is_not_a_success(pair):
    ticket = await pair.offer([1])
    standin.pause()
    fetching = await started(pair.fetch(ticket, [2]))
    await eventually(in_flight)
    await pair.far.run(lambda side: side.issued["job"].revoke())
    await pair.far.do(lambda side: side.pool.fill(REUSED))
    standin.resume()
    result = await outcome(fetching)
    assert isinstance(result, kvflow.ExpiredError) or pair.pool.received() == moved(FAR, [1], [2])


@both_ways
@pytest.mark.parametrize(("transport", "at"), [("tcp", "source"), ("tcp", "receiver"), ("local", "receiver")])
@on_npu
async def test_a_failed_copy_is_an_error_with_acls_code_and_text(pair, way, at):
    if (way == "pull") == (at == "receiver"):
        standin.fail_next_copy()
    else:
        await pair.far.run(lambda side: standin.fail_next_copy())
    with pytest.raises(kvflow.DeviceError, match=FAULT):
        await pair.move(way, [8], [1 if way == "pull" else 3])  # the blocks that the next line overwrites
    await pair.assert_unharmed()


@both_wires
@on_npu
async def test_a_failed_copy_fails_only_its_own_transfer(pair):
    standin.pause()
    standin.fail_next_copy()
    pulls = [await started(pair.pull([block], [block])) for block in range(16)]
    await eventually(in_flight)
    standin.resume()
    results = await asyncio.gather(*pulls, return_exceptions=True)
    done = [block for block, result in enumerate(results) if not isinstance(result, kvflow.DeviceError)]
    assert len(done) == 15
    assert pair.pool.received().items() >= moved(FAR, done, done).items()


@both_wires
@on_npu
async def test_a_failed_copy_fails_its_hand_off(pair):
    standin.fail_next_copy()
    with pytest.raises(kvflow.DeviceError, match=FAULT):
        await pair.fetch(await pair.offer([1]), [2])
    assert await pair.ending() == "failed"


@tcp_only
@both_ways
@pytest.mark.parametrize("function", ["aclrtMallocHost", "aclrtCreateStream", "aclrtMemcpyBatch"])
@on_npu
async def test_a_refused_call_fails_one_transfer(pair, way, function):
    standin.refuse("aclrtHostRegisterV2")
    standin.refuse(function, 1)
    with pytest.raises(kvflow.DeviceError, match=r"507899.*injected refusal"):
        await pair.move(way, *[[15, 12, 10, 8]] * 2)
    await pair.assert_unharmed()


@tcp_only
@pytest.mark.parametrize(
    "function", ["aclrtCreateEventExWithFlag", "aclrtRecordEvent", "aclrtSynchronizeEvent"]
)
@on_npu
async def test_a_stream_that_cannot_be_waited_for_fails_the_call(pair, stream, function):
    standin.refuse(function, 1)
    with pytest.raises(kvflow.DeviceError, match="507899"):
        await pair.pull([8], [9], stream=stream)
    await pair.assert_unharmed()


@any_transport
@on_npu
async def test_a_stream_that_hangs_is_aborted(lab):
    near = await lab.near(liveness=0.2)
    cache = near.add_cache()
    standin.hang_next_copy()
    with pytest.raises(kvflow.DeviceError, match="507046"):
        await near.engine.copy_blocks(cache, cache, [0], [1])
    assert (in_flight(), near.engine.stats()["npu_failed"]) == (0, 0)
    standin.resume()
    await near.engine.copy_blocks(cache, cache, [2], [3])
    assert near.received() == moved(NEAR, [2], [3])


@any_transport
@on_npu
async def test_a_batch_that_hangs_is_waited_for_and_fails_the_device_until_it_ends(lab, caplog):
    near, scattered = await lab.near(liveness=0.2), [15, 12, 10, 8]
    cache, host = near.add_cache(), near.add_cache("host", seed=FAR, memory="pinned")
    standin.hang_next_copy()
    copying = await started(near.engine.copy_blocks(host, cache, scattered, scattered, timeout=0.3))
    await eventually(lambda: near.engine.stats()["npu_failed"] and caplog.records)
    with pytest.raises(kvflow.DeviceError, match="npu:0 will not stop a copy"):
        await near.engine.copy_blocks(host, cache, [0], [0])
    assert not copying.done()
    standin.resume()
    assert isinstance(await outcome(copying), kvflow.DeadlineError)
    near.pool.fill(NEAR)
    await near.engine.copy_blocks(host, cache, [1], [1])
    assert near.received() == moved(FAR, [1], [1])
    caplog.clear()


@any_transport
@on_npu
async def test_a_copy_that_cannot_be_stopped_is_waited_for_and_fails_the_device(lab, caplog):
    near = await lab.near(liveness=0.2)
    cache, host = near.add_cache(), near.add_cache("host", memory="ordinary")
    standin.hang_next_copy(abort_works=False)
    copying = await started(near.engine.copy_blocks(cache, cache, [0], [1], timeout=0.3))
    await eventually(lambda: caplog.records)
    assert [(record.name, record.levelno) for record in caplog.records] == [("kvflow", logging.ERROR)]
    assert near.engine.stats()["npu_failed"] == 1
    for ends in [(cache, cache), (cache, host), (host, cache)]:
        with pytest.raises(kvflow.DeviceError, match="npu:0"):
            await near.engine.copy_blocks(*ends, [2], [3])
    await near.engine.copy_blocks(host, host, [2], [3])
    assert await still_pending(copying, seconds=0.3)
    standin.resume()
    assert isinstance(await outcome(copying), kvflow.DeviceError | kvflow.DeadlineError)
    assert not in_flight()
    caplog.clear()


@tcp_only
@on_devices
async def test_a_frozen_peer_cannot_keep_every_buffer(lab, pair):
    frozen = await lab.far("frozen")
    await frozen.add_cache()
    await pair.near.connect(frozen.address)
    await frozen.freeze()
    stuck = [
        await started(pair.engine.pull_blocks(pair.near.remote, pair.cache, [0], [4 + i])) for i in range(12)
    ]
    await pair.assert_unharmed()
    frozen.thaw()
    await asyncio.gather(*stuck)


@local_only
@pytest.mark.parametrize("function", ["aclrtDestroyEvent", "aclrtDeviceCanAccessPeer"])
@on_npu
async def test_a_call_of_acls_that_blocks_holds_up_no_other_transfer(lab, stream, function):
    near, source = await lab.near(), await lab.near("source")
    near.add_cache(), source.add_cache(seed=FAR, memory="npu_other")
    hosts = source.add_cache("host", seed=FAR, memory="ordinary"), near.add_cache("host", memory="ordinary")
    await near.connect(source.engine.address)
    theirs = await near.peer.cache(hosts[0].name)
    standin.block(function)
    stream.hold()
    offer = near.engine.offer(near.cache.select([0]), stream=stream)  # only the engine keeps its event
    stream.release()
    pulling = await started(near.engine.pull_blocks(near.remote, near.cache, [1], [1]))
    await eventually(lambda: standin.gauge("blocked_calls"))
    await near.engine.pull_blocks(theirs, hosts[1], [2], [3])
    assert (near.received("host"), standin.gauge("blocked_calls")) == (moved(FAR, [2], [3]), 1)
    standin.block(function, False)
    await asyncio.gather(pulling, offer.revoke())
