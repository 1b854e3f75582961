"""The metrics of all the proxy's processes, which the leader shows as those of one."""

import asyncio
import os
from collections.abc import Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from ..metrics import Metrics, Reading
from ..metrics.families import FAMILIES
from .context import Context
from .processes.team import LEADER

# `--metrics-port` has a thread that waits for no other process, so it shows what was last gathered.
_GATHER_INTERVAL = 1.0


class Readings:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._metric_set = context.metric_set  # Where `Metrics` looks for it.
        self._gathered: dict[int, list[Reading]] = {}  # By pid. A dead process's stay, so no counter falls.
        self._collectors = CollectorRegistry()
        self._collectors.register(Metrics(self))
        self._metric_set.count("proxy_retries", by=0)
        self._metric_set.probes.append(self._of_workers)
        if context.team.index == LEADER:
            self._metric_set.probes.append(self._of_the_whole)
        context.team.procedures |= {"readings": self._own, "metrics": self._page}

    async def keep_gathering(self) -> None:
        while True:
            await asyncio.sleep(_GATHER_INTERVAL)
            await self._gather()

    async def _gather(self) -> None:
        self._gathered = self._gathered | dict(
            await self._context.team.call_others("readings", timeout=_GATHER_INTERVAL)
        )

    async def _own(self) -> tuple[int, list[Reading]]:
        return os.getpid(), list(self._metric_set.read())

    async def _page(self, accept: str) -> tuple[str, bytes]:
        await self._gather()
        encode, content_type = choose_encoder(accept)
        return content_type, encode(self._collectors)

    def _of_workers(self) -> Iterator[Reading]:
        """Each worker keeps its own series, so that they go when it does."""
        for worker in list(self._context.fleet.workers.values()):
            yield from worker.metric_set.read()

    def _of_the_whole(self) -> Iterator[Reading]:
        yield "proxy_in_flight", (), [self._context.admission.in_flight]
        for worker in list(self._context.fleet.workers.values()):
            yield "proxy_worker_ready", (worker.role, worker.name), [worker.ready]
            yield "proxy_worker_load", (worker.role, worker.name), [worker.load]
        known = set(self._context.fleet.workers)
        for readings in self._gathered.values():
            for name, labels, values in readings:
                if "worker" not in FAMILIES[name].labels or labels in known:
                    yield name, labels, values
