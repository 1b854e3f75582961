"""The public face of a store."""

import asyncio
import itertools
import operator
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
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
from .contact import Put
from .keys import Key, digests, encoded
from .node import Node
from .placement import Member, members_among
from .scopes import admit, check_named, origin_of
from .values import Blocks, Buffers, Values

T = TypeVar("T")
Pending = Coroutine[Any, Any, T]

_PREFIX = "store/"
_MAX_KEYS_TIMES_LAYOUTS = 1 << 20


class Store:
    """A cache: a key must determine its value. A value is visible whole or not at all.

    Members meet through the engine's registry. With a `capacity`, this one also holds values, for every
    namespace. Results are per key: a node that is dead, or too slow for `timeout=`, gives misses.
    Block calls need the model named, by `namespace` or by the cache's tag.
    """

    def __init__(self, engine: Engine, *, namespace: str = "default", capacity: int | str = 0) -> None:
        if not isinstance(engine, Engine):
            raise InvalidArgumentError(f"expected a kvflow.Engine, not {engine!r}")
        self._lowlevel = LowLevel(engine)
        self._metric_set = self._lowlevel.metric_set
        self._namespace = check_name(namespace, "a namespace")
        self._capacity = nbytes_of(capacity, "capacity")
        if 0 < self._capacity < GRANULE:
            raise InvalidArgumentError(f"capacity must be 0, or at least {GRANULE} bytes, not {capacity!r}")
        self._changing = asyncio.Lock()
        self._client: Client | None = None
        self._node: Node | None = None
        self._stop_watching: Callable[[], None] | None = None

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self, *, timeout: float | None = None) -> Self:
        """Return once this member knows the others, and the registry knows it."""
        async with self._changing:
            if not self._client:
                await self._enter(timeout)
        return self

    async def close(self, *, timeout: float | None = None) -> None:
        """Leave the store. The values that this member held are gone."""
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
        try:
            if self._capacity:
                # Committing gigabytes takes seconds.
                memory = await in_thread("kvflow-allocate", lambda: empty(self._capacity, "uint8"))
                self._node = Node(lowlevel, memory)
            async with deadline(limit, lambda: "joining the store"):
                self._stop_watching = await lowlevel.membership.watch(_PREFIX, self._members_changed)
                if self._node:
                    await self._join(client, self._node)
        except BaseException:
            await self._leave()
            raise

    async def _leave(self) -> None:
        client, node, stop_watching = self._client, self._node, self._stop_watching
        self._client = self._node = self._stop_watching = None
        if client:
            self._metric_set.probes.remove(self._readings)
        if client and self._lowlevel.orphaned:
            return  # Closing the engine lets go of the rest.
        if stop_watching:
            stop_watching()
        if client and node:
            try:
                if self._lowlevel.usable:
                    await self._lowlevel.membership.withdraw(_PREFIX + node.name)
            finally:
                await node.close()

    def declare_same(self, *caches: Cache) -> None:
        """Say that caches of one layout hold the same thing, so that each may load what another put."""
        self._lowlevel.check()
        layouts = {self._own(_cache(cache)).layout for cache in caches}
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
    ) -> Pending[list[Put]]:
        """Store one block under each key, safe from eviction for `pin` seconds. The layout is part of it."""
        values = Blocks(_cache(cache), blocks, False, stream)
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
        """Load each key's value into its block. After a miss, that block's contents are undefined."""
        into = Blocks(_cache(cache), blocks, True, stream)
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
    ) -> Pending[list[Put]]:
        """Store each value: one buffer or tensor, or a list of them that is stored end to end."""
        buffers = Buffers(values, False, stream)
        return self._put(self._digests(keys, None, buffers), buffers, replicas, pin, timeout)

    def batch_get(
        self, keys: Sequence[Key], into: Sequence[Any], *, stream: Stream = None, timeout: float | None = None
    ) -> Pending[list[bool]]:
        """Load each value into a buffer, or a list of them, of exactly its size."""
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
    ) -> Pending[Put]:
        """Store one value, as `batch_put` does."""

        async def only() -> Put:
            return (await self._put(keys, buffers, replicas, pin, timeout))[0]

        buffers = Buffers([data], False, stream)
        keys = self._digests([key], None, buffers)
        return only()

    async def get(self, key: Key, *, timeout: float | None = None) -> bytes | None:
        """Give a copy of the value, or None after a miss."""
        client, keys = self._joined_client(), self._digests([key], None)
        limit, started = self._lowlevel.timeout(timeout), asyncio.get_running_loop().time()
        with self._metric_set.timing("store_call", self._namespace, "get"):
            (nbytes,) = await client.sizes(keys, False, limit)
            if nbytes < 0:
                self._count_lookups("get", 0, 1)
                return None
            value, left = bytearray(nbytes), max(limit - asyncio.get_running_loop().time() + started, 0)
            return bytes(value) if (await self._load(keys, Buffers([value], True, None), left))[0] else None

    async def match_prefix(
        self, keys: Sequence[Key], layouts: Sequence[Layout] | None = None, *, timeout: float | None = None
    ) -> int:
        """Count the leading keys that are held in every one of `layouts`. This counts as using them."""
        with self._metric_set.timing("store_call", self._namespace, "match_prefix"):
            sizes, count = await self._sizes(keys, layouts, True, timeout)
        held = [*sizes, -1].index(-1) // count
        self._count_lookups("match_prefix", held, len(sizes) // count)
        return held

    async def exists(
        self, keys: Sequence[Key], *, layouts: Sequence[Layout] | None = None, timeout: float | None = None
    ) -> list[bool]:
        """Say which keys are held, in every one of `layouts`. This does not count as using them."""
        with self._metric_set.timing("store_call", self._namespace, "exists"):
            sizes, count = await self._sizes(keys, layouts, False, timeout)
        held = [-1 not in row for row in zip(*[iter(sizes)] * count, strict=True)]
        self._count_lookups("exists", held.count(True), len(held))
        return held

    async def remove(
        self, keys: Sequence[Key], *, layouts: Sequence[Layout] | None = None, timeout: float | None = None
    ) -> list[bool]:
        """Remove the keys from the members that can be reached, and say which were there."""
        client, (every, count) = self._joined_client(), self._in_layouts(keys, layouts)
        with self._metric_set.timing("store_call", self._namespace, "remove"):
            removed = await client.remove(every, self._lowlevel.timeout(timeout))
        return [any(removed[at : at + count]) for at in range(0, len(every), count)]

    def stats(self) -> dict[str, int]:
        """What this member sees and holds. The keys may change between releases."""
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

    async def _join(self, client: Client, node: Node) -> None:
        # Others that joined meanwhile may have taken keys, so it must not seem to precede them.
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
        found = self._scoped(layout, encoded(keys))
        if values and len(values.sizes) != len(found):
            raise InvalidArgumentError(
                f"the lists differ in length: {len(found)} keys and {len(values.sizes)} values"
            )
        return found

    def _scoped(self, layout: Layout | None, keys: list[bytes]) -> list[bytes]:
        if layout:
            check_named(self._namespace, layout)
        return digests(self._namespace, layout, keys)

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
            every[at :: len(scopes)] = self._scoped(scope, checked)
        return every, len(scopes)

    async def _sizes(
        self, keys: Sequence[Key], layouts: Sequence[Layout] | None, touch: bool, timeout: float | None
    ) -> tuple[list[int], int]:
        client, (every, count) = self._joined_client(), self._in_layouts(keys, layouts)
        return await client.sizes(every, touch, self._lowlevel.timeout(timeout)), count

    async def _put(
        self, keys: list[bytes], values: Values, replicas: int, pin: float, timeout: float | None
    ) -> list[Put]:
        if not hasattr(replicas, "__index__") or operator.index(replicas) < 1:
            raise InvalidArgumentError(f"replicas must be a whole number above 0, not {replicas!r}")
        pin = seconds(pin, "pin")
        with self._metric_set.timing("store_call", self._namespace, "put"):
            results = await self._with(
                values,
                timeout,
                lambda client, grant, left: client.put(keys, values, grant, replicas, pin, left),
            )
        for result in set(results):
            self._metric_set.count("store_puts", self._namespace, result, by=results.count(result))
        stored = itertools.compress(values.sizes, map("stored".__eq__, results))
        self._metric_set.count("store_bytes", self._namespace, "put", by=sum(stored))
        return results

    async def _get(self, keys: list[bytes], into: Values, timeout: float | None) -> list[bool]:
        with self._metric_set.timing("store_call", self._namespace, "get"):
            return await self._load(keys, into, timeout)

    async def _load(self, keys: list[bytes], into: Values, timeout: float | None) -> list[bool]:
        sizes = await self._with(
            into, timeout, lambda client, grant, left: client.get(keys, into, grant, left)
        )
        misses = sizes.count(-1)
        self._count_lookups("get", len(sizes) - misses, len(sizes))
        self._metric_set.count("store_bytes", self._namespace, "get", by=sum(sizes) + misses)
        return [nbytes >= 0 for nbytes in sizes]

    async def _with(
        self, values: Values, timeout: float | None, work: Callable[[Client, Grant, float], Awaitable[T]]
    ) -> T:
        client = self._joined_client()
        left = self._lowlevel.timeout(timeout)
        if isinstance(values, Blocks):
            self._admit(values)
        async with values.granted(self._lowlevel) as grant:
            if values.events:
                left = await self._lowlevel.wait_for_streams(values.events, left)
            return await work(client, grant, left)

    def _admit(self, blocks: Blocks) -> None:
        if not self._lowlevel.is_registered(self._own(blocks.cache)):
            raise NotFoundError(f"{blocks.cache} was unregistered")
        blocks.origin = origin_of(self._lowlevel, self._namespace, blocks.cache, blocks.writing)

    def _own(self, cache: Cache) -> Cache:
        if not self._lowlevel.is_own(cache):
            raise InvalidArgumentError(f"{cache} is not the store's engine's own")
        return cache


def _cache(cache: object) -> Cache:
    if not isinstance(cache, Cache):
        raise InvalidArgumentError(f"expected a registered cache, not {cache!r:.80}")
    return cache
