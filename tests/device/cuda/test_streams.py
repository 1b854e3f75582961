"""Calls wait for the caller's stream with no polling, leave a capture alone, and end if the context fails."""

import asyncio
import contextlib
import types
from ctypes import byref, c_void_p

import pytest
from support import (
    FAR,
    NEAR,
    REUSED,
    Pool,
    any_transport,
    both_wires,
    cuda,
    eventually,
    leaks,
    moved,
    on_gpu,
    outcome,
    real,
    standin,
    started,
    still_pending,
    tcp_only,
)
from support.streams import Stream

import kvflow

pytestmark = on_gpu
ALL = range(16)
FAULT = "700.*CUDA_ERROR_ILLEGAL_ADDRESS"


@contextlib.contextmanager
def capturing(stream):
    """In global mode, as torch does. The graph must come out whole."""
    with cuda.on(real.device()):
        cuda.call("cuStreamBeginCapture_v2", stream.handle, 0)
    try:
        yield
    finally:
        with cuda.on(real.device()):
            cuda.call("cuStreamEndCapture", stream.handle, byref(graph := c_void_p()))
            cuda.call("cuGraphDestroy", graph)


@tcp_only
@pytest.mark.parametrize(
    "named",
    [
        lambda handle: handle,
        lambda handle: types.SimpleNamespace(cuda_stream=handle),
        lambda handle: types.SimpleNamespace(ptr=handle),
        lambda handle: types.SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
    ],
    ids=["handle", "torch", "cupy", "protocol"],
)
async def test_a_call_waits_for_its_own_stream_and_for_no_other(pair, stream, named):
    fresh = Pool(REUSED, memory="cuda")
    await pair.assert_unharmed()  # Making streams and buffers may wait for the device.
    stream.hold()
    stream.copy(fresh, pair.pool)
    pushing = await started(pair.push(ALL, ALL, stream=named(stream.handle)))
    await pair.push([0], [0])
    assert await still_pending(pushing)
    stream.release()
    await pushing
    assert await pair.far.received() == moved(REUSED, ALL, ALL)


@tcp_only
async def test_with_no_stream_named_a_call_comes_after_the_default_one(pair):
    await pair.assert_unharmed()
    with contextlib.closing(Stream(cuda, default=True)) as default:
        default.hold()
        pulling = await started(pair.pull([8], [9]))
        assert await still_pending(pulling)
        default.release()
        await pulling


@pytest.mark.standin
@tcp_only
async def test_waiting_calls_make_no_calls_and_take_a_few_threads(lab, stream):
    pair = await lab.pair(blocks=100)
    await pair.assert_unharmed()
    stream.hold()
    unawaited = [pair.pull([0], [block], stream=stream) for block in range(100)]
    pulls = [await started(pull) for pull in reversed(unawaited)]  # Each is earlier than all that wait.
    standin.take_calls()
    assert await still_pending(*pulls)
    assert standin.take_calls()["cuEventSynchronize"] <= 4
    assert leaks.thread_names().count("kvflow-cuda") <= 5 + 4 + 1
    stream.release()
    await asyncio.gather(*pulls)


@both_wires
async def test_everything_works_while_a_graph_is_being_captured(lab):
    far, near = await lab.far(), await lab.process(seed=NEAR)
    await far.add_cache()

    async def from_start_to_end(side, options, address):
        pool = Pool(NEAR, memory="cuda")
        with contextlib.closing(Stream(cuda)) as model, capturing(model):
            async with kvflow.Engine("near", **options) as engine:
                cache = engine.register_cache("kv", pool.layers)
                remote = await (await engine.link(address)).cache("kv")
                await engine.pull_blocks(remote, cache, [5, 1], [0, 2])
                await engine.push_blocks(cache, remote, [9, 7], [3, 8])
        return pool.received()

    assert await near.run(from_start_to_end, lab.options(), far.address) == moved(FAR, [5, 1], [0, 2])
    assert await far.received() == moved(NEAR, [9, 7], [3, 8])


