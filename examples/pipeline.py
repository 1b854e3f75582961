"""A prefill/decode pipeline in which clients abort and the prefill worker is killed, yet no block is lost.

    decode                                  prefill
      request, length             ------->    takes blocks, computes them and offers them
      fetches, by a ticket that   <-------    the blocks, as soon as the offer exists
      it has made for itself
      or declines, on an abort    ------->    frees its blocks when the offer ends, for any reason

Neither side sends a release of its own, or keeps a timer.
"""

import asyncio
import contextlib
import multiprocessing
import random
from collections import Counter
from collections.abc import AsyncIterator
from multiprocessing.process import BaseProcess

import numpy as np
from common import PagedMemory, parse_device

import kvflow

REQUESTS = 300
LAYERS, HEADS, HEAD_SIZE = 4, 2, 64


class BlockPool:
    """A registered paged cache, and its free list."""

    def __init__(self, engine: kvflow.Engine, blocks: int, block_size: int, device: str) -> None:
        self.memory = PagedMemory((LAYERS, blocks, block_size, HEADS, HEAD_SIZE), "int32", device)
        self.cache = engine.register_cache("kv", self.memory.layers, axes="block token head dim")
        self.free = list(range(blocks))
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def take(self, length: int) -> AsyncIterator[kvflow.Selection]:
        count = -(-length // self.cache.block_size)
        while len(self.free) < count:
            self._freed.clear()
            await self._freed.wait()
        blocks = [self.free.pop() for _ in range(count)]
        try:
            yield self.cache.select(blocks, tokens=range(length))
        finally:
            self.free += blocks
            self._freed.set()

    def store(self, selection: kvflow.Selection, kv: np.ndarray) -> None:
        padded = np.pad(kv, [(0, 0), (0, -len(selection.tokens) % self.cache.block_size), (0, 0), (0, 0)])
        self.memory.store(
            selection.blocks, padded.reshape(LAYERS, len(selection.blocks), -1, HEADS, HEAD_SIZE)
        )

    def load(self, selection: kvflow.Selection) -> np.ndarray:
        return self.memory.load(selection.blocks).reshape(LAYERS, -1, HEADS, HEAD_SIZE)[:, selection.tokens]


def kv_of(request: int, length: int) -> np.ndarray:
    return np.random.default_rng(request).integers(
        1 << 30, size=(LAYERS, length, HEADS, HEAD_SIZE), dtype=np.int32
    )


async def prefill(decode_address: str, device: str) -> None:
    async def serve(key: str, request: int, length: int) -> None:
        async with pool.take(length) as blocks:
            pool.store(blocks, kv_of(request, length))
            await engine.offer(blocks, key=key)

    async with kvflow.Engine("prefill") as engine:
        pool = BlockPool(engine, blocks=64, block_size=16, device=device)
        decode = await engine.link(decode_address)
        await engine.send(decode, engine.endpoint)
        async with asyncio.TaskGroup() as group:
            while (message := (await engine.receive())[1]) != "finish":
                group.create_task(serve(*message))
        await engine.send(decode, pool.cache.num_blocks - len(pool.free))


def run_prefill(decode_address: str, device: str) -> None:
    asyncio.run(prefill(decode_address, device))


class Decode:
    def __init__(self, engine: kvflow.Engine, device: str) -> None:
        self.engine, self.device = engine, device
        self.pool = BlockPool(engine, blocks=16, block_size=48, device=device)
        self.counts = Counter[str]()
        self.prefill_is_up = asyncio.Event()

    async def start_prefill(self) -> BaseProcess:
        context = multiprocessing.get_context("spawn")
        worker = context.Process(target=run_prefill, args=(self.engine.address, self.device), daemon=True)
        worker.start()
        self.prefill, self.endpoint = await self.engine.receive(timeout=60)
        self.prefill_is_up.set()
        return worker

    async def serve(self, request: int) -> None:
        length = random.randint(1, 150)
        while True:
            await self.prefill_is_up.wait()
            try:
                return await self.attempt(request, length)
            except kvflow.PeerLostError:
                self.counts["retried"] += 1

    async def attempt(self, request: int, length: int) -> None:
        key, peer = f"request-{request}", self.prefill
        ticket = kvflow.ticket(self.endpoint, key)
        try:
            async with self.pool.take(length) as blocks:
                await self.engine.send(peer, [key, request, length])
                await self.engine.fetch(ticket, blocks)
                assert np.array_equal(self.pool.load(blocks), kv_of(request, length))
        except asyncio.CancelledError:
            # The offer may not exist yet. A decline is remembered for it.
            with contextlib.suppress(kvflow.PeerLostError):
                await self.engine.decline(ticket)
            raise

    async def client(self, requests: list[int]) -> None:
        while requests:
            request = requests.pop()
            try:
                async with asyncio.timeout(random.uniform(0, 0.004) if request % 3 == 0 else None):
                    await self.serve(request)
                self.counts["served"] += 1
            except TimeoutError:
                self.counts["aborted"] += 1


async def main(device: str) -> None:
    async with kvflow.Engine("decode", listen="127.0.0.1:0") as engine:
        decode, requests = Decode(engine, device), list(range(REQUESTS))
        worker = await decode.start_prefill()
        async with asyncio.TaskGroup() as group:
            for _ in range(16):
                group.create_task(decode.client(requests))
            while len(requests) > REQUESTS // 2:
                await asyncio.sleep(0.001)
            decode.prefill_is_up.clear()
            worker.kill()
            worker.join()
            worker = await decode.start_prefill()

        await engine.send(decode.prefill, "finish")
        _, lost = await engine.receive(timeout=20)  # sooner than any offer would expire
        lost += decode.pool.cache.num_blocks - len(decode.pool.free)
    worker.join()
    served, aborted, retried = (decode.counts[kind] for kind in ("served", "aborted", "retried"))
    print(f"{served} served, {aborted} aborted, {retried} retried; {lost} blocks lost")


if __name__ == "__main__":
    asyncio.run(main(parse_device(__doc__)))
