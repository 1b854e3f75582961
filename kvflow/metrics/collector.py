"""The Prometheus collector."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, zip_longest
from typing import TYPE_CHECKING

from ..errors import InvalidArgumentError
from .families import FAMILIES
from .metric_set import MetricSet, running_metric_sets

if TYPE_CHECKING:
    from prometheus_client import Metric

_Series = Mapping[tuple[str, ...], Sequence[float]]


class Metrics:
    """A Prometheus collector: `REGISTRY.register(kvflow.Metrics())`. A registry takes one.

    It shows every engine, store, registry and proxy that is running in this process. Given `sources`, it
    shows only those, also after they have closed. A store and its engine count as one. Any thread may
    collect, and it waits for no event loop.

    Raises:
        InvalidArgumentError: a source is not an engine, a store, a registry or a proxy.
    """

    def __init__(self, *sources: object) -> None:
        self._metric_sets = list(dict.fromkeys(map(_metric_set_of, sources)))

    def describe(self) -> list["Metric"]:
        """Every family, with no samples, so that a registry can refuse a clash of names."""
        return [_metric(name, {}) for name in FAMILIES]

    def collect(self) -> list["Metric"]:
        """A snapshot of the families that have samples. Series with the same labels are added up.

        It takes no lock, so two series may be read a moment apart.
        """
        found: dict[str, dict[tuple[str, ...], list[float]]] = defaultdict(dict)
        for metric_set in self._metric_sets or running_metric_sets():
            for name, labels, values in metric_set.read():
                # Two engines may have one name, and Prometheus refuses a series that comes twice.
                earlier = found[name].get(labels, [])
                found[name][labels] = list(map(sum, zip_longest(earlier, values, fillvalue=0)))
        return [_metric(name, found[name]) for name in FAMILIES if name in found]


def _metric_set_of(source: object) -> MetricSet:
    asynchronous = getattr(source, "_inner", source)  # A `kvflow.blocking` object wraps an asyncio one.
    if not isinstance(metric_set := getattr(asynchronous, "_metric_set", None), MetricSet):
        raise InvalidArgumentError(
            f"expected an engine, a store, a registry or a proxy, not a {type(source).__name__}"
        )
    return metric_set


def _metric(name: str, series: _Series) -> "Metric":
    from prometheus_client import core  # `import kvflow` need not wait for it.

    kind, names, text, bounds = FAMILIES[name]
    if kind == "histogram":
        histogram = core.HistogramMetricFamily(f"kvflow_{name}", text, labels=names)
        ends = [*map(str, bounds), "+Inf"]
        for labels, (*counts, total) in series.items():
            histogram.add_metric(labels, list(zip(ends, accumulate(counts), strict=True)), total)
        return histogram
    make = core.CounterMetricFamily if kind == "counter" else core.GaugeMetricFamily
    metric = make(f"kvflow_{name}", text, labels=names)
    for labels, (value,) in series.items():
        metric.add_metric(labels, value)
    return metric
