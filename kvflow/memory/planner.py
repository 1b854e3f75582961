"""The strided copies that take a block from one geometry to another. Pure, and cached."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from .._native import Pattern
from ..errors import InvalidArgumentError
from .geometry import Axis, Geometry, Plane
from .layout import OPAQUE, LayerKey, LayerKeys

Piece = tuple[int, int, int, int, int, list[tuple[int, int]]]
_Copy = tuple[int, int, int, int, list[tuple[int, int]]]  # A piece without its tensor.


class Route(NamedTuple):
    """Both patterns yield the same elements in the same order."""

    src: Pattern
    dst: Pattern


def mismatch(src: Geometry, dst: Geometry, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{reason}; the source has {src.layout}, and the destination {dst.layout}")


@functools.lru_cache(maxsize=256)
def block_route(
    src: Geometry, dst: Geometry, src_layers: LayerKeys | None, dst_layers: LayerKeys | None
) -> Route:
    """The route for whole blocks, each of which one source block must fill."""
    if src_layers is None and dst_layers is None:
        both = src.planes.keys() & dst.planes.keys()
        if odd := [key for key in (*src.layers, *dst.layers) if key not in both]:
            raise mismatch(src, dst, f"layer {odd[0]!r} is on one side only; choose with src_layers=")
        src_layers = dst.layers
    src_layers = check_layers(src, dst_layers if src_layers is None else src_layers, "source", distinct=False)
    dst_layers = check_layers(dst, src_layers if dst_layers is None else dst_layers, "destination")
    if len(src_layers) != len(dst_layers):
        raise InvalidArgumentError(
            f"src_layers has {len(src_layers)} layers, but dst_layers {len(dst_layers)}"
        )
    if src.block_size != dst.block_size and "token" in src.layout.axes and "token" in dst.layout.axes:
        raise mismatch(src, dst, f"the block sizes differ: {src.block_size} and {dst.block_size} tokens")
    held, wanted = heads_of(src, dst), heads_of(dst, src)
    if held and wanted and not (held.start <= wanted.start and wanted.stop <= held.stop):
        raise mismatch(src, dst, "the source does not hold all of the destination's heads")
    return route(src, dst, tuple(zip(src_layers, dst_layers, strict=True)), wanted, None)


def check_layers(
    geometry: Geometry, keys: LayerKeys | None, side: str, *, distinct: bool = True
) -> LayerKeys:
    keys = geometry.layers if keys is None else keys
    seen = set()
    for key in keys:
        if key not in geometry.planes:
            raise InvalidArgumentError(f"the {side} has no layer {key!r}; it has {list(geometry.planes)}")
        if distinct and key in seen:
            raise InvalidArgumentError(f"layer {key!r} of the {side} is named twice")
        seen.add(key)
    return keys


def heads_of(geometry: Geometry, other: Geometry) -> range | None:
    """The model's heads that `geometry` holds, or None if neither side is a shard."""
    shard, others = geometry.layout.shard, other.layout.shard
    if shard and others and shard.heads != others.heads:
        raise InvalidArgumentError(
            f"the models differ in their number of KV heads: one side has {geometry.layout}, "
            f"and the other {other.layout}"
        )
    return geometry.heads or (range(others.heads) if others else None)


def check_compatible(src: Geometry, dst: Geometry) -> None:
    if src.layout.tag != dst.layout.tag:
        raise mismatch(src, dst, f"the tags differ: {src.layout.tag!r} and {dst.layout.tag!r}")
    heads_of(src, dst)


def check_aliases(src: Geometry, dst: Geometry, layers: Iterable[tuple[LayerKey, LayerKey]]) -> None:
    """Layers may share a tensor, as some models' do, if their sources share one too."""
    filled_from: dict[tuple[int, int], tuple[LayerKey, object]] = {}
    for src_key, dst_key in layers if dst.aliases else ():
        # A layer that this source lacks comes from another.
        sources = itertools.chain(map(src.location, src.planes.get(src_key, ())), itertools.repeat(None))
        for plane, source in zip(dst.planes.get(dst_key, ()), sources, strict=False):
            first_key, first_source = filled_from.setdefault(dst.location(plane), (dst_key, source))
            if first_source != source and not plane.empty:
                raise mismatch(
                    src,
                    dst,
                    f"the destination overlaps itself: layers {first_key!r} and {dst_key!r} have the same "
                    "tensor, and their sources do not",
                )


@functools.lru_cache(maxsize=256)
def share_a_tensor(geometry: Geometry, layers: LayerKeys, others: LayerKeys) -> bool:
    def locations(keys: LayerKeys) -> set[tuple[int, int]]:
        return {geometry.location(plane) for key in keys for plane in geometry.planes[key]}

    return not locations(layers).isdisjoint(locations(others))


def unit_size(src: Geometry, dst: Geometry) -> int:
    """The most tokens that always lie in one block on both sides."""
    return math.gcd(src.block_size, dst.block_size)


