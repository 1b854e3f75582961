"""HiCache's pools of host memory, in the store."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ... import blocking
from ..._util.log import log
from ...engine.lowlevel import geometry_of
from ...errors import InvalidArgumentError, KVFlowError
from ...memory.handles import Cache
from ..common.options import CommonOptions
from ..common.stats import Kind, Stats
from ..common.store import OptionalStore
from .pools import Buffer, Pool
from .ranks import Rank

_STORED = "stored", "exists"


class HostPool(NamedTuple):
    """`pieces` gives the address and size of each piece of one page. A key stands for `page_size` slots."""

    name: str
    pages: int
    page_size: int
    pieces: Callable[[int], Sequence[tuple[int, int]]]
    heads: int
    form: str
    row_nbytes: int | None = None  # If every piece is rows of this rank's heads.

    def described(self, stage: str) -> Pool:
        first, second, last = (self.pieces(page) for page in (0, 1, self.pages - 1))
        buffers = []
        for (address, nbytes), (following, _), (end, _) in zip(first, second, last, strict=True):
            if end != address + (following - address) * (self.pages - 1):
                raise InvalidArgumentError(f"the pages of HiCache's pool {self.name} are not evenly spaced")
            if row := nbytes and (self.row_nbytes or nbytes):
                buffers.append(Buffer(address, self.pages, following - address, nbytes // row, row, row))
        return Pool(self.name, {stage: buffers}, self.heads, self.form)


class Storage:
    """HiCache's threads call it, and stop for good on an exception. So a failure is a miss."""

    def __init__(
        self,
        engine: blocking.Engine,
        store: OptionalStore,
        options: CommonOptions,
        rank: Rank,
        identity: str,
        observe: Callable[[Stats], None],
    ) -> None:
        self._engine, self._store, self._options = engine, store, options
        self._rank, self._identity, self._observe = rank, identity, observe
        self._pools: dict[str, tuple[Cache, int]] = {}  # Each with its page size.
        self._disabled = False

    def register(self, pool: HostPool, stage: str) -> None:
        """`stage` names the layers that the pool has."""
        if old := self._pools.pop(pool.name, None):
            self._engine.unregister(old[0])
        cache = pool.described(stage).register(self._engine, self._rank, f"{self._identity}, {stage}")
        self._pools[pool.name] = cache, pool.page_size

    def disable(self) -> None:
        """From now on, nothing is looked up or saved."""
        if not self._disabled:
            log.warning("The weights are changing, so this server does without the store until it restarts")
        self._disabled = True

    def match(self, name: str, keys: Sequence[str]) -> int:
        """How many leading pages can be loaded."""
        cache, page_size = self._pools[name]
        found = self._ask(self._store.match_prefix, keys, cache)
        stats, failed = Stats(), found is None or self._store.outage is not None
        stats.record_lookup(len(keys) * page_size, (found or 0) * page_size, failed=failed)
        self._observe(stats)
        return found or 0

    def exist(self, name: str, keys: Sequence[str]) -> list[bool]:
        return self._ask(self._store.exists, keys, self._pools[name][0]) or [False] * len(keys)

    def load(self, name: str, keys: Sequence[str], slots: Any) -> list[bool]:
        return self._move("store_load", self._store.get_blocks, name, keys, slots)

    def save(self, name: str, keys: Sequence[str], slots: Any) -> list[bool]:
        return self._move("store_save", self._put, name, keys, slots)

    def _put(self, keys: Sequence[str], cache: Cache, pages: Any) -> list[bool]:
        results = self._store.put_blocks(keys, cache, pages, replicas=self._options.replicas)
        return [result in _STORED for result in results]

    def _ask(self, question: Callable[..., Any], keys: Sequence[str], cache: Cache) -> Any:
        """None if it could not be asked."""
        if self._disabled:
            return None
        try:
            return question(keys, layouts=[cache.layout], timeout=self._options.lookup_timeout)
        except KVFlowError as error:
            log.warning("The store could not be asked: %s", error)
            return None

    def _move(
        self, kind: Kind, call: Callable[..., list[bool]], name: str, keys: Sequence[str], slots: Any
    ) -> list[bool]:
        (cache, page_size), results = self._pools[name], [False] * len(keys)
        if self._disabled:
            return results
        stats, started = Stats(), time.perf_counter()
        try:
            results = call(keys, cache, slots[::page_size] // page_size)
        except KVFlowError as error:
            log.warning("Pages of %s could not be moved to or from the store: %s", name, error)
        if all(results):
            stats.record(kind, len(keys) * geometry_of(cache).block_nbytes, time.perf_counter() - started)
        else:
            stats.record_failure(kind)
        self._observe(stats)
        return results
