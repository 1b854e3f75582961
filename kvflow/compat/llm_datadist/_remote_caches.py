"""Finds other clusters' caches by key or by address, and moves bytes to and from them."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._util.schema import Count, Schema
from ...blocking.runner import Runner
from ...engine.lowlevel import LowLevel
from ...engine.peer import Peer
from ...errors import InvalidArgumentError, KVFlowError, NotFoundError
from ...memory.handles import Cache as Handle
from .._failures import log
from ._keys import BlocksCacheKey, Key, KeyId
from ._local_caches import FIND, LOCATE, PULLED
from ._plans import Tensors, TransferPlan

_FOUND = Schema("its answer", tuple[str, Count, Count | None])
_PLACES = Schema("its answer", list[tuple[str, Count, Count]])

# Given the other cluster's tensors and the key's row in them, says what to move.
Planner = Callable[[Tensors, int], TransferPlan]


class Found(NamedTuple):
    cache: Handle
    row: int
    report_id: int | None  # The cache's id, if its owner wants to hear that this row has been pulled.


class RemoteCaches:
    """Queries run on the engine's loop, and transfers on the caller's thread."""

    def __init__(self, lowlevel: LowLevel, runner: Runner, timeout: float) -> None:
        self.timeout = timeout
        self._lowlevel = lowlevel
        self._runner = runner
        # Only a blocks key is remembered: it lasts exactly as long as its handle works.
        self._paged: weakref.WeakKeyDictionary[Peer, dict[KeyId, Found]] = weakref.WeakKeyDictionary()

    def pull(self, peer: Peer, key: Key, tensors: range | None, plan: Planner) -> None:
        found = self.transfer(peer, key, tensors, plan, self.timeout)
        if found.report_id is not None:
            pulled = Tensors(found.cache, tensors).numbers
            query = [PULLED, found.report_id, found.row, pulled.start, pulled.stop]
            try:
                self._runner.run(self._lowlevel.ask(peer, f"giving back {key} to", query, self.timeout))
            except KVFlowError as error:
                log.warning("the pull succeeded, but its key may not be used up: %s", error)

    def transfer(self, peer: Peer, key: Key, tensors: range | None, plan: Planner, timeout: float) -> Found:
        def attempt(found: Found) -> Found:
            plan(Tensors(found.cache, tensors), found.row).run(self._lowlevel, timeout)
            return found

        if known := self._paged.get(peer, {}).get(key._id):
            try:
                return attempt(known)
            except (NotFoundError, InvalidArgumentError):
                self._paged[peer].pop(key._id, None)  # The key may name a new cache by now.
        return attempt(self._runner.run(self.find(peer, key)))

    async def find(self, peer: Peer, key: Key) -> Found:
        doing, query = f"looking up {key} at", [FIND, *key._id]
        name, row, report_id = await self._lowlevel.ask(peer, doing, query, self.timeout, _FOUND)
        found = Found(await peer.cache(name, timeout=self.timeout), row, report_id)
        if isinstance(key, BlocksCacheKey):
            self._paged.setdefault(peer, {})[key._id] = found
        return found

    async def locate(self, peer: Peer, addresses: Sequence[int]) -> list[tuple[Handle, int, int]]:
        """The cache, tensor and offset of each address."""
        query = [LOCATE, addresses]
        places = await self._lowlevel.ask(peer, "looking up addresses of", query, self.timeout, _PLACES)
        if len(places) != len(addresses):
            raise _PLACES.malformed(f"it has {len(places)} places for {len(addresses)} addresses")
        caches = {name: await peer.cache(name, timeout=self.timeout) for name in {at[0] for at in places}}
        return [(caches[name], tensor, offset) for name, tensor, offset in places]
