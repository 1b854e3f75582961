"""kvflow with a second, small cache, which is read while the pool moves."""

import asyncio
import itertools
import time
from dataclasses import replace

import numpy as np

from benchmarks.drivers.kvflow_engine import Driver
from benchmarks.method.clocks import Request
from benchmarks.method.pool import Pool, WrongBytesError
from benchmarks.method.sizes import KIB, Shape
from benchmarks.method.tickers import PERIOD
from benchmarks.method.timing import Timing
from benchmarks.worker import commands

__all__ = ["Commands", "Driver"]

_SHAPE = Shape((4 * KIB,), blocks=256, moved=1)


class Commands(commands.Commands):
    async def open_probes(self) -> None:
        """The target first."""
        pool, driver = Pool(Driver.allocate(_SHAPE.pool_nbytes, self._options), _SHAPE), self._driver
        pool.fill(list(range(_SHAPE.blocks)), seed=0)
        (self._probes,) = pool.tensors
        self._expected = self._probes.copy()
        self._cache = driver.engine.register_cache("probes", pool.tensors, access="r")
        if driver.role == "initiator":
            self._remote = await driver.peer.cache("probes")

    async def with_probes(self, op: str, requests: list[Request]) -> Timing:
        """The samples are the reads. A pause follows each, or the quick ones would outnumber the rest."""
        large, times = asyncio.create_task(self.one_by_one(op, requests)), []
        await asyncio.sleep(0)
        for block in itertools.cycle(range(_SHAPE.blocks)):
            self._probes[block] = 0
            start = time.perf_counter()
            done = await self._driver.engine.pull_blocks(self._remote, self._cache, [block], [block])
            times.append(time.perf_counter() - start)
            self._driver.check(done)
            if not np.array_equal(self._probes[block], self._expected[block]):
                raise WrongBytesError(f"wrong bytes arrived in probe {block}")
            await asyncio.sleep(PERIOD)
            if large.done():
                break
        return replace(large.result(), samples=times)
