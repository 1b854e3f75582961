"""What the proxy counts."""

from collections.abc import Callable, Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .fleet import Fleet

_BUCKETS = (0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    """It is in no registry of its own accord, so a process can have several proxies."""

    def __init__(self, fleet: Fleet, in_flight: Callable[[], int]) -> None:
        self._fleet = fleet
        self._in_flight = in_flight
        self.requests = Counter(
            "kvflow_proxy_requests", "Requests by how they ended", ["route", "status"], registry=None
        )
        self.retries = Counter("kvflow_proxy_retries", "Tries after a request's first", registry=None)
        self.releases = Counter(
            "kvflow_proxy_releases", "Hand-offs that the proxy gave up", ["outcome"], registry=None
        )
        self.first_byte = Histogram(
            "kvflow_proxy_first_byte_seconds", "Time until an answer begins", buckets=_BUCKETS, registry=None
        )
        self.duration = Histogram(
            "kvflow_proxy_request_seconds", "Time until a request ends", buckets=_BUCKETS, registry=None
        )

    def collect(self) -> Iterator[Metric]:
        for metric in (self.requests, self.retries, self.releases, self.first_byte, self.duration):
            yield from metric.collect()
        yield GaugeMetricFamily("kvflow_proxy_in_flight", "Hand-offs in flight", self._in_flight())
        labels = ["role", "worker"]
        ready = GaugeMetricFamily("kvflow_proxy_worker_ready", "1 if it gets requests", labels=labels)
        load = GaugeMetricFamily("kvflow_proxy_worker_load", "Its calls, weighted by size", labels=labels)
        for worker in self._fleet.workers:
            ready.add_metric([worker.role, worker.url.name], worker.healthy and not worker.draining)
            load.add_metric([worker.role, worker.url.name], worker.load)
        yield from (ready, load)
