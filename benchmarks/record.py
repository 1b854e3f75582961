"""The JSON of one or more invocations, read together."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchmarks.results import NOT_RUN, Result
from benchmarks.targets import Key, numbers


class Record:
    """Where two invocations have the same row and workload, the earlier one counts."""

    def __init__(self, documents: Sequence[Mapping[str, Any]]) -> None:
        self.documents = documents
        invocations = [[Result(**entry) for entry in document["results"]] for document in documents]
        self._figures_of_each = [numbers(results) for results in invocations]
        self.results: list[Result] = []
        for results in invocations:
            taken = {(result.row, result.workload) for result in self.results}
            self.results += [each for each in results if (each.row, each.workload) not in taken]
        self.figures = numbers(self.results)
        self.not_run = {(result.row, result.workload) for result in self.results if result.case == NOT_RUN}

    def together(self, keys: Iterable[Key]) -> list[float]:
        """From the first invocation that has them all, so that no ratio spans two."""
        keys = list(keys)
        for figures in self._figures_of_each:
            if all(key in figures for key in keys):
                return [figures[key] for key in keys]
        raise KeyError(min(set(keys) - self.figures.keys(), default="both halves of a ratio in one file"))
