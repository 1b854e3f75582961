"""The objects that make up a running engine, wired together."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from .._native import Counters, Event
from .._util.tasks import Tasks
from ..errors import ClosedError, KVFlowError
from ..memory.devices import Device
from ..memory.handles import Cache, Region
from ..metrics import MetricSet, Reading
from ..registry import Membership
from .connections import ConnectionManager
from .devices import Devices
from .directory import Directory
from .handoff.claimant import Claimant
from .handoff.issuer import Issuer
from .links import Links
from .mailbox import Mailbox
from .operations import Operations
from .peer import Peer
from .queries import Queries
from .registrations import Registrations
from .settings import TRANSPORTS, Settings
from .transfers import Transfers


class EngineContext:
    def __init__(
        self, settings: Settings, open_devices: set[Device], membership: Membership, metric_set: MetricSet
    ) -> None:
        self.membership = membership
        self.metric_set = metric_set
        self._has_registry = settings.registry is not None
        listed = self._has_registry and not settings.registry_optional
        self.directory = Directory(membership, settings) if listed else None
        self.operations = Operations(settings.workers, settings.timeout)
        self.core = self.operations.core
        self.devices = Devices(self.operations, settings, open_devices)
        self.registrations = Registrations(self.operations, self.devices)
        self.transfers = Transfers(self.operations)
        self.mailbox = Mailbox(self.core)
        self.links = Links(self.operations, settings)
        self.connections = ConnectionManager(self.links, settings, metric_set)
        self.issuer = Issuer(self.operations, self.connections.endpoint)
        self.claimant = Claimant(self.operations, self.connections, self.registrations, metric_set)

        self.background = weakref.WeakSet[Tasks]()
        self.on_unlinked: set[Callable[[Peer], None]] = {self.registrations.drop_waiters}
        self.queries = Queries(self.core, self.links.peer)
        self.queries.handlers.update(
            find=self.registrations.find, regions=self.registrations.list_regions, moved=self.links.moved
        )
        self.operations.handlers.update(
            {
                Event.MESSAGE: self._message,
                Event.QUERY: self.queries.arrived,
                Event.UNLINKED: self._unlinked,
                Event.FAILED: self.devices.failed,
                Event.WARNED: self.devices.warned,
                Event.NOTICE: self.links.noticed,
                Event.LAYER: self.issuer.layer_arrived,
                Event.EXPIRED: self.issuer.expired,
            }
        )
        self._names_hixl = "hixl" in settings.transports
        self._counters = Counters(self.core)
        metric_set.probes += [self._counters.read, self._readings]
        metric_set.open()

    def stats(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for name, _, values in self._counters.read():
            totals[name] += int(sum(values[:-1] or values))  # A histogram ends with its sum.
        return self.core.stats() | {
            "transfers_done": totals["transfer_seconds"],
            "transfers_failed": totals["transfer_failures"],
            "transferred_nbytes": totals["transferred_bytes"],
            "caches": self.registrations.count(Cache),
            "regions": self.registrations.count(Region),
            "messages": len(self.mailbox),
        }

    async def close(self) -> None:
        self.metric_set.close()
        self.metric_set.probes.remove(self._readings)
        try:
            self.connections.stop_listening()
            # An exit hook may close the engine after its own loop has gone.
            if self.operations.on_own_loop:
                try:
                    for tasks in (background := list(self.background)):
                        tasks.cancel()
                    await self.connections.close()
                    for tasks in background:
                        await tasks.wait()
                    await self.devices.recall()
                    await self.links.cut_all()
                    await self.devices.wind_down()
                finally:
                    await self.membership.close()
        finally:
            # This stops whatever is left, even after a cancellation, but blocks the loop while it does.
            self.operations.close()
            self.registrations.close()
            self.mailbox.close()

    def _readings(self) -> Iterator[Reading]:
        linked = self.links.transports()
        yield from (("links", (name,), [linked.count(name)]) for name in TRANSPORTS)
        yield "unread_messages", (), [len(self.mailbox)]
        if self._names_hixl:  # Only then, since this reading takes the core's lock.
            with suppress(ClosedError):  # A scrape may have begun before the engine closed.
                yield "hixl_retired_bytes", (), [self.core.stats().get("hixl_retired_nbytes", 0)]
        if self._has_registry and self.membership.in_use:
            yield "registry_in_touch", (), [self.membership.in_touch]

    def _message(self, link: int, _: int, payload: bytes, __: KVFlowError | None) -> None:
        self.mailbox.put(self.links.peer(link), payload)

    def _unlinked(self, link: int, _: int, __: bytes, why: KVFlowError | None) -> None:
        if peer := self.links.ended(link, why):
            for tell in self.on_unlinked:
                tell(peer)
        self.metric_set.count("links_ended")
