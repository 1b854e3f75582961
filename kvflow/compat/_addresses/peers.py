"""Other engines by the names that callers give them, and what each has registered."""

from dataclasses import dataclass, field

from ..._util.time import deadline
from ...engine.lowlevel import LowLevel
from ...engine.peer import Peer
from .._endpoints import endpoint_of, without_device
from .memory import placed_by_name
from .table import Placed, Table


@dataclass
class Remote:
    """One link, and the peer's regions as last listed. A restarted peer gets a new one."""

    peer: Peer
    table: Table = field(default_factory=lambda: Table([]))

    async def refresh(self) -> list[Placed]:
        placed = placed_by_name(await self.peer.regions())
        self.table = Table(placed)
        return placed


class Peers:
    """Used on the engine's loop."""

    def __init__(self, lowlevel: LowLevel, own_names: set[str]) -> None:
        self._lowlevel = lowlevel
        self._own_names = own_names
        lowlevel.on_unlinked.add(self._forget)
        self._remotes: dict[str, Remote] = {}

    def known(self, name: str) -> Remote | None:
        """For any thread. The link may have ended."""
        return self._remotes.get(name)

    async def reach(self, name: str) -> Remote:
        if not isinstance(name, str):
            raise TypeError(f"a peer is named by text, not {name!r}")
        remote = self._remotes.get(name)
        if remote and self._lowlevel.is_open(remote.peer):
            return remote
        async with deadline(self._lowlevel.timeout(), lambda: f"linking to {name!r}"):
            peer = await self._dial(without_device(name))
        remote = self._remotes[name] = Remote(peer)
        return remote

    async def _dial(self, name: str) -> Peer:
        """Once, unlike `Engine.link`: whoever gave out its name was listening, and if not now, is gone."""
        lowlevel = self._lowlevel
        if name in self._own_names:
            return await lowlevel.reach(None, lowlevel.incarnation, repr(name))
        return await lowlevel.link_once(name if lowlevel.has_registry else endpoint_of(name))

    def _forget(self, peer: Peer) -> None:
        self._remotes = {name: each for name, each in self._remotes.items() if each.peer is not peer}
