"""What a worker can be told to do."""

import asyncio
import ctypes
import os
import time
from types import ModuleType
from typing import Any

from benchmarks.drivers.base import Options
from benchmarks.method import clocks
from benchmarks.method.clocks import Request, settle
from benchmarks.method.pool import Pool
from benchmarks.method.sizes import Shape
from benchmarks.method.tickers import TaskTicker, ThreadTicker, worst_gap
from benchmarks.method.timing import Timing

_PR_SET_THP_DISABLE = 41


def _refuse_huge_pages() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot turn huge pages off")


class Commands:
    """Each public method is a command. `allocate`, `open` and `connect` come first, in that order."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self._driver: Any = None

    def allocate(self, shape: Shape, options: Options) -> None:
        if options.get("thp") == "0":  # for the whole process, so also for a library's own kind of memory
            _refuse_huge_pages()
        self._memory = self._module.Driver.allocate(shape.pool_nbytes, options)
        self._pool, self._options = Pool(self._memory, shape), options

    async def open(self, role: str) -> tuple[object, list[int]]:
        self._driver = self._module.Driver(role, self._pool, self._options)
        return await self._driver.open(), [os.getpid(), *self._driver.extra_pids]

    async def connect(self, remote: object, pids: list[int]) -> None:
        self._pids = pids
        await self._driver.connect(remote)

    async def recut(self, shape: Shape) -> None:
        self._pool = self._driver.pool = Pool(self._memory[: shape.pool_nbytes], shape)
        await self._driver.recut()

    async def look_up(self) -> None:
        await self._driver.look_up()

    def extent(self) -> tuple[int, int]:
        return self._pool.address, self._pool.nbytes

    def fill(self, blocks: list[int], seed: int) -> None:
        self._pool.fill(blocks, seed)
        if self._driver:
            self._driver.upload()

    def verify(self, blocks: list[int], seed: int) -> None:
        self._driver.download()
        self._pool.verify(blocks, seed)

    async def clear(self) -> None:
        await settle(self._driver.clear())

    def stats(self) -> dict[str, int]:
        return self._driver.stats()

    def serve(self, op: str, requests: list[Request]) -> None:
        for _, blocks in requests:
            self._driver.serve(op, blocks)

    async def one_by_one(self, op: str, requests: list[Request]) -> Timing:
        return await clocks.one_by_one(self._driver.transfer, op, requests, self._pool, self._pids)

    async def after_pauses(self, op: str, requests: list[Request], seconds: float) -> Timing:
        times = []
        for request in requests:
            await asyncio.sleep(seconds)
            start = time.perf_counter()
            if (pending := self._driver.transfer(op, *request)) is not None:
                await pending
            times.append(time.perf_counter() - start)
        return Timing(len(requests) * int(self._pool.block_nbytes.sum()), sum(times), 0, times)

    async def all_at_once(self, op: str, requests: list[Request], style: str) -> Timing:
        return await clocks.all_at_once(self._driver.styles()[style], op, requests, self._pool, self._pids)

    def start_tickers(self) -> None:
        self._tickers = TaskTicker(), ThreadTicker()

    async def stop_tickers(self) -> tuple[float, float]:
        """The worst gaps that the task and the thread saw."""
        task, thread = self._tickers
        return worst_gap(await task.stop()), worst_gap(thread.stop())

    async def attempt(self, op: str, request: Request, patience: float) -> tuple[str, float]:
        """One transfer that may fail or hang: what became of it, and when."""
        transfer = next(iter(self._driver.styles().values()))
        task = asyncio.ensure_future(transfer(op, *request))
        done, _ = await asyncio.wait([task], timeout=patience)
        if done:
            outcome = repr(task.exception()) if task.exception() else "succeeded"
        else:
            task.cancel()
            await asyncio.wait([task])
            outcome = f"no return; cancelled ({'cleanly' if task.cancelled() else repr(task.exception())})"
        return outcome, time.monotonic()

    async def collectives(self, rank: int, size: int, port: int, count: int) -> dict[str, list[float]]:
        group = self._group = self._module.Group(rank, size, port)
        await settle(group.connect())
        return await clocks.collectives(group, rank, size, count)
