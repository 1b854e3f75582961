"""What a round records, and the figures drawn from several."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np


@dataclass(frozen=True)
class Timing:
    nbytes: int
    seconds: float
    cpu_seconds: float
    samples: list[float]  # seconds: each request's duration, or each tick's lateness
    mean_finish: float = 0  # of requests made at once: seconds from their common start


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
