"""The CPU that two linked processes use between transfers."""

import time
from dataclasses import replace

from benchmarks.method.timing import cpu_seconds
from benchmarks.pair import OPS, Pair, linked
from benchmarks.results import Cases, Figures
from benchmarks.rows import Row
from benchmarks.sizes import Sizes

_SETTLE_SECONDS = 0.2


def measure(row: Row, sizes: Sizes) -> Cases:
    with linked(row, replace(sizes.paged, blocks=4, moved=4)) as pair:
        for op in OPS:  # libraries start threads and connections on first use
            pair.round(op)
        yield "linked", idle_cpu(pair, sizes.idle_seconds)


def idle_cpu(pair: Pair, seconds: float) -> Figures:
    time.sleep(_SETTLE_SECONDS)
    cpu, start = cpu_seconds(pair.pids), time.perf_counter()
    time.sleep(seconds)
    return {"cpu_percent": 100 * (cpu_seconds(pair.pids) - cpu) / (time.perf_counter() - start)}
