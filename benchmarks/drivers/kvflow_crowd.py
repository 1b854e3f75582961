"""kvflow with many peers or registrations. Each request brings one, which stays until the next round."""

import asyncio
import time
from contextlib import AsyncExitStack
from types import ModuleType

import kvflow
from benchmarks.drivers.kvflow_engine import Driver
from benchmarks.method.clocks import Request
from benchmarks.method.timing import Timing
from benchmarks.worker import commands

__all__ = ["Commands", "Driver"]


class Commands(commands.Commands):
    def __init__(self, module: ModuleType) -> None:
        super().__init__(module)
        self._held = AsyncExitStack()

    async def from_new_peers(self, _: str, requests: list[Request]) -> Timing:
        """New engines link and pull, one after another. The samples are the links alone."""
        await self._held.aclose()
        driver, links = self._driver, []
        engines = [await self._held.enter_async_context(driver.new_engine(None)) for _ in requests]
        caches = [engine.register_cache("pool", self._pool.tensors) for engine in engines]
        await asyncio.sleep(0.002)  # the target sees the last round's peers off
        start = time.perf_counter()
        for engine, cache, (local, remote) in zip(engines, caches, requests, strict=True):
            before = time.perf_counter()
            peer = await engine.link(driver.address)
            links.append(time.perf_counter() - before)
            driver.check(await engine.pull_blocks(await peer.cache("pool"), cache, remote, local))
        return self._timing(requests, start, links)

    async def into_new_caches(self, _: str, requests: list[Request]) -> Timing:
        """Each request's block is registered as a cache of its own, and pulled into."""
        await self._held.aclose()
        driver, start = self._driver, time.perf_counter()
        engine: kvflow.Engine = driver.engine
        for (block,), remote in requests:
            cache = engine.register_cache(
                f"block {block}", [each[block : block + 1] for each in self._pool.tensors]
            )
            self._held.push_async_callback(engine.unregister, cache)
            driver.check(await engine.pull_blocks(driver.remote_cache, cache, remote, [0]))
        return self._timing(requests, start, [])

    def _timing(self, requests: list[Request], start: float, samples: list[float]) -> Timing:
        return Timing(
            len(requests) * int(self._pool.block_nbytes.sum()), time.perf_counter() - start, 0, samples
        )
