"""One run: every chosen workload on every chosen row."""

from collections.abc import Iterator

from benchmarks import limits
from benchmarks.environment import log_path
from benchmarks.results import MeasurementError, Result
from benchmarks.settings import Settings
from benchmarks.workloads import WORKLOADS


def measure(settings: Settings) -> Iterator[Result]:
    for row in settings.rows:
        log_path(row).write_text("")
    # Rows take turns within a workload, so the two halves of a ratio are measured close in time.
    for workload in settings.workloads:
        for row in settings.rows:
            if workload not in row.workloads:
                continue
            try:
                for case, figures in WORKLOADS[workload](row.with_options(workload=workload), settings.sizes):
                    yield Result(row.name, workload, case, figures)
            except MeasurementError as error:
                yield Result(row.name, workload, "FAILED", {"error": f"{error}; see {log_path(row)}"})
        if settings.limits:
            yield from limits.measure(workload, settings.sizes.rounds)
