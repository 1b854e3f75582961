"""What happens while the clock runs."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Sequence
from statistics import fmean
from typing import Any

from .pool import Pool, WrongBytesError
from .tickers import TaskTicker, lateness
from .timing import Timing, cpu_seconds

Request = tuple[list[int], list[int]]  # the initiator's blocks, then the target's


async def settle(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


async def one_by_one(
    transfer: Callable[[str, list[int], list[int]], Awaitable[object] | None],
    op: str,
    requests: Sequence[Request],
    pool: Pool,
    pids: Sequence[int],
) -> Timing:
    times = []
    cpu = cpu_seconds(pids)
    for local, remote in requests:
        start = time.perf_counter()
        if (pending := transfer(op, local, remote)) is not None:
            await pending
        times.append(time.perf_counter() - start)
    cpu = cpu_seconds(pids) - cpu
    return Timing(_nbytes(requests, pool), sum(times), cpu, times)


async def all_at_once(
    transfer: Callable[[str, list[int], list[int]], Awaitable[object]],
    op: str,
    requests: Sequence[Request],
    pool: Pool,
    pids: Sequence[int],
) -> Timing:
    async def finish(request: Request) -> float:
        await transfer(op, *request)
        return time.perf_counter()

    ticker = TaskTicker()
    try:
        await asyncio.sleep(0)
        cpu, start = cpu_seconds(pids), time.perf_counter()
        ends = await asyncio.gather(*map(finish, requests))
        seconds, cpu = time.perf_counter() - start, cpu_seconds(pids) - cpu
    finally:
        ticks = await ticker.stop()
    return Timing(_nbytes(requests, pool), seconds, cpu, lateness(ticks), fmean(ends) - start)


async def collectives(group: Any, rank: int, size: int, count: int) -> dict[str, list[float]]:
    """The durations of barriers and of gathers, less the first tenth of each."""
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
            raise WrongBytesError("wrong bytes arrived from all_gather")
    return {name: samples[count // 10 :] for name, samples in times.items()}


def _nbytes(requests: Sequence[Request], pool: Pool) -> int:
    return sum(len(local) for local, _ in requests) * int(pool.block_nbytes.sum())
