"""This cluster's caches and their keys, and the answers to other clusters' queries about them."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..._util.keyed_locks import KeyedLocks
from ..._util.schema import Count, Schema
from ..._util.tasks import Tasks
from ...engine.lowlevel import LowLevel, Query
from ...errors import ClosedError, InvalidArgumentError, NotFoundError
from ...memory.handles import Cache as Handle
from ...memory.pointer import Pointer
from .._addresses.memory import pointer_to
from ._budgets import Allocation
from ._caches import Cache, CacheDesc
from ._keys import KeyId

FIND, LOCATE, PULLED = "datadist.find", "datadist.locate", "datadist.pulled"
_PULL = Schema("the report of a pull", tuple[Count, Count, Count, Count])


@dataclass(eq=False)
class _Entry:
    cache: Cache
    handle: Handle
    addresses: Sequence[int]  # Deallocating empties the cache's own list.
    allocation: Allocation | None
    rows: dict[KeyId, int]
    # For each row that a pull uses up: its key, and the tensors that have not been pulled yet.
    unpulled: dict[int, tuple[KeyId, set[int]]] = field(default_factory=dict)
    deallocated: bool = False


class LocalCaches:
    """Lives on the engine's loop. Only `handle_of` may be called from another thread."""

    def __init__(self, lowlevel: LowLevel, *, pulls_use_up_keys: bool) -> None:
        self._lowlevel = lowlevel
        self._engine = lowlevel.engine
        self._pulls_use_up_keys = pulls_use_up_keys
        self._ids = itertools.count(1)
        self._entries: dict[int, _Entry] = {}
        self._by_key: dict[KeyId, _Entry] = {}
        self._unregistering = KeyedLocks()
        self._tasks = Tasks("kvflow-datadist")
        lowlevel.serve(FIND, self._find)
        lowlevel.serve(LOCATE, self._locate)
        lowlevel.serve(PULLED, self._pulled)

    def handle_of(self, cache: Cache) -> Handle:
        entry = self._entries.get(cache.cache_id)
        if entry is None or entry.cache is not cache or entry.deallocated:
            self._lowlevel.check()
            raise NotFoundError(f"cache {cache.cache_id} is not registered here, or no longer")
        return entry.handle

    async def add(
        self,
        desc: CacheDesc,
        addresses: Sequence[int],
        rows: Mapping[KeyId, int],
        *,
        paged: bool,
        access: str,
        allocation: Allocation | None = None,
    ) -> Cache:
        if taken := next((key for key in rows if key in self._by_key), None):
            owner = self._by_key[taken].cache.cache_id
            raise InvalidArgumentError(f"the key of {_described(taken)} already names cache {owner}")
        cache = Cache(next(self._ids), desc, list(addresses), paged)
        handle = self._engine.register_cache(f"#{cache.cache_id}", pointers_to(cache), access=access)
        entry = self._entries[cache.cache_id] = _Entry(cache, handle, addresses, allocation, dict(rows))
        for key, row in rows.items():
            self._by_key[key] = entry
            if allocation and key[0] == "request" and self._pulls_use_up_keys:
                entry.unpulled[row] = key, set(range(desc.num_tensors))
        return cache

    async def unregister(self, cache_id: int) -> None:
        # A second caller waits for the first, because either may free the memory once it returns.
        async with self._unregistering[cache_id]:
            if entry := self._entries.get(cache_id):
                await self._drop(entry)

    async def deallocate(self, cache: Cache) -> None:
        entry = self._entries.get(cache.cache_id)
        if entry is None or entry.cache is not cache:
            return
        if not entry.allocation:
            raise InvalidArgumentError(f"cache {cache.cache_id} was registered; use unregister_cache")
        entry.deallocated, cache.tensor_addrs = True, []
        if cache.is_blocks_cache or not entry.rows:
            await self._drop(entry)

    async def remove_key(self, key: KeyId) -> None:
        if entry := self._by_key.pop(key, None):
            entry.unpulled.pop(entry.rows.pop(key), None)
            if entry.deallocated and not entry.rows:
                await self._drop(entry)

    def clear(self) -> None:
        """Let go of the allocations, once the engine has closed."""
        self._entries.clear()
        self._by_key.clear()

    async def _drop(self, entry: _Entry) -> None:
        del self._entries[entry.cache.cache_id]
        while entry.rows:
            del self._by_key[entry.rows.popitem()[0]]
        try:
            await self._engine.unregister(entry.handle)
        finally:
            if entry.allocation:
                entry.allocation.budget.free(entry.allocation)

    def _find(self, query: Query, kind: str, first: int, second: int) -> None:
        key = kind, first, second
        entry = self._entries.get(first) if kind == "row" else self._by_key.get(key)
        row = entry.rows.get(key, second) if entry else 0
        if entry is None or row >= entry.handle.num_blocks:
            raise NotFoundError(f"it has no {_described(key)}")
        query.answer([entry.handle.name, row, entry.cache.cache_id if row in entry.unpulled else None])

    def _locate(self, query: Query, addresses: list[int]) -> None:
        query.answer([self._place_of(address) for address in addresses])

    def _place_of(self, address: int) -> tuple[str, int, int]:
        for entry in self._entries.values():
            nbytes = entry.handle.num_blocks * entry.handle.block_nbytes // len(entry.handle.layers)
            for tensor, start in enumerate(entry.addresses):
                if start <= address < start + nbytes and entry.handle.access == "rw":
                    return entry.handle.name, tensor, address - start
        raise InvalidArgumentError(f"address {address:#x} lies in none of its remotely accessible caches")

    def _pulled(self, query: Query, *pull: object) -> None:
        cache_id, row, first, stop = _PULL.check(pull)
        self._tasks.start(self._use_up(query, cache_id, row, range(first, stop)))

    async def _use_up(self, query: Query, cache_id: int, row: int, tensors: range) -> None:
        with contextlib.suppress(ClosedError):
            if (entry := self._entries.get(cache_id)) and row in entry.unpulled:
                key, left = entry.unpulled[row]
                left -= {tensor for tensor in left if tensor in tensors}
                if not left:
                    await self.remove_key(key)
            query.answer(None)


def pointers_to(cache: Cache) -> list[Pointer]:
    """Its tensors, as rows of bytes."""
    nbytes, rows = cache.cache_desc.size, cache.cache_desc.batch_size
    shape = rows, nbytes // rows
    return [Pointer(at, shape, device=pointer_to(at, nbytes).device) for at in cache.tensor_addrs]


def _described(key: KeyId) -> str:
    kind, first, second = key
    if kind == "row":
        return f"cache {first} with a row {second}"
    return f"blocks cache of model {second}" if kind == "blocks" else f"{kind} {first} of model {second}"
