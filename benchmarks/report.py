"""Results as text and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from benchmarks.results import Result, medians
from benchmarks.settings import Settings
from benchmarks.targets import Check, evaluate

STAND_IN = "stand-in"  # the name that the tests' libcuda gives its GPUs


def line(result: Result) -> str:
    figures = " ".join(
        f"{name}={value}" if isinstance(value, str) else f"{name}={value:.2f}"
        for name, value in result.figures.items()
    )
    return f"{result.row:27}{result.workload:12}{result.case:34}{figures}"


def table(checks: Sequence[Check]) -> str:
    """The targets as a Markdown table, padded so that it also reads in a terminal."""
    header = ["Row", "Work", "kvflow", "Against", "Result", "Target", "Verdict"]
    body = [_cells(check) for check in checks]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    return "\n".join(
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)) + " |"
        for cells in (header, ["-" * width for width in widths], *body)
    )


def _cells(check: Check) -> list[str]:
    return [
        check.row,
        check.work,
        f"{check.measured:.2f}",
        "" if check.baseline is None else f"{check.baseline:.2f} {check.baseline_row}",
        "" if check.value is None else f"{check.value:.2f}{check.unit}",
        "" if check.bound is None else f"{check.relation} {check.bound:g}{check.unit}",
        check.verdict,
    ]


def as_json(machine: dict[str, object], settings: Settings, runs: Sequence[Sequence[Result]]) -> str:
    results = medians(result for run in runs for result in run)
    document = {
        "machine": machine,
        "options": settings.options,
        "runs": len(runs),
        "rounds": settings.sizes.rounds,
        "smoke": settings.smoke,
        "results": [asdict(result) for result in results],
        "each_run": [[asdict(result) for result in run] for run in runs],
        "targets": [asdict(check) for check in evaluate(results)],
    }
    return json.dumps(document, indent=1)
