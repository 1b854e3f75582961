"""What a process under test does on command, and how that is timed."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from statistics import fmean
from typing import Any

from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.pool import BlockPool
from kvflow.cli.harness.process import settle
from kvflow.cli.harness.timing import TaskTicker, Timing, cpu_seconds, lateness

Request = tuple[list[int], list[int]]  # the initiator's blocks, then the target's


class Worker:
    """One end of a link, with its pool. A subclass moves the blocks with its library."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self.pids = [os.getpid()]  # the processes whose CPU time counts

    def transfer(self, op: str, local: list[int], remote: list[int]) -> Awaitable[None] | None:
        """Pull or push those blocks of every tensor, ending once the bytes are in the destination.

        Descriptors are built here, so that they are timed too. For a store, `remote` holds keys.
        """
        raise NotImplementedError

    def fill(self, blocks: list[int], seed: int) -> None:
        self.pool.fill(blocks, seed)

    def verify(self, blocks: list[int], seed: int) -> None:
        self.pool.verify(blocks, seed)

    async def one_by_one(self, op: str, requests: Sequence[Request]) -> Timing:
        transfer, times, cpu = self.transfer, [], cpu_seconds(self.pids)
        for local, remote in requests:
            start = time.perf_counter()
            if (pending := transfer(op, local, remote)) is not None:
                await pending
            times.append(time.perf_counter() - start)
        cpu = cpu_seconds(self.pids) - cpu
        return Timing(self.nbytes_of(requests), sum(times), cpu, times)

    async def all_at_once(
        self, op: str, requests: Sequence[Request], transfer: Callable[..., Any] | None = None
    ) -> Timing:
        """`transfer` replaces the method of that name, for a library that blocks."""
        move: Callable[..., Any] = transfer or self.transfer

        async def finish(request: Request) -> float:
            await move(op, *request)
            return time.perf_counter()

        ticker = TaskTicker()
        try:
            await asyncio.sleep(0)
            cpu, start = cpu_seconds(self.pids), time.perf_counter()
            ends = await asyncio.gather(*map(finish, requests))
            seconds, cpu = time.perf_counter() - start, cpu_seconds(self.pids) - cpu
        finally:
            ticks = await ticker.stop()
        return Timing(self.nbytes_of(requests), seconds, cpu, lateness(ticks), fmean(ends) - start)

    def nbytes_of(self, requests: Sequence[Request]) -> int:
        return sum(len(local) for local, _ in requests) * int(self.pool.block_nbytes.sum())


async def time_collectives(group: Any, rank: int, size: int, rounds: int) -> dict[str, list[float]]:
    """The durations of 100 barriers and 100 gathers for each round. The first tenth is the warm-up."""
    count = 100 * rounds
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
            raise MeasurementError("wrong bytes arrived from all_gather")
    return {name: samples[count // 10 :] for name, samples in times.items()}
