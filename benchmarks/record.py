"""The `--json` output of several invocations, read together."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchmarks import targets
from benchmarks.results import NOT_RUN, Result
from benchmarks.targets import Check, Key, Target


class _Invocation:
    def __init__(self, document: Mapping[str, Any]) -> None:
        self.results = _results(document["results"])
        self.figures = targets.numbers(self.results)
        self.runs = [targets.numbers(_results(run)) for run in document.get("each_run", [])]


class Record:
    """Where two invocations have the same row and workload, the earlier one counts."""

    def __init__(self, documents: Iterable[Mapping[str, Any]]) -> None:
        self._invocations = [_Invocation(document) for document in documents]
        self.results: list[Result] = []
        for invocation in self._invocations:
            taken = {(result.row, result.workload) for result in self.results}
            self.results += [each for each in invocation.results if (each.row, each.workload) not in taken]
        self.figures = targets.numbers(self.results)
        self.not_run = {result.row for result in self.results if result.case == NOT_RUN}

    def judge(self, bounds: Sequence[Target]) -> list[Check]:
        """By the first invocation that has all their figures, so that no ratio spans two."""
        figures = self._having(bounds).figures
        return [targets.judge(target, figures) for target in bounds]

    def spread(self, bounds: Sequence[Target]) -> list[float]:
        """What each of that invocation's runs gave for them."""
        runs = [run for run in self._having(bounds).runs if run.keys() >= _keys(bounds)]
        values = (targets.judge(target, run).value for run in runs for target in bounds)
        return [value for value in values if value is not None]

    def checks(self) -> list[Check]:
        """Each target that was measured, by the first invocation that can judge it."""
        found: dict[tuple[str, str, float | None], Check] = {}
        for invocation in self._invocations:
            for check in targets.evaluate(invocation.results):
                if check.value is not None:
                    found.setdefault((check.row, check.work, check.bound), check)
        return list(found.values())

    def _having(self, bounds: Sequence[Target]) -> _Invocation:
        for invocation in self._invocations:
            if invocation.figures.keys() >= _keys(bounds):
                return invocation
        raise KeyError(min(_keys(bounds) - self.figures.keys(), default="both halves of a ratio in one file"))


def _results(entries: Iterable[Mapping[str, Any]]) -> list[Result]:
    return [Result(**entry) for entry in entries]


def _keys(bounds: Sequence[Target]) -> set[Key]:
    return {key for target in bounds for key in (target.figure, *target.baselines)}
