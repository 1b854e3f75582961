"""The state that a proxy's routes and its flow share."""

import asyncio
import contextlib
from collections.abc import Iterator

from ..metrics import MetricSet, Reading
from .auth import Authorizer
from .failures import bad_request, shutting_down, too_many
from .fleet import Fleet
from .settings import Settings


class Context:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.auth = Authorizer(settings)
        self.fleet = Fleet(settings)
        self.admission = Admission(settings.max_in_flight)
        self.seen_preemption = False
        self.metric_set = MetricSet()
        self.metric_set.probes.append(self._readings)
        self.metric_set.count("proxy_retries", by=0)

    def _readings(self) -> Iterator[Reading]:
        yield "proxy_in_flight", (), [self.admission.in_flight]
        for worker in self.fleet.workers:
            labels = worker.role, worker.url.name
            yield "proxy_worker_ready", labels, [worker.healthy and not worker.draining]
            yield "proxy_worker_load", labels, [worker.load]


class Admission:
    """Counts hand-offs in flight, and turns away those beyond the bound or during a drain."""

    def __init__(self, limit: int) -> None:
        self.in_flight = 0
        self.draining = False
        self._limit = limit
        self._drained = asyncio.Event()

    def enter(self) -> None:
        if self.draining:
            raise shutting_down()
        self._take(1)

    def add_choices(self, count: int) -> None:
        """Count `count` more choices for a request that has entered."""
        if count >= self._limit:
            raise bad_request(f"a request may ask for {self._limit:,} choices, not {count + 1:,}")
        self._take(count)

    def _take(self, count: int) -> None:
        if self.in_flight + count > self._limit:
            raise too_many(f"the proxy takes {self._limit:,} requests at once, and counts each choice as one")
        self.in_flight += count

    def leave(self, count: int) -> None:
        self.in_flight -= count
        if self.draining and not self.in_flight:
            self._drained.set()

    async def drain(self, timeout: float) -> None:
        self.draining = True
        if self.in_flight:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), timeout)
