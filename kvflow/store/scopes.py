"""Which of an engine's caches may use the keys of one namespace and one layout.

A cache's name is not in its keys, since engines name their caches as they like. So caches of equal layout,
such as one of K and one of V, would load each other's blocks, and so would those that can be converted.
"""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import xxhash

from ..engine.engine import Engine
from ..engine.lowlevel import LowLevel, device_of, geometry_of
from ..errors import InvalidArgumentError
from ..memory.handles import Cache
from ..memory.layout import Layout
from .formats import Format, Origin, format_of
from .readers import Reader, overlap, reader_of


@dataclass(slots=True)
class _Users:
    """The caches that hold what a layout's values hold. A name stays when its cache is unregistered."""

    names: set[str] = field(default_factory=set)
    on_device: set[bool] = field(default_factory=set)

    def add(self, cache: Cache) -> None:
        self.names.add(cache.name)
        self.on_device.add(_on_device(cache))

    def has_lookalike(self, lowlevel: LowLevel, cache: Cache) -> bool:
        """Whether the engine has a cache of that layout which may hold something else."""
        others = [
            other
            for other in {cache, *lowlevel.caches()}
            if other.name not in self.names and other.layout == cache.layout
        ]
        # A host cache pairs with a device cache only if there is none other to choose.
        return len(others) > 1 or any(_on_device(other) in self.on_device for other in others)


@dataclass(slots=True)
class _Record:
    """A namespace's users, and what has been worked out from them and from the engine's `caches`."""

    users: dict[Layout, _Users] = field(default_factory=lambda: defaultdict(_Users))
    caches: list[weakref.ref[Cache]] = field(default_factory=list)
    # By id, since hashing a large model's layout takes longer than a look-up. A layout is kept for its id.
    admitted: dict[int, tuple[Format, Reader]] = field(default_factory=dict)
    askers: dict[int, tuple[Layout, Reader]] = field(default_factory=dict)

    def forget(self) -> None:
        self.admitted.clear()
        self.askers.clear()


# All stores of an engine share its records, which outlive them because the values do.
_RECORDS = weakref.WeakKeyDictionary[Engine, dict[str, _Record]]()
_MAX_ASKERS = 1024


class Scope:
    """One namespace, as one engine uses it."""

    def __init__(self, lowlevel: LowLevel, namespace: str) -> None:
        self._lowlevel, self._namespace = lowlevel, namespace
        self._record = _RECORDS.setdefault(lowlevel.engine, {}).setdefault(namespace, _Record())
        self._users = self._record.users

    def check_named(self, layout: Layout) -> None:
        if self._namespace == "default" and not layout.tag:
            raise InvalidArgumentError(
                "blocks need their model named, or two models of one shape would load each other's KV; "
                "give the store a namespace=, or register the cache with a tag="
            )

    def declare_same(self, caches: Sequence[Cache]) -> None:
        layouts = {cache.layout for cache in caches}
        if not layouts or (
            len(layouts) > 1
            and not all(any(overlap(one, other) for other in layouts - {one}) for one in layouts)
        ):
            raise InvalidArgumentError(
                "declare_same takes caches of one layout, or that differ only in their shards, layers or "
                f"order of axes, not {sorted(map(str, layouts))}"
            )
        for cache in caches:
            self._check(cache, caches)
        for layout in layouts:
            for cache in caches:
                self._users[layout].add(cache)
        self._record.forget()

    def admit(self, cache: Cache) -> tuple[Format, Reader]:
        """Give the format that a registered cache puts, and the cache as a destination."""
        record = self._current()
        if id(cache) not in record.admitted:
            record.admitted[id(cache)] = self._admit(cache)
        return record.admitted[id(cache)]

    def asker(self, layout: Layout) -> Reader:
        """For a look-up."""
        askers = self._current().askers
        if id(layout) not in askers:
            askers[id(layout)] = layout, self._asker(layout)
        return askers[id(layout)][1]

    def _current(self) -> _Record:
        record, caches = self._record, list(map(weakref.ref, self._lowlevel.caches()))
        if caches != record.caches or len(record.askers) > _MAX_ASKERS:
            record.caches = caches
            record.forget()
        return record

    def _admit(self, cache: Cache) -> tuple[Format, Reader]:
        users, geometry = self._check(cache, [cache]), geometry_of(cache)
        if cache.name not in users.names or _on_device(cache) not in users.on_device:
            users.add(cache)
            self._record.forget()
        origin = Origin(
            tuple(sorted(users.names)),
            xxhash.xxh32_intdigest(repr(geometry.aliases).encode()) | 1 if geometry.aliases else 0,
            geometry.whole_model,
            self._has_rival(cache.layout, users),
        )
        # Other engines cannot see its lookalikes, so with any, its puts carry its names.
        put = origin if users.has_lookalike(self._lowlevel, cache) else origin._replace(names=())
        return format_of(cache.layout, put), reader_of(cache.layout, origin, geometry)

    def _asker(self, layout: Layout) -> Reader:
        """A layout does not say whether it is a whole model, but a cache here may."""
        self.check_named(layout)
        own = [cache for cache in self._lowlevel.caches() if cache.layout == layout]
        whole_model = any(geometry_of(cache).whole_model for cache in own)
        exact = any(
            geometry_of(cache).aliases
            or self._has_rival(layout, self._users.get(layout) or _Users({cache.name}))
            for cache in own
        )
        return reader_of(layout, Origin(whole_model=whole_model, exact=exact))

    def _check(self, cache: Cache, same: Sequence[Cache]) -> _Users:
        self.check_named(cache.layout)
        users = self._users[cache.layout]
        known = any(each.name in users.names for each in same)
        if users.names and not known and users.has_lookalike(self._lowlevel, cache):
            raise InvalidArgumentError(
                f"the store cannot tell {cache} from cache {min(users.names)!r}, which has the same layout "
                "and has used this namespace; register them with different tags, or if they hold the same "
                "thing, say so with store.declare_same(one, other)"
            )
        return users

    def _has_rival(self, layout: Layout, users: _Users) -> bool:
        """Whether the engine has, or has used, a cache that converts to this one but may hold something else.

        That may be V beside K, in another order, or a draft model beside a larger one.
        """
        others = [cache.layout for cache in self._lowlevel.caches() if cache.name not in users.names]
        others += [other for other, theirs in self._users.items() if not theirs.names <= users.names]
        return any(
            other.tag == layout.tag
            and other != layout
            and not _are_ranks(layout, other)
            and overlap(layout, other)
            for other in others
        )


def _are_ranks(one: Layout, other: Layout) -> bool:
    """Whether they could be two ranks of one model."""
    alike = one.axes == other.axes and dict(one.layers).keys() == dict(other.layers).keys()
    return alike and bool(one.shard and other.shard) and one.shard != other.shard


def _on_device(cache: Cache) -> bool:
    return not device_of(cache).on_host
