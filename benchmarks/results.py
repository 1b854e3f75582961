"""Measured figures, and their medians over runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import median

Figures = Mapping[str, float | str]
Cases = Iterable[tuple[str, Figures]]

NOT_RUN = "not run"  # the case of a result that this machine cannot give


@dataclass(frozen=True)
class Result:
    row: str
    workload: str
    case: str
    figures: Figures

    @property
    def failed(self) -> bool:
        return "error" in self.figures


def medians(results: Iterable[Result]) -> list[Result]:
    """Merge the runs of each case: numbers give their median, and texts each distinct value."""
    cases: dict[tuple[str, str, str], dict[str, list[float | str]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        for name, value in result.figures.items():
            cases[result.row, result.workload, result.case][name].append(value)
    return [
        Result(*key, {name: _merge(values) for name, values in figures.items()})
        for key, figures in cases.items()
    ]


def _merge(values: list[float | str]) -> float | str:
    if texts := [value for value in values if isinstance(value, str)]:
        return " | ".join(dict.fromkeys(texts))
    return median(map(float, values))
