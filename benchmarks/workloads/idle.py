"""The CPU that two linked processes use between transfers.

They have made a pull and a push. The figure is both processes together, as a share of one core.
"""

import time
from dataclasses import replace

from benchmarks.pair import linked
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from kvflow.cli.harness.pair import OPS
from kvflow.cli.harness.timing import cpu_seconds
from kvflow.cli.harness.workloads import put_and_get

_SETTLE_SECONDS = 0.2


def measure(row: Row, sizes: Sizes) -> Cases:
    with linked(row, replace(sizes.paged, blocks=4, moved=4)) as pair:
        # Libraries start threads and connections on first use.
        if row.is_store:
            put_and_get(pair)
        else:
            for op in OPS:
                pair.round(op)
        time.sleep(_SETTLE_SECONDS)
        cpu, start = cpu_seconds(pair.pids), time.perf_counter()
        time.sleep(sizes.idle_seconds)
        yield "linked", {"cpu_percent": 100 * (cpu_seconds(pair.pids) - cpu) / (time.perf_counter() - start)}
