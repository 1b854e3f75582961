"""What only a GPU has: the bus to the host, and a model that runs meanwhile.

Patterns are made and checked on the host, so each round uploads and downloads a whole pool off the clock.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

from benchmarks.drivers.offload import WAYS
from benchmarks.process import RowProcess
from benchmarks.results import Cases
from benchmarks.rounds import repeat
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from kvflow.cli.harness.sizes import Geometry
from kvflow.cli.harness.timing import rate

ALONE = "alone"


def offload(row: Row, sizes: Sizes) -> Cases:
    """`paged` and `small` blocks each way, in one process. `tasks` are a round's launches and copies."""
    for name, geometry in ("paged", sizes.paged), ("small", sizes.small):
        flat = Geometry((geometry.moved_nbytes,), blocks=1, moved=1)
        with _opened(row, flat if row.options.get("path") == "flat" else geometry) as process:
            for way in WAYS:
                before = process.call("tasks")
                timings = repeat(sizes.rounds, partial(process.call, "round", way))
                tasks = (process.call("tasks") - before) / (len(timings) + 1)  # the warm-up had some too
                yield f"{name} {way}", rate(timings) | {"tasks": tasks}


def product(row: Row, sizes: Sizes) -> Cases:
    """Products of two bfloat16 matrices, alone and while the process copies blocks without a pause."""
    cases = {ALONE: None} | {f"beside paged {way}": way for way in WAYS}
    with _opened(row, sizes.paged) as process:
        process.call("make_matrices", sizes.matrix_side)
        # The cases alternate, since a GPU slows down as it warms up.
        rounds = [[process.call("multiply", way) for way in cases.values()] for _ in range(sizes.rounds + 1)]
    for case, figures in zip(cases, zip(*rounds[1:], strict=True), strict=True):
        yield case, {name: median(each[name] for each in figures) for name in figures[0]}


@contextmanager
def _opened(row: Row, geometry: Geometry) -> Iterator[RowProcess]:
    with RowProcess(row, "Offload", geometry, row.options) as process:
        process.call("open")
        yield process
