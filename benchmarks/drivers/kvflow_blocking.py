"""kvflow whose initiator also has a `blocking.Engine`, with the same pool and the same peer."""

import asyncio
import time

from benchmarks.drivers import kvflow_engine
from kvflow import blocking
from kvflow.cli.harness.engine import check_transport, transports_for
from kvflow.cli.harness.timing import Timing
from kvflow.cli.harness.worker import Request


class Driver(kvflow_engine.Driver):
    async def connect(self, remote: str | None) -> None:
        await super().connect(remote)
        if remote is not None:
            await asyncio.to_thread(self._link, remote)

    async def blocking_pulls(self, _: str, requests: list[Request]) -> Timing:
        """From a thread that has no event loop, as a program that uses `blocking` calls."""
        return await asyncio.to_thread(self._pull, requests)

    def _link(self, address: str) -> None:
        self._blocking = blocking.Engine(transports=transports_for(self.transport)).start()
        self._ours = self._blocking.register_cache("pool", list(map(self.mirror.of, self.pool.tensors)))
        self._theirs = self._blocking.link(address).cache("pool")

    def _pull(self, requests: list[Request]) -> Timing:
        times = []
        for local, remote in requests:
            start = time.perf_counter()
            done = self._blocking.pull_blocks(self._theirs, self._ours, remote, local)
            check_transport(done.transport, self.transport)
            times.append(time.perf_counter() - start)
        return Timing(self.nbytes_of(requests), sum(times), 0, times)
