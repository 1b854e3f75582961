"""Which of an engine's caches may use a scope: the keys of one namespace and one layout.

A cache's name is not in its keys, since engines name their caches as they like. So caches of equal layout,
such as one of K and one of V, would load each other's blocks.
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
from .keys import scope_of
from .origins import Origin


@dataclass(slots=True)
class _Users:
    """The caches that hold what a scope's values hold. A name stays when its cache is unregistered."""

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


# All stores of an engine share one record, which outlives them because the values do.
_USERS = weakref.WeakKeyDictionary[Engine, dict[bytes, _Users]]()


def admit(lowlevel: LowLevel, namespace: str, caches: Sequence[Cache]) -> _Users:
    """Let caches that hold the same thing use their scope, unless it belongs to another."""
    cache = caches[0]
    users = _USERS.setdefault(lowlevel.engine, defaultdict(_Users))[scope_of(namespace, cache.layout)]
    known = any(each.name in users.names for each in caches)
    if users.names and not known and users.has_lookalike(lowlevel, cache):
        raise InvalidArgumentError(
            f"the store cannot tell {cache} from cache {min(users.names)!r}, which has the same layout and "
            "has used this namespace; register them with different tags, or if they hold the same thing, "
            "say so with store.declare_same(one, other)"
        )
    for each in caches:
        users.add(each)
    return users


def origin_of(lowlevel: LowLevel, namespace: str, cache: Cache, loading: bool) -> Origin:
    """Admits the cache. Other engines cannot see its lookalikes, so with any, its puts carry its names."""
    users, aliases = admit(lowlevel, namespace, [cache]), geometry_of(cache).aliases
    return Origin(
        tuple(sorted(users.names)) if loading or users.has_lookalike(lowlevel, cache) else (),
        xxhash.xxh32_intdigest(repr(aliases).encode()) | 1 if aliases else 0,
    )


def _on_device(cache: Cache) -> bool:
    return not device_of(cache).on_host
