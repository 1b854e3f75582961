"""`Store`: the public calls, and joining and leaving."""

import asyncio
import contextlib
import functools
import operator
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy

from .._util.time import deadline, seconds, timeout_or
from ..engine.engine import Engine
from ..engine.lowlevel import Integers, LowLevel, Stream, check_name
from ..errors import ClosedError, InvalidArgumentError, NotFoundError
from ..memory.handles import Cache
from ..memory.layout import Layout
from ..metrics import Reading
from ..registry import View
from ..registry.background import Step
from . import removals, writes
from .fleet import PREFIX, Fleet
from .formats import BUFFERS, Format
from .keys import Continuation, Key, continuation, digests
from .lookups import Holding, Search, first_miss, formats_in
from .node import Node
from .options import Folders, Size, node_options
from .readers import Reader, converts, cover
from .reads import Read
from .scopes import Scope
from .service import Service
from .session import Session
from .values import Buffers, CacheBlocks, Values
from .wire import STORED, Array
from .writes import RESULTS, PutResult

T = TypeVar("T")
Pending = Coroutine[Any, Any, T]

_MAX_KEYS_TIMES_LAYOUTS = 1 << 20


class Store:
    """A cache in its members' memory and disks. A key must determine its value, and any value may be gone.

    Members meet through the engine's registry. With a `capacity`, this one also holds values, for every
    namespace. Block calls need the model named, by `namespace` or by the cache's tag.

    With `disk`, a folder or a list of them, it also keeps up to `disk_capacity` there, and writes at most
    `disk_write_rate` bytes a second. It remakes lost replicas at up to `repair_rate` bytes a second. On
    closing, it takes up to `drain_timeout` seconds to hand its values to the other nodes and to its disk.

    Results are per key: a node that is dead, or too slow for `timeout=`, gives misses and "failed" puts.
    Leave a call's blocks and buffers alone until it ends. Once it has returned, raised or been cancelled,
    nothing more is written to them. A cancelled put stores each value whole or not at all. A destination's
    contents are undefined after a miss, an error or a cancellation.

    Raises:
        InvalidArgumentError: from any call, for a bad argument.
        ClosedError: if the engine is not running, or for a call on keys and `stats`, if the store is not.
        AccessDeniedError: from any call that reaches a node, if the node has another secret.
        DeadlineError: from a call on device memory, if the work on the caller's stream outlasts `timeout`.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        namespace: str = "default",
        capacity: Size = 0,
        disk: Folders = None,
        disk_capacity: Size = 0,
        disk_write_rate: Size | None = None,
        repair_rate: Size = "256MiB",
        drain_timeout: float = 10,
    ) -> None:
        if not isinstance(engine, Engine):
            raise InvalidArgumentError(f"expected a kvflow.Engine, not {engine!r}")
        self._lowlevel = LowLevel(engine)
        self._metric_set = self._lowlevel.metric_set
        self._namespace = check_name(namespace, "a namespace")
        self._scope = Scope(self._lowlevel, self._namespace)
        self._timing = functools.partial(self._metric_set.timing, "store_call", self._namespace)
        self._options = node_options(
            capacity, disk, disk_capacity, disk_write_rate, repair_rate, drain_timeout
        )
        self._changing = asyncio.Lock()
        self._fleet: Fleet | None = None
        self._node: Node | None = None
        self._service: Service | None = None
        self._on_leaving = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self, *, timeout: float | None = None) -> Self:
        """Return once this member knows the others, and the registry knows it. A second call does nothing.

        After an error or a cancellation, the store is not started, and holds no memory.

        Raises:
            InvalidArgumentError: it has a capacity and a registry, but its engine does not listen; or a
                folder cannot be used, is in use, or holds something else.
            CapacityError: the host lacks that much memory, or a disk that much room.
            DeadlineError: the registry did not answer in time.
        """
        async with self._changing:
            if not self._fleet:
                await self._enter(timeout)
        return self

    async def close(self, *, timeout: float | None = None) -> None:
        """Leave the store. Its calls under way are not stopped.

        A node first hands its values to the others and to its disk, for up to `drain_timeout` or half of
        `timeout`. After an error or a cancellation it is closed too, but may stay listed until its engine
        closes.

        Raises:
            DeadlineError: it took longer than `timeout`, which by default has no limit.
        """
        limit = timeout_or(timeout)
        async with deadline(limit, lambda: "leaving the store"), self._changing:
            await self._leave(min(self._options.drain_timeout, limit / 2))

    async def _enter(self, timeout: float | None) -> None:
        lowlevel, leaving = self._lowlevel, self._on_leaving
        lowlevel.check()
        limit = lowlevel.timeout(timeout)
        if self._options.capacity and lowlevel.has_registry and not lowlevel.engine.address:
            raise InvalidArgumentError(
                "a store with a capacity needs an engine that listens; give it listen="
            )
        fleet = self._fleet = Fleet(lowlevel)
        self._metric_set.probes.append(self._readings)
        leaving.callback(self._metric_set.probes.remove, self._readings)
        leaving.push_async_callback(fleet.close)
        try:
            if self._options.capacity:
                self._node = await Node.open(lowlevel, self._options)
                leaving.push_async_callback(self._node.close)
                self._service = Service(fleet, self._node, self._options)
            watch = functools.partial(self._watch, fleet, self._service)
            await self._join(fleet, [watch, self._service.join] if self._service else [watch], limit)
        except BaseException:
            await self._leave(0)
            raise

    async def _join(self, fleet: Fleet, steps: Sequence[Step], timeout: float) -> None:
        """Take the steps that wait for the registry."""
        async with deadline(timeout, lambda: "joining the store"):
            for step in steps:
                await step()

    async def _watch(self, fleet: Fleet, service: Service | None) -> None:
        changed = functools.partial(self._members_changed, fleet, service)
        self._on_leaving.callback(await self._lowlevel.membership.watch(PREFIX, changed))
        if service:
            self._on_leaving.push_async_callback(service.leave)

    async def _leave(self, drain_timeout: float) -> None:
        fleet, service = self._fleet, self._service
        self._fleet = self._node = self._service = None
        # With its loop gone, nothing can be awaited, and closing the engine frees the rest.
        if fleet and not self._lowlevel.orphaned:
            async with self._on_leaving:
                if service and drain_timeout:
                    await service.drain(drain_timeout)

    @staticmethod
    def _members_changed(fleet: Fleet, service: Service | None, view: View) -> None:
        fleet.update(view)
        if service:
            service.members_changed()

    def declare_same(self, *caches: Cache) -> None:
        """Say that this engine's caches hold the same thing, so that each may load what another put.

        Raises:
            InvalidArgumentError: their layouts cannot be converted, or a cache that is not among them owns
                those keys.
        """
        self._lowlevel.check()
        self._scope.declare_same([self._own(cache) for cache in caches])

    def put_blocks(
        self,
        keys: Sequence[Key],
        cache: Cache,
        blocks: Integers,
        *,
        replicas: int = 1,
        pin: float = 0,
        stream: Stream = None,
        timeout: float | None = None,
    ) -> Pending[list[PutResult]]:
        """Store one block under each key, on `replicas` nodes, safe from eviction for `pin` seconds.

        Gives "stored", "exists", "full" or "failed" for each key. A key has a value for each layout, and
        ranks that hold the same heads share one.

        Raises:
            InvalidArgumentError: the model is not named, or another cache of this layout owns its keys.
            NotFoundError: the cache was unregistered.
        """
        values = CacheBlocks(_cache(cache), blocks, False, stream)
        return self._put(keys, values, replicas, pin, timeout)

    def get_blocks(
        self,
        keys: Sequence[Key],
        cache: Cache,
        blocks: Integers,
        *,
        stream: Stream = None,
        timeout: float | None = None,
    ) -> Pending[list[bool]]:
        """Load each key's value into its block, and say for each whether it was loaded.

        The block may have been put with another tensor-parallel size, pipeline split or order of axes.

        Raises:
            InvalidArgumentError: as for `put_blocks`, or this cache may not load what another one put.
            NotFoundError: the cache was unregistered.
        """
        into = CacheBlocks(_cache(cache), blocks, True, stream)
        return self._get(self._digests(keys, into), into, timeout)

    def batch_put(
        self,
        keys: Sequence[Key],
        values: Sequence[Any],
        *,
        replicas: int = 1,
        pin: float = 0,
        stream: Stream = None,
        timeout: float | None = None,
    ) -> Pending[list[PutResult]]:
        """As `put_blocks`, for values that are a buffer or tensor, or a list of them stored end to end."""
        buffers = Buffers(values, False, stream)
        return self._put(keys, buffers, replicas, pin, timeout)

    def batch_get(
        self, keys: Sequence[Key], into: Sequence[Any], *, stream: Stream = None, timeout: float | None = None
    ) -> Pending[list[bool]]:
        """Load each value into a buffer, or a list of them, and say for each whether it was loaded.

        Raises:
            InvalidArgumentError: a destination is read-only, overlaps another, or is not its value's size.
        """
        buffers = Buffers(into, True, stream)
        return self._get(self._digests(keys, buffers), buffers, timeout)

    def put(
        self,
        key: Key,
        data: Any,
        *,
        replicas: int = 1,
        pin: float = 0,
        stream: Stream = None,
        timeout: float | None = None,
    ) -> Pending[PutResult]:
        """Store one value as `batch_put` does, and give its one result."""

        async def only() -> PutResult:
            return (await self._store(keys, buffers, None, replicas, pin, timeout))[0]

        buffers = Buffers([data], False, stream)
        keys = self._digests([key], buffers)
        return only()

    async def get(self, key: Key, *, timeout: float | None = None) -> bytes | None:
        """Give a copy of a value that `put` or `batch_put` stored, or None after a miss."""
        session, keys = self._session(timeout), self._digests([key])
        with self._timing("get"):
            await (search := Search(session, keys, [BUFFERS.family], False)).until(bool)
            sizes = search.sizes
            if sizes[0] >= 0:
                into = Buffers([value := bytearray(int(sizes[0]))], True, None)
                async with self._granted(into, session.left) as session:
                    sizes = await Read(session, keys, into).run()
        return bytes(value) if self._count_loads(sizes)[0] else None

    async def match_prefix(
        self, keys: Sequence[Key], layouts: Sequence[Layout] | None = None, *, timeout: float | None = None
    ) -> int:
        """Count the leading keys that can be loaded in every one of `layouts`. This counts as using them.

        With no `layouts`, any value under a key counts. A later get may still miss.
        """
        with self._timing("match_prefix"):
            held = await self._look_up(keys, layouts, True, timeout)
        count = first_miss(held)
        self._count_lookups("match_prefix", count, len(held))
        return count

    async def exists(
        self, keys: Sequence[Key], *, layouts: Sequence[Layout] | None = None, timeout: float | None = None
    ) -> list[bool]:
        """Say which keys are held. `layouts` is as for `match_prefix`. It does not count as using them."""
        with self._timing("exists"):
            held = await self._look_up(keys, layouts, False, timeout)
        self._count_lookups("exists", int(numpy.count_nonzero(held)), len(held))
        return held.tolist()  # type: ignore[no-any-return]

    async def remove(
        self, keys: Sequence[Key], *, layouts: Sequence[Layout] | None = None, timeout: float | None = None
    ) -> list[bool]:
        """Remove all values of the keys, or all that `layouts` could load from, and say which keys had any.

        Gets that are reading a value still finish. If cancelled, it may have removed some keys or copies.

        Raises:
            PeerLostError: a key may come back, as from a node that did not answer. They are gone from the
                nodes that did, and the call may be made again.
        """
        session, found, readers = self._session(timeout), self._digests(keys), self._askers(keys, layouts)
        if not len(found):
            return []
        families, chosen = {reader.family for reader in readers}, set[int]()
        with self._timing("remove"):
            if readers:
                session.members = session.fleet.members
                await (search := Search(session, found, families, False)).everywhere(numpy.arange(len(found)))
                held = set[Format]().union(*map(formats_in, set(search.holdings)))
                chosen = {
                    each.id
                    for each in held
                    for reader in readers
                    if each.layout == reader.layout or converts(reader, each)
                }
                chosen.add(BUFFERS.id)  # It is of none of the families, and keeps the list from meaning all.
            there = await removals.remove(session, found, families, chosen)
        return there.tolist()  # type: ignore[no-any-return]

    def stats(self) -> dict[str, int]:
        """Count what this member sees and holds. The names of the counts may change between releases."""
        fleet = self._joined_fleet()
        return {"nodes": len(fleet.members), "messages": fleet.messages} | (
            self._node.stats() if self._node else {}
        )

    def _why_not_ready(self) -> str | None:
        """For a node's readiness probe. Any thread may call it."""
        service = self._service
        return service.why_not_ready() if service else "it is starting or stopping"

    def _joined_fleet(self) -> Fleet:
        if self._fleet is None:
            raise ClosedError("the store is not started, or is closed; use `async with`")
        self._lowlevel.check()
        return self._fleet

    def _session(self, timeout: float | None) -> Session:
        return Session(self._joined_fleet(), self._lowlevel.timeout(timeout))

    def _readings(self) -> Iterator[Reading]:
        if fleet := self._fleet:
            yield "store_nodes", (self._namespace,), [len(fleet.members)]

    def _count_lookups(self, call: str, hits: int, asked: int) -> None:
        self._metric_set.count("store_lookups", self._namespace, call, "hit", by=hits)
        self._metric_set.count("store_lookups", self._namespace, call, "miss", by=asked - hits)

    def _digests(self, keys: Sequence[Key], values: Values | None = None) -> Array:
        found = digests(self._namespace, keys)
        if isinstance(values, CacheBlocks):
            self._scope.check_named(values.cache.layout)
        if values and len(values.sizes) != len(found):
            raise InvalidArgumentError(
                f"the lists differ in length: {len(found)} keys and {len(values.sizes)} values"
            )
        return found

    def _askers(self, keys: Sequence[Key], layouts: Sequence[Layout] | None) -> set[Reader]:
        if isinstance(layouts, Layout):
            layouts = [layouts]
        if layouts is None:
            return set()
        if not (isinstance(layouts, list | tuple) and layouts):
            raise InvalidArgumentError(f"layouts must be a list of `cache.layout`, not {layouts!r:.80}")
        if len(keys) * len(layouts) > _MAX_KEYS_TIMES_LAYOUTS:
            raise InvalidArgumentError(
                f"one call takes at most {_MAX_KEYS_TIMES_LAYOUTS:,} keys times layouts"
            )
        return {
            self._scope.asker(each if isinstance(each, Layout) else Layout.parse(each)) for each in layouts
        }

    async def _look_up(
        self, keys: Sequence[Key], layouts: Sequence[Layout] | None, prefix: bool, timeout: float | None
    ) -> Array:
        session, found, readers = self._session(timeout), self._digests(keys), self._askers(keys, layouts)

        def loadable(holding: Holding) -> bool:
            formats = formats_in(holding)
            return bool(formats) and all(cover(reader, formats) for reader in readers)

        search = Search(session, found, {reader.family for reader in readers}, prefix)
        return await search.until(loadable, leading=prefix)

    def _put(
        self, keys: Sequence[Key], values: Values, replicas: int, pin: float, timeout: float | None
    ) -> Pending[list[PutResult]]:
        found = self._digests(keys, values)
        return self._store(found, values, continuation(self._namespace, keys), replicas, pin, timeout)

    async def _store(
        self,
        keys: Array,
        values: Values,
        continued: Continuation | None,
        replicas: int,
        pin: float,
        timeout: float | None,
    ) -> list[PutResult]:
        if not hasattr(replicas, "__index__") or operator.index(replicas) < 1:
            raise InvalidArgumentError(f"replicas must be a whole number above 0, not {replicas!r}")
        pin, lacking = seconds(pin, "pin"), numpy.full(len(keys), min(operator.index(replicas), 1 << 31))
        with self._timing("put"):
            async with self._granted(values, timeout) as session:
                results = await writes.put(session, keys, values, lacking, pin, continued)
        for number, result in enumerate(RESULTS):
            if count := results.count(number):
                self._metric_set.count("store_puts", self._namespace, result, by=count)
        stored = values.sizes.dot(numpy.frombuffer(results, numpy.uint8) == STORED)
        self._metric_set.count("store_bytes", self._namespace, "put", by=int(stored))
        return [RESULTS[number] for number in results]

    async def _get(self, keys: Array, into: Values, timeout: float | None) -> list[bool]:
        with self._timing("get"):
            async with self._granted(into, timeout) as session:
                return self._count_loads(await Read(session, keys, into).run())

    def _count_loads(self, sizes: Array) -> list[bool]:
        """Gives which keys were loaded."""
        loaded = sizes >= 0
        self._count_lookups("get", int(numpy.count_nonzero(loaded)), len(loaded))
        self._metric_set.count("store_bytes", self._namespace, "get", by=int(sizes.dot(loaded)))
        return loaded.tolist()  # type: ignore[no-any-return]

    @contextlib.asynccontextmanager
    async def _granted(self, values: Values, timeout: float | None) -> AsyncIterator[Session]:
        """Open the values to transfers, and wait for the caller's stream."""
        session = self._session(timeout)
        if not session.members:
            await asyncio.sleep(0)  # Or a caller that tries again at once would never hear of a new node.
        if isinstance(values, CacheBlocks):
            if not self._lowlevel.is_registered(self._own(values.cache)):
                raise NotFoundError(f"{values.cache} was unregistered")
            values.format, values.reader = self._scope.admit(values.cache)
        async with values.granted(self._lowlevel):
            if values.events:
                await self._lowlevel.wait_for_streams(values.events, session.left)
            yield session

    def _own(self, cache: Cache) -> Cache:
        if not self._lowlevel.is_own(_cache(cache)):
            raise InvalidArgumentError(f"{cache} is not the store's engine's own")
        return cache


def _cache(cache: object) -> Cache:
    if not isinstance(cache, Cache):
        raise InvalidArgumentError(f"expected a registered cache, not {cache!r:.80}")
    return cache
