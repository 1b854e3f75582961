"""kvflow with a second, small cache, which is read while the pool moves."""

import asyncio
import itertools
import time
from dataclasses import replace

import numpy as np

from benchmarks.drivers import kvflow_engine
from kvflow.cli.harness.engine import check_transport
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.pool import BlockPool
from kvflow.cli.harness.sizes import KIB, Geometry
from kvflow.cli.harness.timing import TICK_SECONDS, Timing
from kvflow.cli.harness.worker import Request

_PROBES = Geometry((4 * KIB,), blocks=256, moved=1)


class Driver(kvflow_engine.Driver):
    async def open_probes(self) -> None:
        """The target first."""
        pool = BlockPool(self.allocate(_PROBES.pool_nbytes, self.options), _PROBES)
        pool.fill(list(range(_PROBES.blocks)), seed=0)
        (self._probes,) = pool.tensors
        self._expected = self._probes.copy()
        self._cache = self.engine.register_cache("probes", pool.tensors, access="r")
        if self.role == "initiator":
            self._remote = await self.peer.cache("probes")

    async def with_probes(self, op: str, requests: list[Request]) -> Timing:
        """The samples are the reads. A pause follows each, or the quick ones would outnumber the rest."""
        large, times = asyncio.create_task(self.one_by_one(op, requests)), []
        await asyncio.sleep(0)
        for block in itertools.cycle(range(_PROBES.blocks)):
            self._probes[block] = 0
            start = time.perf_counter()
            done = await self.engine.pull_blocks(self._remote, self._cache, [block], [block])
            times.append(time.perf_counter() - start)
            check_transport(done.transport, self.transport)
            if not np.array_equal(self._probes[block], self._expected[block]):
                raise MeasurementError(f"wrong bytes arrived in probe {block}")
            await asyncio.sleep(TICK_SECONDS)
            if large.done():
                break
        return replace(large.result(), samples=times)
