"""One run: every chosen workload on every chosen row."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import zip_longest
from typing import TypeVar

from benchmarks import limits
from benchmarks.conditions.stage import UnavailableError
from benchmarks.environment import log_path
from benchmarks.pair import Pairs
from benchmarks.results import NOT_RUN, Cases, Result, medians
from benchmarks.rows import LIMITS, Row
from benchmarks.settings import Settings
from benchmarks.sizes import Sizes
from benchmarks.workloads import ALONE, IN_TURNS, SHARING
from kvflow import KVFlowError

Kept = TypeVar("Kept", Pairs, limits.Programs)


def measure(settings: Settings) -> Iterator[Result]:
    """Some libraries spin when idle, so only for `IN_TURNS` are several rows alive at a time."""
    for row in settings.rows:
        log_path(row).write_text("")
    for row in settings.rows:
        if row.base == LIMITS:
            yield from _sharing(row, limits.Programs(row), limits.WORKLOADS, settings.sizes)
        else:
            yield from _sharing(row, Pairs(row), SHARING, settings.sizes)
    # Rows take turns within a workload, so the two halves of a ratio are measured close in time.
    for name, workload in ALONE.items():
        for row in settings.rows:
            if name in row.workloads:
                yield from _results(
                    row, name, partial(workload, row.with_options(workload=name), settings.sizes)
                )
    for name, workload in IN_TURNS.items():
        rows = [row for row in settings.rows if name in row.workloads]
        turns = zip_longest(*(_results(row, name, partial(workload, row, settings.sizes)) for row in rows))
        yield from medians(result for turn in turns for result in turn if result)


def _sharing(
    row: Row, kept: Kept, workloads: Mapping[str, Callable[[Kept, Sizes], Cases]], sizes: Sizes
) -> Iterator[Result]:
    with kept:
        for name, workload in workloads.items():
            if name in row.workloads:
                for result in _results(row, name, partial(workload, kept, sizes)):
                    if result.failed:
                        kept.close()  # the next workload starts afresh
                    yield result


def _results(row: Row, workload: str, cases: Callable[[], Cases]) -> Iterator[Result]:
    try:
        for case, figures in cases():
            yield Result(row.name, workload, case, figures)
    except UnavailableError as error:
        yield Result(row.name, workload, NOT_RUN, {"reason": str(error)})
    except KVFlowError as error:
        yield Result(row.name, workload, "FAILED", {"error": f"{error}; see {log_path(row)}"})
    except Exception as error:  # a fault in one workload must not cost a long run the others
        with log_path(row).open("a") as log:
            traceback.print_exc(file=log)
        yield Result(row.name, workload, "FAILED", {"error": f"{error!r}; see {log_path(row)}"})
