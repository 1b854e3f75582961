"""torch's device tensors: their current stream, torch_npu's queue and formats. Each runs in a child."""

import asyncio
import contextlib
import sys

import pytest
from support import any_transport, both_wires, cuda, on_gpu, on_npu, real, still_pending
from support.standin import hold
from support.streams import Stream
from support.torch_device import IMPORTS, import_torch_cuda, import_torch_npu

import kvflow
import kvflow.blocking

pytestmark = pytest.mark.usefixtures("torch")
NZ = 29


async def with_torch(lab, memory, name="far"):
    child = await lab.process(prepare=IMPORTS[memory])
    await child.start(name, **lab.options())
    return child


def modules():
    return sys.modules["torch"], sys.modules.get("torch_npu")


@both_wires
@pytest.mark.parametrize("memory", ["npu", pytest.param("cuda", marks=pytest.mark.heavy)])
async def test_tensors_and_their_views_cross_between_processes(lab, memory):
    device = f"{memory}:{real.device()}"

    def values():
        torch, _ = modules()
        return torch.arange(2 * 8 * 16).view(2, 8, 16).to(torch.bfloat16)

    def serve(side):
        kv = values().to(device)
        assert kvflow.Pointer(kv.data_ptr(), 1).device == device
        side.engine.register_cache("kv", [(kv[0], kv[1])], access="r")

    async def pull(side):
        torch, _ = modules()
        kv = torch.zeros(8, 2, 16, dtype=torch.bfloat16, device=device)
        cache = side.engine.register_cache("kv", [(kv[:, 0], kv[:, 1])])
        await side.engine.pull_blocks(side.remote, cache, [7, 2], [0, 5])
        expected = torch.zeros(8, 2, 16, dtype=torch.bfloat16)
        expected[[0, 5]] = values().transpose(0, 1)[[7, 2]]
        assert torch.equal(kv.cpu(), expected)

    prefill, decode = await asyncio.gather(*(with_torch(lab, memory, name) for name in ("prefill", "decode")))
    await prefill.run(serve)
    await decode.connect(prefill.address)
    await decode.run(pull)


@pytest.mark.standin
@any_transport
@on_npu
async def test_a_call_follows_the_stream_that_was_current_when_it_was_made(lab):
    async def sees_the_fill(engine):
        torch, _ = modules()
        device, host = torch.zeros(4, 64, device="npu"), torch.zeros(4, 64)
        caches = engine.register_cache("device", [device]), engine.register_cache("host", [host])
        torch.npu.synchronize()
        stream = torch.npu.Stream()
        hold(stream.undrained)
        with torch.npu.stream(stream):
            device.fill_(7)
            if isinstance(engine, kvflow.Engine):
                copying = engine.copy_blocks(*caches, [0], [0])
            else:
                copying = asyncio.to_thread(engine.submit(engine.copy_blocks, *caches, [0], [0]).result)
        await asyncio.wait([copying := asyncio.ensure_future(copying)], timeout=0.1)
        hold(stream.undrained, False)
        await copying
        stream.synchronize()
        return bool((host[0] == 7).all())

    async def run(side, fault=None):
        torch, _ = modules()
        found = []
        with pytest.MonkeyPatch.context() as patch:
            if fault == "no wait":
                patch.setattr("kvflow.memory.ascend.stream_handle", lambda device, stream: None)
            elif fault == "no drain":
                patch.setattr(
                    "kvflow.memory.ascend.stream_handle",
                    lambda device, _: torch.npu.current_stream(device).undrained,
                )
            async with kvflow.Engine() as engine:
                found.append(await sees_the_fill(engine))
            with kvflow.blocking.Engine() as engine:
                found.append(await sees_the_fill(engine))
        return found

    child = await lab.process(prepare=import_torch_npu)
    assert await child.run(run) == [True, True]
    assert await child.run(run, "no wait") == [False, False]
    assert await child.run(run, "no drain") == [False, False]


@pytest.mark.heavy
@any_transport
@on_gpu
async def test_a_call_on_a_gpu_follows_the_stream_that_was_current_or_is_named(lab):
    async def check(engine, caches, device, host, how):
        torch, _ = modules()
        blocking = not isinstance(engine, kvflow.Engine)

        def copy(**options):
            if blocking:
                call = engine.submit(engine.copy_blocks, *caches, [0], [0], **options)
                return asyncio.ensure_future(asyncio.to_thread(call.result))
            return asyncio.ensure_future(engine.copy_blocks(*caches, [0], [0], **options))

        # A real GPU may wait for every stream when it first loads a kernel or pins memory.
        device.fill_(1)
        await copy()
        with contextlib.closing(Stream(cuda)) as held:
            stream = torch.cuda.ExternalStream(held.handle, device.device)
            held.hold()
            with torch.cuda.stream(stream):
                device.fill_(7)
                copying = copy() if how == "current" else None
            copying = copying or copy(stream=stream)
            assert await still_pending(copying)
            held.release()
            await copying
            stream.synchronize()
        assert (host[0] == 7).all()

    async def run(side, how):
        torch, _ = modules()
        device, host = torch.zeros(4, 64, device=f"cuda:{real.device()}"), torch.zeros(4, 64)
        async with kvflow.Engine() as first:
            with kvflow.blocking.Engine() as second:
                for engine in first, second:
                    caches = engine.register_cache("device", [device]), engine.register_cache("host", [host])
                    await check(engine, caches, device, host, how)
        torch.cuda.synchronize()

    child = await lab.process(prepare=import_torch_cuda)
    await child.run(run, "current")
    await child.run(run, "named")


@any_transport
@on_npu
async def test_tiled_tensors_move_as_opaque_blocks_between_their_like(lab):
    async def check(side):
        torch, torch_npu = modules()
        engine, device = side.engine, f"npu:{real.device()}"
        values = torch.arange(4 * 16 * 32).view(4, 16, 32).to(torch.float16)

        def tiled(host):
            return torch_npu.npu_format_cast(host.to(device), NZ)

        src, dst = tiled(values), tiled(torch.zeros_like(values))
        cache = engine.register_cache("src", [src])
        await engine.copy_blocks(cache, engine.register_cache("dst", [dst]), [3], [1])
        expected = torch.zeros_like(values)
        expected[1] = values[3]
        assert torch.equal(dst.cpu(), expected)

        unlike = {"plain": values.to(device), "host": values.clone(), "shape": tiled(values.view(4, 32, 16))}
        for name, tensor in unlike.items():
            with pytest.raises(kvflow.InvalidArgumentError, match="format"):
                await engine.copy_blocks(cache, engine.register_cache(name, [tensor]), [0], [1])
        for tensor, axes in [(src, "block token dim"), (src, "kv block ..."), (src[1:], "block ...")]:
            with pytest.raises(kvflow.InvalidArgumentError, match="tiled"):
                engine.register_cache("refused", [tensor], axes=axes)
        torch.npu.synchronize()

    await (await with_torch(lab, "npu")).run(check)
