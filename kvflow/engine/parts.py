"""The parts of a running engine, wired together."""

from collections import Counter
from collections.abc import Callable, Iterator

from .._native import Event, Meters
from ..errors import KVFlowError
from ..memory.handles import Cache, Region
from ..metrics import Reading, Sheet
from ..registry import Membership
from .devices import Devices
from .directory import Directory
from .doorway import Doorway
from .handoff.claimant import Claimant
from .handoff.issuer import Issuer
from .links import Links
from .mailbox import Mailbox
from .operations import Operations
from .queries import Queries
from .registrations import Registrations
from .settings import TRANSPORTS, Settings
from .transfers import Transfers


class Parts:
    def __init__(
        self, settings: Settings, npus: set[int], membership: Membership, sheet: Sheet, *, listed: bool
    ) -> None:
        """`listed` says that the engine was given a registry, and so goes by its name there."""
        self.membership = membership
        self.sheet = sheet
        self.directory = Directory(membership, settings) if listed else None
        self.operations = Operations(settings.workers, settings.timeout)
        self.core = self.operations.core
        self.devices = Devices(self.operations, settings, npus)
        self.registrations = Registrations(self.operations, self.devices)
        self.transfers = Transfers(self.operations)
        self.mailbox = Mailbox(self.core)
        self.links = Links(self.operations, settings)
        self.doorway = Doorway(self.links, settings, sheet)
        self.issuer = Issuer(self.operations)
        self.claimant = Claimant(self.operations, self.doorway, self.registrations, sheet)

        self.on_unlinked: set[Callable[[int], None]] = {self.registrations.drop_waiters}
        self.queries = Queries(self.core)
        self.queries.handlers.update(
            find=self.registrations.find, regions=self.registrations.list_regions, moved=self.links.moved
        )
        self.operations.handlers.update(
            {
                Event.MESSAGE: self._message,
                Event.QUERY: self.queries.arrived,
                Event.UNLINKED: self._unlinked,
                Event.FAILED: self.devices.failed,
                Event.NOTICE: self.links.noticed,
                Event.LAYER: self.issuer.layer_arrived,
                Event.EXPIRED: self.issuer.expired,
            }
        )
        self._meters = Meters(self.core)
        sheet.probes += [self._meters.read, self._readings]
        sheet.open()

    def stats(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for name, _, values in self._meters.read():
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
        self.sheet.close()
        self.sheet.probes.remove(self._readings)
        try:
            self.doorway.stop_listening()
            # An exit hook may close the engine after its own loop has gone.
            if self.operations.at_home:
                try:
                    await self.doorway.close()
                    await self.devices.recall()
                    await self.links.cut_all()
                finally:
                    await self.membership.close()
        finally:
            # Waiting above only spares the loop: this fences whatever is left, even when cancelled.
            self.operations.close()
            self.registrations.close()
            self.mailbox.close()

    def _readings(self) -> Iterator[Reading]:
        linked = self.links.transports()
        yield from (("links", (name,), [linked.count(name)]) for name in TRANSPORTS)
        yield "unread_messages", (), [len(self.mailbox)]
        if self.directory:
            yield "registry_in_touch", (), [self.membership.in_touch]

    def _message(self, link: int, _: int, payload: bytes, __: KVFlowError | None) -> None:
        self.mailbox.put(self.links.peer(link), payload)

    def _unlinked(self, link: int, _: int, __: bytes, why: KVFlowError | None) -> None:
        for tell in self.on_unlinked:
            tell(link)
        self.links.ended(link, why)
        self.sheet.count("links_ended")
