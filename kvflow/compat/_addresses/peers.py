"""Other engines by the names that callers give them, and what each has registered."""

import functools
import re

from ..._util.schema import Schema
from ..._util.sizes import whole_number
from ..._util.time import deadline
from ...engine.lowlevel import AddressBatch, AddressMap, LowLevel, Query
from ...engine.peer import Peer
from ...memory.handles import Region
from .._endpoints import dialed, endpoint_of, without_device

# A region's name begins with its address, which is how peers learn it.
_NAME = re.compile(r"(0x[0-9a-f]+) #\d+")
_REGION_AT = "region_at"
_NAME_OR_NONE = Schema("the region's name", str | None)
# Looking up one region takes about as long as listing this many.
_REGIONS_PER_LOOKUP = 16


class Remote:
    """One link, and the peer's regions as far as they are known. A restarted peer gets a new one."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.regions = AddressMap()
        self._lookups_left = 0

    async def refresh(self) -> list[int]:
        """List all of its regions. Gives their addresses, in the order in which it registered them."""
        listed, self.regions = await self.peer.regions(), AddressMap()
        self._lookups_left = len(listed) // _REGIONS_PER_LOOKUP
        return [address for region in listed.values() if (address := self._add(region))]

    async def look_up_missing(self, lowlevel: LowLevel, batch: AddressBatch) -> None:
        """Ask for new regions singly, until that has cost as much as listing all of them again."""
        while self._lookups_left and (piece := batch.first_outside(self.regions)):
            self._lookups_left -= 1
            query, timeout = [_REGION_AT, *piece], lowlevel.timeout()
            if not (name := await lowlevel.ask(self.peer, "asking", query, timeout, _NAME_OR_NONE)):
                break
            self._add(await self.peer.region(name))

    def _add(self, region: Region) -> int | None:
        if (match := _NAME.fullmatch(region.name)) and (
            address := int(match[1], 16)
        ) + region.nbytes < 1 << 63:
            self.regions.add(address, region.nbytes, region)
            return address
        return None


class Peers:
    """Used on the engine's loop, except for `linked`."""

    def __init__(self, lowlevel: LowLevel, own_names: set[str], own_regions: AddressMap) -> None:
        self._lowlevel = lowlevel
        self._own_names = own_names
        self._remotes: dict[str, Remote] = {}
        lowlevel.on_unlinked.add(self._forget)
        lowlevel.serve(_REGION_AT, functools.partial(_answer_region_at, own_regions))

    def linked(self, name: str) -> Remote | None:
        if not isinstance(name, str):
            raise TypeError(f"a peer is named by text, not {name!r}")
        remote = self._remotes.get(name)
        return remote if remote and self._lowlevel.is_open(remote.peer) else None

    async def reach(self, name: str) -> Remote:
        if not (remote := self.linked(name)):
            async with deadline(self._lowlevel.timeout(), lambda: f"linking to {name!r}"):
                remote = self._remotes[name] = Remote(await self._dial(without_device(name)))
        return remote

    async def _dial(self, name: str) -> Peer:
        """Unlike `Engine.link`, it tries once. A peer listens before it gives out its name, so it is gone."""
        lowlevel = self._lowlevel
        if name not in self._own_names:
            target = name if lowlevel.has_registry else await dialed(lowlevel, endpoint_of(name))
            if str(target) not in self._own_names:
                return await lowlevel.link_once(target)
        return await lowlevel.reach(None, lowlevel.incarnation, repr(name))

    def _forget(self, peer: Peer) -> None:
        self._remotes = {name: each for name, each in self._remotes.items() if each.peer is not peer}


def _answer_region_at(regions: AddressMap, query: Query, address: int, nbytes: int) -> None:
    region = regions.get(whole_number(address, "an address", 0), whole_number(nbytes, "a length", 1))
    query.answer(region and region.name)
