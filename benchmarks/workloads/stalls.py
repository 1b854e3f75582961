"""The longest that a task and a thread are held up while a large pool is registered and moved.

Both tick every millisecond, in both processes, while kvflow starts, registers, links, pulls and pushes.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.pair import RowPair, allocated
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from kvflow.cli.harness.pair import OPS

Gaps = dict[str, float]


def measure(row: Row, sizes: Sizes) -> Cases:
    gaps: dict[str, Gaps] = {phase: {} for phase in ("register and link", *OPS)}
    with allocated(row, sizes.bulk) as pair:  # the driver has named `kvflow.Engine`, but made none
        with _ticking(pair, gaps["register and link"]):
            pair.connect()
        for op in OPS:  # no warm-up: work that is put off until first use must show
            pair.round(op, watch=_ticking(pair, gaps[op]))
    yield from gaps.items()
    yield "worst", {name: max(phase[name] for phase in gaps.values()) for name in gaps["pull"]}


@contextmanager
def _ticking(pair: RowPair, gaps: Gaps) -> Iterator[None]:
    """Tick in both processes, and put the worse one's figures in `gaps`."""
    pair.both("start_tickers")
    yield
    tasks, threads = zip(*pair.both("stop_tickers"), strict=True)
    gaps.update(task_gap_ms=max(tasks) * 1e3, thread_gap_ms=max(threads) * 1e3)
