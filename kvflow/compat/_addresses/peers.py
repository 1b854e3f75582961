"""Other engines by the names that callers give them, and what each has registered."""

from dataclasses import dataclass, field

from ..._util.time import deadline
from ...engine.engine import Engine
from ...engine.peer import Peer
from .._endpoints import endpoint_of, without_device
from .memory import placed_by_name
from .table import Placed, Table

# A name that has just been published may take this long to show in our view of the registry.
_LISTING_PATIENCE = 2


@dataclass
class Remote:
    """One link, and the peer's regions as last listed. A restarted peer gets a new one."""

    peer: Peer
    own: bool  # It is this engine, so its addresses are ours too.
    table: Table = field(default_factory=lambda: Table([]))

    async def refresh(self) -> list[Placed]:
        placed = placed_by_name(await self.peer.regions())
        self.table = Table(placed)
        return placed


class Peers:
    """Used on the engine's loop."""

    def __init__(self, engine: Engine, own_names: set[str]) -> None:
        self._engine = engine
        self._own_names = own_names
        self._parts = engine._running()
        self._parts.on_unlinked.add(self._forget)
        self._remotes: dict[str, Remote] = {}

    def known(self, name: str) -> Remote | None:
        """For any thread. The link may have ended."""
        return self._remotes.get(name)

    def is_linked(self, remote: Remote) -> bool:
        return self._parts.core.link_is_open(remote.peer._owner.link)

    async def reach(self, name: str) -> Remote:
        if not isinstance(name, str):
            raise TypeError(f"a peer is named by text, not {name!r}")
        remote = self._remotes.get(name)
        if remote and self.is_linked(remote):
            return remote
        async with deadline(self._parts.operations.timeout(None), lambda: f"linking to {name!r}"):
            peer = await self._dial(without_device(name))
        own = peer is self._parts.connections.linked(self._engine._settings.incarnation)
        remote = self._remotes[name] = Remote(peer, own)
        return remote

    async def _dial(self, name: str) -> Peer:
        """Once, unlike `Engine.link`: whoever gave out its name was listening, and if not now, is gone."""
        connections, directory = self._parts.connections, self._parts.directory
        if name in self._own_names:
            return await connections.reach(None, self._engine._settings.incarnation)
        if directory is None:
            return await connections._until_closed(connections._dial_any(endpoint_of(name)))
        if listing := directory.find(name):
            return await connections.reach(listing.address, listing.incarnation, repr(name))
        return await connections.link_by_name(name, directory, _LISTING_PATIENCE)

    def _forget(self, link: int) -> None:
        self._remotes = {name: each for name, each in self._remotes.items() if each.peer._owner.link != link}
