"""`Store`: the public calls, and joining and leaving."""

import asyncio
import contextlib
import functools
import itertools
import operator
import time
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from typing import Any, Self, TypeVar

from .._util.log import log
from .._util.sizes import nbytes_of
from .._util.threads import in_thread
from .._util.time import deadline, seconds, timeout_or
from ..engine.engine import Engine
from ..engine.lowlevel import Grant, Integers, LowLevel, Stream, check_name
from ..errors import ClosedError, InvalidArgumentError, NotFoundError
from ..memory.handles import Cache
from ..memory.layout import Layout
from ..memory.shared import empty
from ..metrics import Reading
from ..registry import View
from .arena import GRANULE
from .client import Client
from .keys import Key, check_named, digests, encoded
from .node import Node
from .placement import Member, members_among
from .scopes import admit, origin_of
from .session import PutResult
from .values import Buffers, CacheBlocks, Values

T = TypeVar("T")
Pending = Coroutine[Any, Any, T]

_PREFIX = "store/"
_MAX_KEYS_TIMES_LAYOUTS = 1 << 20


class Store:
    """A cache of values in its members' memory. A key must determine its value, and any value may be gone.

    Members meet through the engine's registry. With a `capacity`, this one also holds values, for every
    namespace. Block calls need the model named, by `namespace` or by the cache's tag.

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

    def __init__(self, engine: Engine, *, namespace: str = "default", capacity: int | str = 0) -> None:
        if not isinstance(engine, Engine):
            raise InvalidArgumentError(f"expected a kvflow.Engine, not {engine!r}")
        self._lowlevel = LowLevel(engine)
        self._metric_set = self._lowlevel.metric_set
        self._namespace = check_name(namespace, "a namespace")
        self._timing = functools.partial(self._metric_set.timing, "store_call", self._namespace)
        self._capacity = nbytes_of(capacity, "capacity")
        if 0 < self._capacity < GRANULE:
            raise InvalidArgumentError(f"capacity must be 0, or at least {GRANULE} bytes, not {capacity!r}")
        self._changing = asyncio.Lock()
        self._client: Client | None = None
        self._node: Node | None = None
        self._on_leaving = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self, *, timeout: float | None = None) -> Self:
        """Return once this member knows the others, and the registry knows it. A second call does nothing.

        After an error or a cancellation, the store is not started, and holds no memory.

        Raises:
            InvalidArgumentError: it has a capacity and a registry, but its engine does not listen.
            DeadlineError: the registry did not answer in time.
        """
        async with self._changing:
            if not self._client:
                await self._enter(timeout)
        return self

    async def close(self, *, timeout: float | None = None) -> None:
        """Leave the store. The values that this member held are gone. Its calls under way are not stopped.

        After an error or a cancellation it is closed too, but may stay listed until its engine closes.

        Raises:
            DeadlineError: it took longer than `timeout`, which by default has no limit.
        """
        async with deadline(timeout_or(timeout), lambda: "leaving the store"), self._changing:
            await self._leave()

    async def _enter(self, timeout: float | None) -> None:
        lowlevel = self._lowlevel
        lowlevel.check()
        limit = lowlevel.timeout(timeout)
        if self._capacity and lowlevel.has_registry and not lowlevel.engine.address:
            raise InvalidArgumentError(
                "a store with a capacity needs an engine that listens; give it listen="
            )
        client = self._client = Client(lowlevel)
        self._metric_set.probes.append(self._readings)
        self._on_leaving.callback(self._metric_set.probes.remove, self._readings)
        try:
            if self._capacity:
                # Committing gigabytes takes seconds.
                memory = await in_thread("kvflow-allocate", lambda: empty(self._capacity, "uint8"))
                self._node = Node(lowlevel, memory)
                self._on_leaving.push_async_callback(self._node.close)
            async with deadline(limit, lambda: "joining the store"):
                self._on_leaving.callback(await lowlevel.membership.watch(_PREFIX, self._members_changed))
                if self._node:
                    await self._publish(client, self._node)
        except BaseException:
            await self._leave()
            raise

    async def _leave(self) -> None:
        client, node = self._client, self._node
        self._client = self._node = None
        # With its loop gone, nothing can be awaited, and closing the engine frees the rest.
        if client and not self._lowlevel.orphaned:
            async with self._on_leaving:
                if node and self._lowlevel.usable:
                    await self._lowlevel.membership.withdraw(_PREFIX + node.name)

    def declare_same(self, *caches: Cache) -> None:
        """Say that caches of one layout hold the same thing, so that each may load what another put.

        Raises:
            InvalidArgumentError: their layouts differ, or a cache that is not among them owns those keys.
        """
        self._lowlevel.check()
        layouts = {self._own(cache).layout for cache in caches}
        if len(layouts) != 1:
            raise InvalidArgumentError(
                f"declare_same takes caches of one layout, not of {sorted(map(str, layouts))}"
            )
        check_named(self._namespace, layouts.pop())
        admit(self._lowlevel, self._namespace, caches)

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

        Gives "stored", "exists", "full" or "failed" for each key. The cache's layout is part of the key.

        Raises:
            InvalidArgumentError: the model is not named, or another cache of this layout owns its keys.
            NotFoundError: the cache was unregistered.
        """
        values = CacheBlocks(_cache(cache), blocks, False, stream)
        return self._put(self._digests(keys, cache.layout, values), values, replicas, pin, timeout)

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

        Raises:
            InvalidArgumentError: as for `put_blocks`, or this cache may not load what another one put.
            NotFoundError: the cache was unregistered.
        """
        into = CacheBlocks(_cache(cache), blocks, True, stream)
        return self._get(self._digests(keys, cache.layout, into), into, timeout)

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
        return self._put(self._digests(keys, None, buffers), buffers, replicas, pin, timeout)

    def batch_get(
        self, keys: Sequence[Key], into: Sequence[Any], *, stream: Stream = None, timeout: float | None = None
    ) -> Pending[list[bool]]:
        """Load each value into a buffer, or a list of them, and say for each whether it was loaded.

        Raises:
            InvalidArgumentError: a destination is read-only, overlaps another, or is not its value's size.
        """
        buffers = Buffers(into, True, stream)
        return self._get(self._digests(keys, None, buffers), buffers, timeout)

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
            return (await self._put(keys, buffers, replicas, pin, timeout))[0]

        buffers = Buffers([data], False, stream)
        keys = self._digests([key], None, buffers)
        return only()

    async def get(self, key: Key, *, timeout: float | None = None) -> bytes | None:
        """Give a copy of a value that `put` or `batch_put` stored, or None after a miss."""
        client, keys = self._joined_client(), self._digests([key], None)
        limit, started = self._lowlevel.timeout(timeout), time.monotonic()
        with self._timing("get"):
            sizes = await client.sizes(keys, False, limit)
            if sizes[0] >= 0:
                into = Buffers([value := bytearray(sizes[0])], True, None)
                left = max(limit + started - time.monotonic(), 0)
                async with self._granted(into, left) as (_, grant, left):
                    sizes = await client.get(keys, into, grant, left)
        return bytes(value) if self._count_loads(sizes)[0] else None

    async def match_prefix(
        self, keys: Sequence[Key], layouts: Sequence[Layout] | None = None, *, timeout: float | None = None
    ) -> int:
        """Count the leading keys that are held in every one of `layouts`. This counts as using them.

        Keys of blocks need `layouts`, and keys of buffers take none. A later get may still miss.
        """
        with self._timing("match_prefix"):
            client, (every, count) = self._joined_client(), self._in_layouts(keys, layouts)
            sizes = await client.sizes(every, True, self._lowlevel.timeout(timeout))
        held = [*sizes, -1].index(-1) // count
        self._count_lookups("match_prefix", held, len(sizes) // count)
        return held

    async def exists(
        self, keys: Sequence[Key], *, layouts: Sequence[Layout] | None = None, timeout: float | None = None
    ) -> list[bool]:
        """Say which keys are held. `layouts` is as for `match_prefix`. It does not count as using them."""
        with self._timing("exists"):
            client, (every, count) = self._joined_client(), self._in_layouts(keys, layouts)
            sizes = await client.sizes(every, False, self._lowlevel.timeout(timeout))
        held = [nbytes >= 0 for nbytes in sizes]
        if count > 1:
            held = [all(held[at : at + count]) for at in range(0, len(held), count)]
        self._count_lookups("exists", held.count(True), len(held))
        return held

    async def remove(
        self, keys: Sequence[Key], *, layouts: Sequence[Layout] | None = None, timeout: float | None = None
    ) -> list[bool]:
        """Remove the keys from the nodes that answer, and say which were there in any of `layouts`.

        Gets that are reading a value still finish. If cancelled, it may have removed some keys or copies.
        """
        client, (every, count) = self._joined_client(), self._in_layouts(keys, layouts)
        with self._timing("remove"):
            removed = await client.remove(every, self._lowlevel.timeout(timeout))
        return [any(removed[at : at + count]) for at in range(0, len(every), count)]

    def stats(self) -> dict[str, int]:
        """Count what this member sees and holds. The names of the counts may change between releases."""
        client = self._joined_client()
        stats = {"nodes": len(client.members), "messages": client.messages}
        if self._node:
            index = self._node.index
            stats |= {"keys": len(index), "used_nbytes": index.used_nbytes, "evictions": index.evictions}
        return stats

    def _joined_client(self) -> Client:
        if self._client is None:
            raise ClosedError("the store is not started, or is closed; use `async with`")
        self._lowlevel.check()
        return self._client

    def _readings(self) -> Iterator[Reading]:
        if client := self._client:
            yield "store_nodes", (self._namespace,), [len(client.members)]

    def _count_lookups(self, call: str, hits: int, asked: int) -> None:
        self._metric_set.count("store_lookups", self._namespace, call, "hit", by=hits)
        self._metric_set.count("store_lookups", self._namespace, call, "miss", by=asked - hits)

    def _members_changed(self, view: View) -> None:
        if self._client:
            before = len(self._client.members)
            own = self._lowlevel.incarnation
            # A deeper key belongs to a fleet whose prefix in etcd lies under this one's.
            members = members_among(entry for key, entry in view.items() if "/" not in key)
            self._client.members = sorted(
                member for member in members if member.address or member.incarnation == own
            )
            if len(self._client.members) != before:
                log.info("the store's nodes went from %d to %d", before, len(self._client.members))

    async def _publish(self, client: Client, node: Node) -> None:
        # Look-ups rely on the order of joining, so publish again if another node has joined meanwhile.
        joined = -1
        while joined < (latest := max((m.joined for m in client.members if m.name != node.name), default=0)):
            # The clock orders it after members that have yet to come back to a restarted registry.
            joined = max(latest + 1, time.time_ns())
            member = Member(
                joined, node.name, self._lowlevel.incarnation, self._lowlevel.engine.address, self._capacity
            )
            await self._lowlevel.membership.publish(_PREFIX + node.name, list(member))

    def _digests(
        self, keys: Sequence[Key], layout: Layout | None, values: Values | None = None
    ) -> list[bytes]:
        found = digests(self._namespace, layout, encoded(keys))
        if values and len(values.sizes) != len(found):
            raise InvalidArgumentError(
                f"the lists differ in length: {len(found)} keys and {len(values.sizes)} values"
            )
        return found

    def _in_layouts(self, keys: Sequence[Key], layouts: Sequence[Layout] | None) -> tuple[list[bytes], int]:
        """Each key's digests, next to each other, and how many it has."""
        if isinstance(layouts, Layout):
            layouts = [layouts]
        if layouts is not None and not (isinstance(layouts, list | tuple) and layouts):
            raise InvalidArgumentError(f"layouts must be a list of `cache.layout`, not {layouts!r:.80}")
        scopes = (
            [None]
            if layouts is None
            else [each if isinstance(each, Layout) else Layout.parse(each) for each in layouts]
        )
        checked = encoded(keys)
        if len(checked) * len(scopes) > _MAX_KEYS_TIMES_LAYOUTS:
            raise InvalidArgumentError(
                f"one call takes at most {_MAX_KEYS_TIMES_LAYOUTS:,} keys times layouts"
            )
        every = [b""] * (len(checked) * len(scopes))
        for at, scope in enumerate(scopes):
            every[at :: len(scopes)] = digests(self._namespace, scope, checked)
        return every, len(scopes)

    async def _put(
        self, keys: list[bytes], values: Values, replicas: int, pin: float, timeout: float | None
    ) -> list[PutResult]:
        if not hasattr(replicas, "__index__") or operator.index(replicas) < 1:
            raise InvalidArgumentError(f"replicas must be a whole number above 0, not {replicas!r}")
        pin = seconds(pin, "pin")
        first_rows: dict[bytes, int] = {}
        rows = [row for row, key in enumerate(keys) if first_rows.setdefault(key, row) == row]
        with self._timing("put"):
            async with self._granted(values, timeout) as (client, grant, left):
                answers = await client.put(keys, rows, values, grant, replicas, pin, left)
        results = [answers[first_rows[key]] for key in keys]
        for row in range(len(keys)) - answers.keys():
            if results[row] == "stored":  # A key that is repeated is stored once.
                results[row] = "exists"
        for result in set(results):
            self._metric_set.count("store_puts", self._namespace, result, by=results.count(result))
        stored = itertools.compress(values.sizes, map("stored".__eq__, results))
        self._metric_set.count("store_bytes", self._namespace, "put", by=sum(stored))
        return results

    async def _get(self, keys: list[bytes], into: Values, timeout: float | None) -> list[bool]:
        with self._timing("get"):
            async with self._granted(into, timeout) as (client, grant, left):
                return self._count_loads(await client.get(keys, into, grant, left))

    def _count_loads(self, sizes: list[int]) -> list[bool]:
        """Gives which keys were loaded."""
        misses = sizes.count(-1)
        self._count_lookups("get", len(sizes) - misses, len(sizes))
        self._metric_set.count("store_bytes", self._namespace, "get", by=sum(sizes) + misses)
        return [nbytes >= 0 for nbytes in sizes]

    @contextlib.asynccontextmanager
    async def _granted(
        self, values: Values, timeout: float | None
    ) -> AsyncIterator[tuple[Client, Grant, float]]:
        """Open the values to transfers, and wait for the caller's stream. Also gives the time left."""
        client, left = self._joined_client(), self._lowlevel.timeout(timeout)
        if isinstance(values, CacheBlocks):
            if not self._lowlevel.is_registered(self._own(values.cache)):
                raise NotFoundError(f"{values.cache} was unregistered")
            values.origin = origin_of(self._lowlevel, self._namespace, values.cache, values.writing)
        async with values.granted(self._lowlevel) as grant:
            if values.events:
                left = await self._lowlevel.wait_for_streams(values.events, left)
            yield client, grant, left

    def _own(self, cache: Cache) -> Cache:
        if not self._lowlevel.is_own(_cache(cache)):
            raise InvalidArgumentError(f"{cache} is not the store's engine's own")
        return cache


def _cache(cache: object) -> Cache:
    if not isinstance(cache, Cache):
        raise InvalidArgumentError(f"expected a registered cache, not {cache!r:.80}")
    return cache
