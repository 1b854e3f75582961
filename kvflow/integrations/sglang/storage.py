"""HiCache's pools of host memory, in the store."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ... import blocking
from ..._util.log import Throttle, log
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
        self._errors = Throttle(logging.WARNING)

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
        return self._ask(self._store.match_prefix, name, keys) or 0

    def exist(self, name: str, keys: Sequence[str]) -> list[bool]:
        return self._ask(self._store.exists, name, keys) or [False] * len(keys)

    def count_lookup(self, queried_tokens: int, hit_tokens: int, *, failed: bool = False) -> None:
        """Tokens count once all the pools that a prefix needs have been asked."""
        (stats := Stats()).record_lookup(queried_tokens, hit_tokens, failed=failed)
        self._observe(stats)

    def load(self, name: str, keys: Sequence[str], slots: Any) -> list[bool]:
        return self._move("store_load", self._get, name, keys, slots)

    def save(self, name: str, keys: Sequence[str], slots: Any) -> list[bool]:
        return self._move("store_save", self._put, name, keys, slots)

    # These two give whether each page is where it should be, and how many were moved for that.

    def _get(self, keys: Sequence[str], cache: Cache, pages: Any) -> tuple[list[bool], int]:
        return self._store.get_blocks(keys, cache, pages), len(keys)

    def _put(self, keys: Sequence[str], cache: Cache, pages: Any) -> tuple[list[bool], int]:
        results = self._store.put_blocks(keys, cache, pages, replicas=self._options.replicas)
        return [result in _STORED for result in results], results.count("stored")

    def _ask(self, question: Callable[..., Any], name: str, keys: Sequence[str]) -> Any:
        """None if it was not asked, or failed."""
        if self._disabled or not keys:
            return None
        answer = None
        try:
            answer = question(
                keys, layouts=[self._pools[name][0].layout], timeout=self._options.lookup_timeout
            )
        except KVFlowError as error:
            self._errors.log("The store could not be asked: %s", error)
        if answer is None or self._store.outage is not None:
            self.count_lookup(0, 0, failed=True)
        return answer

    def _move(
        self,
        kind: Kind,
        call: Callable[..., tuple[list[bool], int]],
        name: str,
        keys: Sequence[str],
        slots: Any,
    ) -> list[bool]:
        (cache, page_size), results, moved = self._pools[name], [False] * len(keys), 0
        if self._disabled:
            return results
        stats, started = Stats(), time.perf_counter()
        try:
            results, moved = call(keys, cache, slots[::page_size] // page_size)
        except KVFlowError as error:
            self._errors.log("Pages of %s could not be moved to or from the store: %s", name, error)
        if all(results):
            stats.record(kind, moved * cache.block_nbytes, time.perf_counter() - started)
        else:
            stats.record_failure(kind)
        self._observe(stats)
        return results
