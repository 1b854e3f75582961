"""Finds other clusters' caches by key or by address, and moves bytes to and from them."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._util.schema import Count, Schema
from ...engine.lowlevel import LowLevel, StreamEvents
from ...engine.peer import Peer
from ...errors import InvalidArgumentError, KVFlowError, NotFoundError
from ...memory.handles import Cache as Handle
from .._failures import log
from ._catalog import FIND, LOCATE, PULLED
from ._clusters import Clusters
from ._keys import BlocksCacheKey, Key, Name
from ._moves import Move, Tensors

_FOUND = Schema("its answer", tuple[str, Count, Count | None])
_PLACES = Schema("its answer", list[tuple[str, Count, Count]])


class Found(NamedTuple):
    cache: Handle
    row: int
    # The cache's id, if its owner wants to hear that this row has been pulled.
    awaited: int | None = None


# Given the other cluster's tensors and the key's row in them, says what to move.
Planner = Callable[[Tensors, int], Move]


class Remotes:
    """Lives on the engine's loop."""

    def __init__(self, lowlevel: LowLevel, clusters: Clusters, timeout: float) -> None:
        self.timeout = timeout
        self._lowlevel = lowlevel
        self._clusters = clusters
        # Only a blocks key is remembered: it lasts exactly as long as its handle works.
        self._paged: weakref.WeakKeyDictionary[Peer, dict[Name, Found]] = weakref.WeakKeyDictionary()

    async def pull(self, key: Key, tensors: range | None, plan: Planner, events: StreamEvents) -> None:
        peer = self._clusters.peer(key.cluster_id)
        found, pulled = await self._move(peer, key, tensors, plan, self.timeout, events)
        if found.awaited is not None:
            query = [PULLED, found.awaited, found.row, pulled.start, pulled.stop]
            try:
                await self._lowlevel.ask(peer, f"giving back {key} to", query, self.timeout)
            except KVFlowError as error:
                log.warning("the pull succeeded, but its key may not be used up: %s", error)

    async def push(self, key: Key, tensors: range, plan: Planner, layers: int, events: StreamEvents) -> None:
        # The original sends one layer at a time, and gives each the whole timeout.
        await self._move(
            self._clusters.peer(key.cluster_id), key, tensors, plan, layers * self.timeout, events
        )

    async def find(self, key: Key) -> Found:
        return await self._find(self._clusters.peer(key.cluster_id), key)

    async def locate(self, cluster_id: int, addresses: Sequence[int]) -> list[tuple[Handle, int, int]]:
        """The cache, tensor and offset of each address."""
        peer = self._clusters.peer(cluster_id)
        places = await self._lowlevel.ask(
            peer, "looking up addresses of", [LOCATE, addresses], self.timeout, _PLACES
        )
        if len(places) != len(addresses):
            raise _PLACES.malformed(f"it has {len(places)} places for {len(addresses)} addresses")
        caches = {name: await peer.cache(name, timeout=self.timeout) for name in {at[0] for at in places}}
        return [(caches[name], tensor, offset) for name, tensor, offset in places]

    async def _move(
        self, peer: Peer, key: Key, tensors: range | None, plan: Planner, timeout: float, events: StreamEvents
    ) -> tuple[Found, range]:
        async def attempt(found: Found) -> tuple[Found, range]:
            theirs = Tensors.of(found.cache, tensors)
            await plan(theirs, found.row).run(self._lowlevel, timeout, events)
            return found, theirs.numbers

        if known := self._paged.get(peer, {}).get(key._name):
            try:
                return await attempt(known)
            except (NotFoundError, InvalidArgumentError):
                self._paged[peer].pop(key._name, None)  # The key may name a new cache by now.
        return await attempt(await self._find(peer, key))

    async def _find(self, peer: Peer, key: Key) -> Found:
        query = [FIND, *key._name]
        name, row, awaited = await self._lowlevel.ask(
            peer, f"looking up {key} at", query, self.timeout, _FOUND
        )
        found = Found(await peer.cache(name, timeout=self.timeout), row, awaited)
        if isinstance(key, BlocksCacheKey):
            self._paged.setdefault(peer, {})[key._name] = found
        return found