@tcp_only
@pytest.mark.parametrize("which", ["the captured one", "the default one"])
async def test_a_stream_that_would_join_a_capture_is_refused_and_the_graph_is_whole(pair, which):
    with contextlib.closing(Stream(cuda, flags=0)) as blocking, capturing(blocking):
        options = {"stream": blocking if which == "the captured one" else None}
        with pytest.raises(kvflow.InvalidArgumentError, match="captured"):
            await pair.pull([8], [9], **options)
    await pair.assert_unharmed()


@pytest.mark.standin
@both_wires
async def test_a_context_that_fails_ends_every_call_and_leaves_host_memory_working(pair, stream):
    await pair.far.add_cache("host", memory="ordinary")
    host, theirs = pair.near.add_cache("host", memory="ordinary"), await pair.peer.cache("host")
    stream.hold()
    waiting = await started(pair.pull([0], [0], stream=stream))
    offer = pair.engine.offer(pair.cache.select([7]), stream=stream)
    standin.pause()
    standin.fail_next_copy()
    copying = [await started(pair.pull([block], [block])) for block in range(1, 7)]
    await eventually(lambda: standin.gauge("queued_copies"))
    standin.resume()
    with pytest.raises(kvflow.DeviceError, match=FAULT):
        await waiting
    results = await asyncio.gather(*copying, return_exceptions=True)  # Some may get in before the fault.
    assert {type(result) for result in results} - {kvflow.Transfer} == {kvflow.DeviceError}
    assert await offer == "failed"
    with pytest.raises(kvflow.DeviceError, match=FAULT):
        await pair.pull([0], [0])
    await pair.engine.pull_blocks(theirs, host, [1], [2])
    assert pair.near.received("host") == moved(FAR, [1], [2])
    await pair.engine.close()


@pytest.mark.standin
@tcp_only
@pytest.mark.parametrize(
    "function",
    ["cuEventCreate", "cuEventRecord", "cuStreamCreateWithPriority", "cuMemHostAlloc", "cuLaunchKernel"],
)
async def test_a_refused_call_fails_one_transfer(pair, function):
    standin.refuse(function, 1)
    with pytest.raises(kvflow.DeviceError, match=r"999 \(CUDA_ERROR_UNKNOWN\)"):
        await pair.pull([8, 4], [9, 10])
    await pair.assert_unharmed()


@pytest.mark.standin
@any_transport
async def test_a_copy_whose_wait_is_refused_is_still_waited_out(lab):
    near = await lab.near()
    cache = near.add_cache()
    standin.pause()
    standin.block("cuLaunchKernel")
    copying = await started(near.engine.copy_blocks(cache, cache, [0], [1]))
    await eventually(lambda: standin.gauge("blocked_calls"))
    standin.refuse("cuEventRecord")
    standin.block("cuLaunchKernel", False)
    assert await still_pending(copying)
    standin.resume()
    assert isinstance(await outcome(copying), kvflow.DeviceError)
    assert standin.gauge("queued_copies") == 0


@pytest.mark.standin
@any_transport
async def test_a_copy_that_hangs_is_waited_for_and_fails_the_device_until_it_ends(lab, caplog):
    near = await lab.near(liveness=0.2)
    cache = near.add_cache()
    standin.hang_next_copy()
    copying = await started(near.engine.copy_blocks(cache, cache, [0], [1], timeout=0.3))
    await eventually(lambda: near.engine.stats()["cuda_failed"] and caplog.records)
    with pytest.raises(kvflow.DeviceError, match="cuda:0 will not stop a copy"):
        await near.engine.copy_blocks(cache, cache, [2], [3])
    assert not copying.done()
    standin.resume()
    assert isinstance(await outcome(copying), kvflow.DeadlineError)
    await near.engine.copy_blocks(cache, cache, [4], [5])
    assert near.received() == moved(NEAR, [0, 4], [1, 5])
    caplog.clear()
