"""What a round records, and the figures drawn from several."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

TICK_SECONDS = 0.001


@dataclass(frozen=True)
class Timing:
    nbytes: int
    seconds: float
    cpu_seconds: float
    samples: list[float]  # seconds: each request's duration, or each tick's lateness
    mean_finish: float = 0  # of requests made at once: seconds from their common start


class TaskTicker:
    """A task that wakes every millisecond, to see what holds up the loop."""

    def __init__(self) -> None:
        self._ticks, self._running = [time.perf_counter()], True
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while True:
            # Always a whole tick: uvloop rounds a shorter sleep to none, and would spin.
            await asyncio.sleep(TICK_SECONDS)
            self._ticks.append(time.perf_counter())
            if not self._running:
                return

    async def stop(self) -> list[float]:
        self._running = False
        await self._task
        return self._ticks


def lateness(ticks: list[float]) -> list[float]:
    """How late each step of a fixed schedule was served. A stall counts for every step that it delays."""
    late, due = [], ticks[0] + TICK_SECONDS
    for tick in ticks[1:]:
        while due <= tick:
            late.append(tick - due)
            due += TICK_SECONDS
    return late or [0.0]


def cpu_seconds(pids: Iterable[int]) -> float:
    """CPU time of whole processes. The clock id is the one that clock_getcpuclockid(3) gives on Linux."""
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in pids)


def rate(rounds: Sequence[Timing]) -> dict[str, float]:
    speeds = [timing.nbytes / timing.seconds / 1e9 for timing in rounds]
    cpu = median(timing.cpu_seconds / timing.nbytes * 1e9 for timing in rounds)
    return {"gb_s": median(speeds), "min": min(speeds), "max": max(speeds), "cpu_s_per_gb": cpu}


def percentiles(samples: Iterable[list[float]]) -> dict[str, float]:
    p50, p99 = np.percentile(np.concatenate(list(samples)), [50, 99]) * 1e6
    return {"p50_us": float(p50), "p99_us": float(p99)}
