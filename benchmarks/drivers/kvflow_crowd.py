"""kvflow with many peers or registrations. Each request adds one, which lasts until the next round."""

import asyncio
import time
from contextlib import AsyncExitStack

from benchmarks.drivers import kvflow_engine
from kvflow.cli.harness.engine import check_transport
from kvflow.cli.harness.timing import Timing
from kvflow.cli.harness.worker import Request


class Driver(kvflow_engine.Driver):
    async def open(self) -> str | None:
        self._held = AsyncExitStack()
        return await super().open()

    async def from_new_peers(self, _: str, requests: list[Request]) -> Timing:
        """New engines link and pull, one after another. The samples are the links alone."""
        await self._held.aclose()
        links = []
        engines = [await self._held.enter_async_context(self.new_engine(None)) for _ in requests]
        caches = [engine.register_cache("pool", self.pool.tensors) for engine in engines]
        await asyncio.sleep(0.002)  # for the target to drop the last round's links
        start = time.perf_counter()
        for engine, cache, (local, remote) in zip(engines, caches, requests, strict=True):
            before = time.perf_counter()
            peer = await engine.link(self.peer_address)
            links.append(time.perf_counter() - before)
            done = await engine.pull_blocks(await peer.cache("pool"), cache, remote, local)
            check_transport(done.transport, self.transport)
        return self._timing(requests, start, links)

    async def into_new_caches(self, _: str, requests: list[Request]) -> Timing:
        """Each request's block is registered as a cache of its own, and pulled into."""
        await self._held.aclose()
        engine, start = self.engine, time.perf_counter()
        for (block,), remote in requests:
            cache = engine.register_cache(
                f"block {block}", [each[block : block + 1] for each in self.pool.tensors]
            )
            self._held.push_async_callback(engine.unregister, cache)
            done = await engine.pull_blocks(self.remote_cache, cache, remote, [0])
            check_transport(done.transport, self.transport)
        return self._timing(requests, start, [])

    def _timing(self, requests: list[Request], start: float, samples: list[float]) -> Timing:
        return Timing(self.nbytes_of(requests), time.perf_counter() - start, 0, samples)
