"""Which calls wait while the model keeps the default stream busy."""

import asyncio
import contextlib
import sys
from unittest import mock

import numpy as np
import pytest
from support import any_transport, cuda, standin, still_pending
from support.streams import Stream

from .datadist_rig import Cluster, contents
from .hosts import Host, pattern, process
from .stores import Paged, memcache, mooncake

pytestmark = any_transport


def engine_call(stack, memory, library):
    host = Host(library, 1, memory)
    stack.callback(host.engine._opened.close)
    assert host.register() == 0
    return (
        lambda: host.engine.transfer_sync_write(host.name, host.base, host.base + 8, 8) == 0,
        lambda: np.array_equal(host.bytes()[8:16], pattern(1)[:8]),
    )


def store_call(stack, memory, library, master, protocol):
    pool = Paged([64], 1, memory)
    store = stack.enter_context(contextlib.closing(library(master, 1 << 20, protocol)))
    pool.fill(np.random.default_rng(0))
    assert store.put_from("opens the device", pool.bases[0], 1) == 0
    return lambda: store.put_from("key", pool.bases[0], 64) == 0, lambda: [store.get("key")] == pool.blocks()


def datadist_call(stack, memory):
    cluster = Cluster(1, memory)
    stack.callback(cluster.datadist.finalize)
    src, dst = cluster.register(1, paged=False), cluster.register(2, paged=False)
    return (
        lambda: not cluster.manager.copy_cache(dst, src),
        lambda: np.array_equal(cluster.holds(2)[:, 0], contents(1)[:, 0]),
    )


async def waits(stream, call, expected):
    """Checks whether a background thread's call waits for a stream that is held."""
    stream.hold()
    try:
        running = asyncio.ensure_future(asyncio.to_thread(call))
        assert await still_pending(running) if expected else await running
    finally:
        stream.release()
    assert await running


@pytest.mark.standin
@pytest.mark.parametrize("memory", ["cuda"])
async def test_only_mooncakes_tcp_waits_for_cudas_default_stream(lab, master, memory):
    async def run(side):
        for expected, prepare, *arguments in (
            (False, engine_call, "rdma"),
            (False, engine_call, "memfabric"),
            (False, store_call, mooncake, master, "rdma"),
            (False, store_call, memcache, master, "host_tcp"),
            (False, datadist_call),
            (True, engine_call, "tcp"),
            (True, store_call, mooncake, master, "tcp"),
        ):
            with contextlib.ExitStack() as stack:
                call, arrived = prepare(stack, memory, *arguments)
                await waits(
                    stack.enter_context(contextlib.closing(Stream(cuda, default=True))), call, expected
                )
                assert arrived()

    await (await process(lab)).run(run)


@pytest.mark.heavy
@pytest.mark.standin
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("memory", ["npu"])
async def test_torch_npus_default_stream_is_followed_only_by_the_main_thread(lab, memory):
    async def run(side):
        npu = sys.modules["torch"].npu
        with contextlib.ExitStack() as stack:
            call, arrived = engine_call(stack, memory, "ascend")
            default, own = (stack.enter_context(contextlib.closing(Stream())) for _ in range(2))
            chosen = npu.Stream()
            for theirs, ours in (npu.default_stream(), default), (chosen, own):
                stack.enter_context(mock.patch.object(theirs, "undrained", ours.handle))

            def on_its_own_stream():
                with npu.stream(chosen):
                    return call()

            await waits(default, call, False)
            assert arrived()
            await waits(own, on_its_own_stream, True)
            standin.take_calls()
            assert call() and standin.take_calls()["aclrtRecordEvent"]

    await (await process(lab, torch_npu=True)).run(run)
