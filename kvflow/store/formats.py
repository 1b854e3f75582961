"""How a value's bytes are laid out. A key may have a value in each of several formats."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgpack
import xxhash

from .._util.schema import Schema
from ..errors import InvalidArgumentError, KVFlowError
from ..memory.layout import Layout, Shard


class Origin(NamedTuple):
    """What its layout does not say about the cache that put a block, and limits who may load it."""

    names: tuple[str, ...] = ()  # Of caches that hold the same thing. A put gives them only if they matter.
    aliases: int = 0  # A hash of which layers share a tensor, or 0 if none do.
    whole_model: bool = False  # It was registered as a list, so it is no pipeline stage.
    exact: bool = False  # Its engine has another cache that it could be converted to, and is not the same as.

    def refusal(self, value: "Origin") -> InvalidArgumentError | None:
        """Why a cache of this origin may not load that value."""
        if value.names and set(value.names).isdisjoint(self.names):
            return InvalidArgumentError(
                f"a block was put by cache {value.names[0]!r}, whose engine has another cache of that "
                "layout, so only a cache of that name may load it; register those with different tags"
            )
        if self.aliases not in (0, value.aliases):
            return InvalidArgumentError(
                "the destination overlaps itself: it has layers that are the same tensor, and they were "
                "not in the cache that put a block"
            )
        return None


@dataclass(frozen=True, slots=True)
class Format:
    """Nodes and disks keep the first three fields, so how they are made never changes."""

    id: int
    family: int = field(compare=False)  # Equal for the formats of one model.
    description: bytes = field(compare=False)
    layout: Layout | None = field(compare=False, default=None)  # None for buffers, or if it cannot be read.
    origin: Origin = field(compare=False, default=Origin())


BUFFERS = Format(0, 0, b"")
_DESCRIPTION = Schema("a value's format", tuple[Any, Origin])


def stored_layout(layout: Layout) -> Layout:
    """The same for all ranks that hold the same heads."""
    if (shard := layout.shard) and shard.size > shard.heads:
        return layout._replace(shard=Shard(shard.held.start, shard.heads, shard.heads))
    return layout


def family_of(layout: Layout) -> int:
    return xxhash.xxh3_64_intdigest(layout.tag.encode("utf-8", "surrogatepass")) | 1


@functools.lru_cache(maxsize=256)
def format_of(layout: Layout, origin: Origin) -> Format:
    layout = stored_layout(layout)
    description = msgpack.packb((layout, origin))
    return Format(xxhash.xxh3_64_intdigest(description) | 1, family_of(layout), description, layout, origin)


def described(id: int, description: bytes) -> Format:
    """The format that a node gave. One from a later release has no layout, so nothing here loads it."""
    try:
        layout, origin = _DESCRIPTION.unpack(description)
        if (found := format_of(Layout.parse(layout), origin)).id == id:
            return found
    except KVFlowError:
        pass
    return Format(id, 0, description)
