"""What the layers do only for CUDA. The other files run their shared cases on a GPU too."""

import asyncio
import contextlib
import subprocess
import sys

import numpy as np
import pytest
from support import any_transport, both_ways, cuda, on_gpu, real, standin, still_pending, torch_device
from support.memory import new_memory
from support.streams import Stream

from kvflow.compat.mooncake import engine as mooncake

from .hosts import NBYTES, Host, pattern, process, two

pytestmark = any_transport


@both_ways
@pytest.mark.parametrize(
    ("library", "memory"),
    [("nvlink", "cuda/cuda"), ("tcp", "cuda_pinned/ordinary"), ("memfabric", "cuda_pinned/ordinary")],
)
async def test_a_transfer_follows_its_stream_and_has_ended_when_it_returns(lab, library, memory, way):
    near, far = await two(lab, library, memory)
    other = new_memory((NBYTES,), np.uint8, "cuda")
    other.array[:] = pattern(3)
    other.upload()
    name = "transfer_async_{}_submit" if library == "memfabric" else "transfer_{}_on_cuda"
    call = getattr(near.engine, name.format("write" if way == "push" else "read"))
    with contextlib.closing(Stream(cuda)) as stream:
        # Opening a real GPU may wait for every stream, so do it first.
        call(near.name, near.base, near.base, 1, stream.handle)
        stream.hold()
        # The stream has yet to produce what is written, or to consume what a read overwrites.
        dst, src = (near.base, other.address())[:: 1 if way == "push" else -1]
        with cuda.on(real.device()):
            cuda.call("cuMemcpyAsync", dst, src, NBYTES, stream.handle)
        moving = asyncio.ensure_future(
            asyncio.to_thread(call, far.name, near.base, far.base, NBYTES, stream.handle)
        )
        assert await still_pending(moving)
        stream.release()
        assert await moving == (0 if library == "memfabric" else None)
    if way == "push":
        assert np.array_equal(await far.bytes(), pattern(3))
    else:
        assert np.array_equal(near.bytes(), pattern(2)) and np.array_equal(other.download(), pattern(1))


@on_gpu
async def test_mooncakes_batches_on_the_default_stream_move_bytes_or_raise(lab, memory):
    near, far = await two(lab, "rdma", memory, register=False)
    assert mooncake.SUPPORT_CUDA and await far.register() == 0
    assert near.engine.register_memory(near.base, NBYTES, f"cuda:{real.device()}") == 0
    write, read = near.engine.batch_transfer_write_on_cuda, near.engine.batch_transfer_read_on_cuda
    write(far.name, [near.base], [far.base + 100], [100])
    read(far.name, [near.base + 100], [far.base], [200], stream_ptr=0)
    assert np.array_equal(near.bytes()[100:300], np.concatenate([pattern(2)[:100], pattern(1)[:100]]))
    with pytest.raises(RuntimeError, match="no registered region"):
        write(far.name, [near.base], [far.base + NBYTES], [1])
    with pytest.raises(RuntimeError):
        write(far.name, [near.base], [far.base], [1, 1])
    assert near.engine.read_bytes_from_buffer(near.base, 8) == b""


@pytest.mark.standin
@pytest.mark.parametrize("memory", ["npu"])
async def test_a_cuda_stream_is_never_given_to_another_vendor(lab, memory):
    host = lab._own(Host("tcp", 1, memory))
    with pytest.raises(RuntimeError, match="cuda stream cannot order memory on npu:0"):
        host.engine.transfer_write_on_cuda(host.name, host.base, host.base + 8, 8)


@pytest.mark.standin
@on_gpu
async def test_host_memory_never_starts_a_driver_that_is_only_loaded(lab, memory):
    async def use(side):
        cuda.load()
        hosts = Host("tcp", 1), Host("memfabric", 1)
        assert [host.register() for host in hosts] == [0, 0]
        first, second = ((host.name, host.base, host.base + 8, 8) for host in hosts)
        hosts[0].engine.transfer_write_on_cuda(*first)
        assert hosts[1].engine.transfer_async_write_submit(*second, 0x1000) == 0
        for host in hosts:
            assert np.array_equal(host.bytes()[8:16], pattern(1)[:8])
            await host.close()
        return standin.take_calls()

    calls = await (await process(lab)).run(use)
    assert calls["cuCtxGetCurrent"] and not calls["cuInit"]


ALLOCATES = """
import sys, kvflow.compat, torch
kvflow.compat.install()
from llm_datadist import *

device, datadist, config = sys.argv[1], LLMDataDist(LLMRole.MIX, 0), LLMConfig()
config.mem_pool_cfg = '{"memory_size": 1024}'
datadist.init(config.generate_options())
manager, desc = datadist.cache_manager, CacheDesc(1, [2, 8], DataType.DT_FLOAT)
assert kvflow.Pointer(manager.allocate_cache(desc).tensor_addrs[0], 1).device == "cpu"
assert not torch.cuda.is_initialized()

torch.cuda.set_device(device)
source, result = torch.ones(2, 8, device=device), torch.zeros(2, 8, device=device)
src, dst = (manager.register_cache(desc, [tensor.data_ptr()]) for tensor in (source, result))
allocated = manager.allocate_cache(desc)
assert kvflow.Pointer(allocated.tensor_addrs[0], 1).device == device
manager.copy_cache(allocated, src)
manager.copy_cache(dst, allocated, 1)
assert result.cpu().tolist() == [[0] * 8, [1] * 8]
"""


@pytest.mark.heavy
@on_gpu
@pytest.mark.usefixtures("torch")
def test_llm_datadist_allocates_on_a_gpu_once_torch_uses_it(memory, transport):
    cuda.library()
    done = subprocess.run(
        [sys.executable, "-c", ALLOCATES, f"cuda:{real.device()}"],
        env=torch_device.environment("cuda"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
