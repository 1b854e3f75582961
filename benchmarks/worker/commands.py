"""What a worker can be told to do."""

import asyncio
import inspect
import os
import time
from types import ModuleType
from typing import Any

from benchmarks.drivers.base import Options
from benchmarks.sizes import Shape
from benchmarks.timing import Timing, cpu_seconds
from benchmarks.worker.pool import Pool
from benchmarks.worker.tickers import TaskTicker, ThreadTicker, lateness, worst_gap

Request = tuple[list[int], list[int]]  # the initiator's blocks, then the target's


async def settle(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


class Commands:
    """Each public method is a command. `allocate`, `open` and `connect` come first, in that order."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self._driver: Any = None

    def allocate(self, shape: Shape, options: Options) -> None:
        memory = self._module.Driver.allocate(sum(shape.block_nbytes) * shape.blocks, options)
        self._pool, self._options = Pool(memory, shape), options

    async def open(self, role: str) -> tuple[object, list[int]]:
        self._driver = self._module.Driver(role, self._pool, self._options)
        return await self._driver.open(), [os.getpid(), *self._driver.extra_pids]

    async def connect(self, remote: object, pids: list[int]) -> None:
        self._pids = pids
        await self._driver.connect(remote)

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

    def styles(self) -> list[str]:
        return list(self._driver.styles())

    def serve(self, op: str, requests: list[Request]) -> None:
        for _, blocks in requests:
            self._driver.serve(op, blocks)

    async def one_by_one(self, op: str, requests: list[Request]) -> Timing:
        transfer, times = self._driver.transfer, []
        cpu = cpu_seconds(self._pids)
        for local, remote in requests:
            start = time.perf_counter()
            if (pending := transfer(op, local, remote)) is not None:
                await pending
            times.append(time.perf_counter() - start)
        cpu = cpu_seconds(self._pids) - cpu
        return Timing(self._nbytes(requests), sum(times), cpu, times)

    async def all_at_once(self, op: str, requests: list[Request], style: str) -> Timing:
        transfer, ticker = self._driver.styles()[style], TaskTicker()
        await asyncio.sleep(0)
        cpu, start = cpu_seconds(self._pids), time.perf_counter()
        await asyncio.gather(*(transfer(op, *request) for request in requests))
        seconds, cpu = time.perf_counter() - start, cpu_seconds(self._pids) - cpu
        return Timing(self._nbytes(requests), seconds, cpu, lateness(await ticker.stop()))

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
        """The durations of barriers and of gathers, less the first tenth of each."""
        group = self._group = self._module.Group(rank, size, port)
        await settle(group.connect())
        times: dict[str, list[float]] = {"barrier": [], "all_gather": []}
        for _ in range(count):
            start = time.perf_counter()
            await settle(group.barrier())
            times["barrier"].append(time.perf_counter() - start)
        for step in range(count):
            expected = [bytes([peer, step % 256]) * 32 for peer in range(size)]
            start = time.perf_counter()
            gathered = await settle(group.all_gather(expected[rank]))
            times["all_gather"].append(time.perf_counter() - start)
            if list(gathered) != expected:
                raise AssertionError("wrong bytes from all_gather")
        return {name: samples[count // 10 :] for name, samples in times.items()}

    def _nbytes(self, requests: list[Request]) -> int:
        return sum(len(local) for local, _ in requests) * int(self._pool.block_nbytes.sum())
