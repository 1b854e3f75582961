"""Which of a key's values fill a block of some layout, and by which routes. Pure, and cached."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from ..errors import InvalidArgumentError, KVFlowError
from ..memory.geometry import Geometry, packed_geometry
from ..memory.layout import OPAQUE, LayerKey, Layout, name_dimensions, parse_axes
from ..memory.planner import Route, route
from .formats import BUFFERS, Format, Origin, family_of, stored_layout
from .wire import GRANULE

# Some of a model's heads, as parts of the whole, since a cache with no shard does not say how many there are.
_Heads = tuple[Fraction, Fraction]


class Part(NamedTuple):
    """One value that is read for a block."""

    format: Format
    route: Route | None = None  # None if it is the whole block, as it lies.
    nbytes: int = 0  # With a route, the size that the value must have.


@dataclass(frozen=True, eq=False, slots=True)
class Reader:
    """A destination. One with no geometry only asks what is there."""

    layout: Layout | None
    family: int = 0
    origin: Origin = BUFFERS.origin
    geometry: Geometry | None = None


OF_BUFFERS = Reader(None)


@functools.lru_cache(maxsize=256)
def reader_of(layout: Layout, origin: Origin, geometry: Geometry | None = None) -> Reader:
    return Reader(stored_layout(layout), family_of(layout), origin, geometry)


@functools.lru_cache(maxsize=4096)
def cover(reader: Reader, formats: frozenset[Format]) -> tuple[Part, ...]:
    """The values that fill the reader's block between them, or none if some of it is missing.

    Raises InvalidArgumentError if it is there in the reader's own layout, but not for this reader.
    """
    if reader.layout is None:
        return (Part(BUFFERS),) if BUFFERS in formats else ()
    ordered = sorted(formats, key=lambda each: each.id)
    alike = [each for each in ordered if each.layout == reader.layout]
    for each in alike:
        if not _refusal(reader, each):
            return (Part(each),)
    parts = _converted(reader, reader.layout, [each for each in ordered if converts(reader, each)])
    if not parts and alike and (error := _refusal(reader, alike[0])):
        raise error
    return parts


def converts(reader: Reader, value: Format) -> bool:
    """Whether the reader may take some of its block from a value in another layout."""
    ours, theirs = reader.layout, value.layout
    if not (ours and theirs) or reader.origin.exact or value.origin.exact or _refusal(reader, value):
        return False
    own_layers, their_layers = dict(ours.layers).keys(), dict(theirs.layers).keys()
    # As in a hand-off, a whole model is not a part of a larger one.
    if (reader.origin.whole_model and their_layers - own_layers) or (
        value.origin.whole_model and own_layers - their_layers
    ):
        return False
    return not (reader.origin.aliases or value.origin.aliases) and overlap(ours, theirs)


@functools.lru_cache(maxsize=1024)
def overlap(one: Layout, other: Layout) -> bool:
    """Whether the two hold some of the same heads of the same layers, and the planner can pair them."""
    (start, stop), (other_start, other_stop) = _heads_of(one), _heads_of(other)
    heads, layers = (
        (max(start, other_start), min(stop, other_stop)),
        dict(one.layers).keys() & dict(other.layers),
    )
    try:
        # The planner would pair any opaque axes of one size. Here nobody has said that they match.
        return bool(
            {*parse_axes(one.axes), "kv"} == {*parse_axes(other.axes), "kv"}
            and layers
            and all(_opaque_shapes(one, key) == _opaque_shapes(other, key) for key in layers)
            and heads[0] < heads[1]
            and _route(_packed(one), _packed(other), layers, heads)
        )
    except KVFlowError:
        return False


def _opaque_shapes(layout: Layout, key: LayerKey) -> set[tuple[int, ...]]:
    axes = [name for name in parse_axes(layout.axes) if name != "block"]
    return {
        tuple(
            size
            for size, name in zip(shape, name_dimensions(axes, len(shape)), strict=True)
            if name == OPAQUE
        )
        for _, shape in dict(layout.layers)[key]
    }


def _converted(reader: Reader, layout: Layout, sources: list[Format]) -> tuple[Part, ...]:
    held = [(each, dict(each.layout.layers), _heads_of(each.layout)) for each in sources if each.layout]
    shares = defaultdict[tuple[Format, _Heads], list[LayerKey]](list)
    for key, _ in layout.layers:
        at, stop = _heads_of(layout)
        while at < stop:
            ends = {each: end for each, layers, (start, end) in held if key in layers and start <= at < end}
            if not ends:
                return ()
            source = max(ends, key=ends.__getitem__)
            start, at = at, min(ends[source], stop)
            shares[source, (start, at)].append(key)
    parts = []
    for (source, heads), layers in shares.items():
        assert source.layout
        packed = _packed(source.layout)
        parts.append(
            Part(
                source, _route(packed, reader.geometry or _packed(layout), layers, heads), packed.block_nbytes
            )
        )
    return tuple(parts)


def _refusal(reader: Reader, value: Format) -> InvalidArgumentError | None:
    return reader.origin.refusal(value.origin) if reader.geometry else None


def _heads_of(layout: Layout) -> _Heads:
    held, total = (layout.shard.held, layout.shard.heads) if layout.shard else (range(1), 1)
    return Fraction(held.start, total), Fraction(held.stop, total)


def _route(src: Geometry, dst: Geometry, layers: Iterable[LayerKey], heads: _Heads) -> Route:
    shard = src.layout.shard or dst.layout.shard
    numbered = range(*(int(part * shard.heads) for part in heads)) if shard else None
    return route(src, dst, tuple((key, key) for key in layers), numbered, None)


@functools.lru_cache(maxsize=256)
def _packed(layout: Layout) -> Geometry:
    """A value starts at a multiple of the granule, which therefore serves as its block's number."""
    return packed_geometry(layout, GRANULE)