@functools.lru_cache(maxsize=2048)
def route(
    src: Geometry,
    dst: Geometry,
    layers: tuple[tuple[LayerKey, LayerKey], ...],
    heads: range | None,
    tokens: range | None,
) -> Route:
    """The route for `heads` of the model and `tokens` of a unit. With no `tokens`, for a whole block."""
    check_compatible(src, dst)
    unit = unit_size(src, dst)
    src_side = _Side(heads_of(src, dst), heads, tokens, unit)
    dst_side = _Side(heads_of(dst, src), heads, tokens, unit)
    src_pieces, dst_pieces = list[Piece](), list[Piece]()
    # Layers are mostly alike but for their tensor, and a route for each partial block is made while serving.
    known: dict[object, tuple[_Copy, _Copy] | None] = {}
    for src_key, dst_key in layers:
        if src_key not in src.planes or dst_key not in dst.planes:
            raise mismatch(src, dst, f"layer {dst_key!r} is on one side only")
        sources, destinations = src.planes[src_key], dst.planes[dst_key]
        try:
            if len(sources) != len(destinations):
                raise InvalidArgumentError(
                    f"it has {len(sources)} tensors on one side and {len(destinations)}"
                )
            for source, destination in zip(sources, destinations, strict=True):
                if (kind := (source[1:], destination[1:])) not in known:
                    known[kind] = _copies(src_side, source, dst_side, destination)
                if copies := known[kind]:
                    src_pieces.append((source.tensor, *copies[0]))
                    dst_pieces.append((destination.tensor, *copies[1]))
        except InvalidArgumentError as error:
            raise mismatch(src, dst, f"layer {dst_key!r} does not match: {error}") from None
    check_aliases(src, dst, layers)
    src_parts, dst_parts = (1, 1) if tokens is None else (src.block_size // unit, dst.block_size // unit)
    return Route(Pattern(src_pieces, src_parts), Pattern(dst_pieces, dst_parts))


@functools.lru_cache(maxsize=256)
def logical_pattern(geometry: Geometry) -> Pattern:
    """A block's bytes in an order that its layout alone decides, whatever its strides are."""
    whole = _Side(None, None, None, 0)
    planes = (plane for plane in geometry.all_planes if not plane.empty)
    return Pattern([(plane.tensor, *whole.walk(plane, reversed(plane.axes))) for plane in planes], 1)


def walk(element_nbytes: int, steps: Iterable[tuple[int, int]]) -> tuple[int, list[tuple[int, int]]]:
    """Merge sizes and strides, innermost first, into a run and the dimensions around it."""
    run, dims = element_nbytes, list[tuple[int, int]]()
    for size, stride in (step for step in steps if step[0] != 1):
        if not dims and stride == run:
            run *= size
        elif dims and stride == dims[0][0] * dims[0][1]:
            dims[0] = (dims[0][0] * size, dims[0][1])
        else:
            dims.insert(0, (size, stride))
    return run, dims


class _Side:
    """Cuts and walks one side's planes."""

    def __init__(self, held: range | None, heads: range | None, tokens: range | None, unit: int) -> None:
        self._held, self._unit = held, unit
        self._cuts = {"token": tokens}
        if held and heads and heads != held:
            self._cuts["head"] = range(heads.start - held.start, heads.stop - held.start)

    def cut(self, plane: Plane) -> Plane:
        """Narrow a plane to the heads and tokens that move."""
        head = plane.axis("head")
        if self._held and head and head.size != len(self._held):
            raise InvalidArgumentError(f"it has {head.size} heads where {len(self._held)} are expected")
        if "head" in self._cuts and not head:
            raise InvalidArgumentError("its heads cannot be split, since it has no 'head' axis")
        offset, axes = plane.offset, []
        for axis in plane.axes:
            if part := self._cuts.get(axis.name):
                offset += part.start * axis.stride
                axis = axis._replace(size=len(part))
            axes.append(axis)
        return plane._replace(offset=offset, axes=tuple(axes))

    def walk(self, plane: Plane, axes: Iterable[Axis]) -> _Copy:
        """The copy that walks `axes`, innermost first."""
        run, dims = walk(plane.element_nbytes, ((axis.size, axis.stride) for axis in axes))
        token = plane.axis("token")
        part_stride = token.stride * self._unit if token else 0
        return plane.offset, run, plane.block_stride, part_stride, dims


def _copies(
    src_side: _Side, source: Plane, dst_side: _Side, destination: Plane
) -> tuple[_Copy, _Copy] | None:
    if source.dtype != destination.dtype:
        raise InvalidArgumentError(f"the dtypes differ: {source.dtype} and {destination.dtype}")
    source, destination = src_side.cut(source), dst_side.cut(destination)
    pairs = _pair_axes(source.axes, destination.axes)
    if destination.empty:
        return None
    # The destination's own order, so that its writes are sequential.
    pairs.sort(key=lambda pair: abs(pair[1].stride))
    return src_side.walk(source, (a for a, _ in pairs)), dst_side.walk(destination, (b for _, b in pairs))


def _pair_axes(src: tuple[Axis, ...], dst: tuple[Axis, ...]) -> list[tuple[Axis, Axis]]:
    """Pair named axes by name, and opaque ones with whatever is left, in order. Size 1 needs no partner."""
    sources, destinations = ([axis for axis in axes if axis.size != 1] for axes in (src, dst))
    named = {axis.name for axis in sources} & {axis.name for axis in destinations} - {OPAQUE}
    for axes in (sources, destinations):
        axes.sort(key=lambda axis: axis.name if axis.name in named else "")
    pairs = list(zip(sources, destinations, strict=False))
    if len(sources) != len(destinations) or not all(
        a.size == b.size and (a.name == b.name or OPAQUE in (a.name, b.name)) for a, b in pairs
    ):
        shapes = (
            " × ".join(f"{axis.size} {axis.name}".removesuffix(" ...") for axis in a) for a in (src, dst)
        )
        raise InvalidArgumentError("the block sizes or shapes differ: " + " and ".join(shapes))
    return pairs
