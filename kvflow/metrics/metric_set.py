"""Where one engine, registry or proxy keeps its numbers."""

import asyncio
import os
import re
import time
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..errors import _BY_CODE
from .families import FAMILIES

# A family's name, its labels' values, and one number; or each bucket's own count, and then the sum.
Reading = tuple[str, tuple[str, ...], Sequence[float]]

_CAUSES: dict[type, str] = {
    kind: re.sub("(?<=.)(?=[A-Z])", "_", kind.__name__.removesuffix("Error")).lower()
    for kind in _BY_CODE.values()
} | {asyncio.CancelledError: "cancelled"}

_running: "weakref.WeakValueDictionary[int, MetricSet]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_running.clear)


def cause_of(error: BaseException) -> str:
    """One of a few words, such as "peer_lost" for a PeerLostError."""
    return next((_CAUSES[kind] for kind in type(error).__mro__ if kind in _CAUSES), "other")


def running_metric_sets() -> list["MetricSet"]:
    return [metric_set for reference in _running.valuerefs() if (metric_set := reference())]


class MetricSet:
    """Its owner's loop writes it, and any thread may read it at any time, with no lock.

    So a reader copies each container in one step. So must the `probes`: callbacks that give readings
    at each scrape, such as gauges.
    """

    def __init__(self, *labels: str) -> None:
        """`labels` come first in each of its series."""
        self.probes: list[Callable[[], Iterable[Reading]]] = []
        self._labels = labels
        self._series: dict[tuple[str, tuple[str, ...]], list[float]] = {}

    def open(self) -> None:
        _running[id(self)] = self

    def close(self) -> None:
        _running.pop(id(self), None)

    def count(self, name: str, *labels: str, by: float = 1) -> None:
        self._series.setdefault((name, labels), [0])[0] += by

    def observe(self, name: str, seconds: float, *labels: str) -> None:
        bounds = FAMILIES[name].bounds
        values = self._series.get((name, labels))
        if values is None:
            values = self._series[name, labels] = [0] * (len(bounds) + 2)
        values[bisect_left(bounds, seconds)] += 1
        values[-1] += seconds

    def timing(self, stem: str, *labels: str) -> "_Timing":
        """Time a block into `{stem}_seconds`, or if it raises, count its cause in `{stem}_failures`."""
        return _Timing(self, stem, labels)

    def read(self) -> Iterator[Reading]:
        for (name, labels), values in self._series.copy().items():
            yield name, self._labels + labels, values.copy()
        for probe in self.probes.copy():
            for name, labels, reading in probe():
                yield name, self._labels + labels, reading


class _Timing:
    __slots__ = ("_began", "_labels", "_metric_set", "_stem")

    def __init__(self, metric_set: MetricSet, stem: str, labels: tuple[str, ...]) -> None:
        self._metric_set, self._stem, self._labels = metric_set, stem, labels

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self._metric_set.observe(
                f"{self._stem}_seconds", time.perf_counter() - self._began, *self._labels
            )
        else:
            self._metric_set.count(f"{self._stem}_failures", *self._labels, cause_of(error))
