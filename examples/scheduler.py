"""Serve many concurrent requests from two small block pools, with one task for each request.

    decode                                  prefill
      "prefill": request, length  ------->    takes blocks and computes them
      takes blocks                <-------    request, blocks
      pulls, notifying "release"  ------->    frees its blocks
      decodes, frees its blocks

A pull holds nothing at the far end, so prefill must not reuse a request's blocks before the release.
"""

import asyncio
import multiprocessing
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np
from common import PagedMemory, parse_device

import kvflow

REQUESTS = 200
POOL_BLOCKS = 128  # far fewer than the requests need together, so blocks are reused
LAYERS = 8
BLOCK_SHAPE = (2, 16, 4, 64)  # keys and values, tokens, heads, head size


class BlockPool:
    """A registered paged cache, and its free list."""

    def __init__(self, engine: kvflow.Engine, access: str, device: str) -> None:
        self.memory = PagedMemory((LAYERS, POOL_BLOCKS, *BLOCK_SHAPE), "float32", device)
        self.cache = engine.register_cache(
            "kv", self.memory.layers, axes="block kv token head dim", access=access
        )
        self._free = list(range(POOL_BLOCKS))
        self._freed = asyncio.Condition()

    @asynccontextmanager
    async def take(self, count: int) -> AsyncIterator[list[int]]:
        async with self._freed:
            await self._freed.wait_for(lambda: len(self._free) >= count)
            blocks = [self._free.pop() for _ in range(count)]
        try:
            yield blocks
        finally:
            self._free += blocks
            async with self._freed:
                self._freed.notify_all()


def compute_kv(request: int, length: int) -> np.ndarray:
    """Stands in for the model. It depends only on the request, so decode can check what it gets."""
    return np.random.default_rng(request).random((LAYERS, length, *BLOCK_SHAPE), np.float32)


async def prefill(decode_address: str, device: str) -> None:
    released: dict[int, asyncio.Event] = {}

    async def serve(request: int, length: int) -> None:
        async with pool.take(length) as blocks:
            pool.memory.store(blocks, compute_kv(request, length))
            pool.memory.load(blocks[-1:])  # a peer's plain pull does not wait for this process's stream
            released[request] = asyncio.Event()
            await engine.send(peer, {"request": request, "blocks": blocks})
            await released[request].wait()

    async def dispatch() -> None:
        while True:
            _, message = await engine.receive()
            if message["type"] == "prefill":
                tasks.create_task(serve(message["request"], message["length"]))
            else:
                released.pop(message["request"]).set()

    async with kvflow.Engine("prefill") as engine, asyncio.TaskGroup() as tasks:
        pool = BlockPool(engine, "r", device)
        peer = await engine.link(decode_address)
        await engine.send(peer, "ready")
        dispatcher = tasks.create_task(dispatch())
        await peer.closed()
        dispatcher.cancel()
        for event in released.values():  # nobody is left to read these
            event.set()


async def decode(engine: kvflow.Engine, device: str) -> None:
    pool = BlockPool(engine, "private", device)
    peer, _ = await engine.receive(timeout=60)
    remote = await peer.cache("kv")

    async def serve(request: int, remote_blocks: list[int]) -> int:
        # However the pull ends, even by cancellation, it writes nothing afterwards: the blocks can be freed.
        async with pool.take(len(remote_blocks)) as blocks:
            release = {"type": "release", "request": request}
            transfer = await engine.pull_blocks(remote, pool.cache, remote_blocks, blocks, notify=release)
            await asyncio.sleep(random.uniform(0, 0.02))  # stands in for decoding
            assert np.array_equal(pool.memory.load(blocks), compute_kv(request, len(blocks)))
        return transfer.nbytes

    for request in range(REQUESTS):
        await engine.send(peer, {"type": "prefill", "request": request, "length": random.randint(1, 8)})
    served = []
    async with asyncio.TaskGroup() as tasks:
        for _ in range(REQUESTS):
            _, ready = await engine.receive(timeout=60)
            served.append(tasks.create_task(serve(ready["request"], ready["blocks"])))
    await engine.unlink(peer)

    nbytes = sum(task.result() for task in served)
    print(f"Served {len(served)} requests from {POOL_BLOCKS} blocks: {nbytes / 1e6:.0f} MB, all checked")


def run_prefill(decode_address: str, device: str) -> None:
    asyncio.run(prefill(decode_address, device))


async def main(device: str) -> None:
    async with kvflow.Engine("decode", listen="127.0.0.1:0") as engine:
        context = multiprocessing.get_context("spawn")
        worker = context.Process(target=run_prefill, args=(engine.address, device), daemon=True)
        worker.start()
        await decode(engine, device)
    worker.join()


if __name__ == "__main__":
    asyncio.run(main(parse_device(__doc__)))
