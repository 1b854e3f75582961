"""A cache's layout together with its strides: all that the planner needs, and no address."""

import functools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgpack
from msgspec import Meta, Struct

from .._util.schema import Count, Schema, Whole
from .._util.sizes import at_most
from ..errors import InvalidArgumentError
from .dtypes import dtype_of
from .layout import OPAQUE, LayerKey, LayerKeys, Layout, Shard, TensorSpec, name_dimensions, parse_axes
from .tensors import Tensor, tensor_of

_MAX_KV = 4096
_MAX_TOKENS = 1 << 31
_MAX_AXIS_SIZES = {"kv": _MAX_KV, "token": _MAX_TOKENS}
_MAX_LAYERS = 1 << 16
_MAX_BLOCKS = (1 << 32) - 1


class _Encoded(Struct, array_like=True):
    layout: Any
    blocks: Annotated[int, Meta(ge=0, le=_MAX_BLOCKS)]
    placements: list[tuple[Count, list[Whole]]]  # Each tensor's element size and strides.
    aliases: list[tuple[Count, Count]]
    whole_model: bool = False


_ENCODED = Schema("a cache's description", _Encoded)


class Axis(NamedTuple):
    name: str
    size: int
    stride: int


class Plane(NamedTuple):
    """A layer's keys, its values, or any other tensor of it. A `kv` axis makes one tensor several planes."""

    tensor: int
    offset: int
    block_stride: int
    dtype: str
    element_nbytes: int
    axes: tuple[Axis, ...]  # Within one block.

    @property
    def empty(self) -> bool:
        return not all(axis.size for axis in self.axes)

    def axis(self, name: str) -> Axis | None:
        return next((axis for axis in self.axes if axis.name == name), None)


class Geometry:
    """Made by `geometry_of`, so that equal ones are mostly one object: a quick key for cached routes."""

    def __init__(self, encoded: bytes) -> None:
        fields: _Encoded = _ENCODED.unpack(encoded)
        self.blocks = fields.blocks
        self.encoded = encoded
        self.aliases = dict(fields.aliases)  # From a tensor to the earlier one that is the same memory.
        self.whole_model = fields.whole_model  # It was registered as a list, so it is no pipeline stage.
        self.layout = Layout.parse(fields.layout)
        ranks = [len(spec.shape) + 1 for _, specs in self.layout.layers for spec in specs]
        if ranks != [len(strides) for _, strides in fields.placements]:
            raise _ENCODED.malformed("its strides do not match its shapes")
        self.planes: dict[LayerKey, list[Plane]] = {}
        axes, tensors = parse_axes(self.layout.axes), iter(enumerate(fields.placements))
        for key, specs in self.layout.layers:
            self.planes[key] = [plane for spec in specs for plane in _planes(axes, spec, *next(tensors))]
        self.layers: LayerKeys = tuple(self.planes)
        self.all_planes = [plane for planes in self.planes.values() for plane in planes]
        self.block_nbytes = sum(
            plane.element_nbytes * math.prod(axis.size for axis in plane.axes) for plane in self.all_planes
        )
        self.block_size = self._common_size("token") or 1
        shard = self.layout.shard
        # A cache with no shard holds all of the model's heads, however many each layer has.
        self.heads = shard.held if shard else None
        if shard and self._common_size("head") not in (None, len(shard.held)):
            raise InvalidArgumentError(
                f"{shard} holds {len(shard.held)} heads, but the head axis has {self._common_size('head')}"
            )

    def location(self, plane: Plane) -> tuple[int, int]:
        """Equal for the planes of layers that share a tensor."""
        return self.aliases.get(plane.tensor, plane.tensor), plane.offset

    def _common_size(self, name: str) -> int | None:
        sizes = {axis.size for plane in self.all_planes if (axis := plane.axis(name))}
        if len(sizes) > 1 or 0 in sizes:
            raise InvalidArgumentError(
                f"a cache's {name} axis must have one size above 0, not {sorted(sizes)}"
            )
        return sizes.pop() if sizes else None


geometry_of = functools.lru_cache(maxsize=256)(Geometry)


def packed_geometry(layout: Layout, block_stride: int) -> Geometry:
    """That of blocks whose planes lie end to end in one tensor, each in the order of its axes."""
    specs = [spec for _, specs in layout.layers for spec in specs]
    placements = [(dtype_of(spec.dtype).nbytes, [0] * (len(spec.shape) + 1)) for spec in specs]
    geometry, offset = Geometry(msgpack.packb((layout, 0, placements, []))), 0
    for planes in geometry.planes.values():
        for at, plane in enumerate(planes):
            axes, nbytes = list[Axis](), plane.element_nbytes
            for axis in reversed(plane.axes):
                axes.insert(0, axis._replace(stride=nbytes))
                nbytes *= axis.size
            planes[at] = plane._replace(tensor=0, offset=offset, block_stride=block_stride, axes=tuple(axes))
            offset += nbytes
    geometry.all_planes = [plane for planes in geometry.planes.values() for plane in planes]
    return geometry


def peers_geometry(encoded: bytes) -> Geometry:
    """The peer checked it on registering, so a fault in it is not the caller's."""
    try:
        return geometry_of(encoded)
    except InvalidArgumentError as error:
        raise _ENCODED.malformed(error) from None


def _planes(axes: list[str], spec: TensorSpec, tensor: int, placement: tuple[int, list[int]]) -> list[Plane]:
    element_nbytes, strides = placement
    names, sizes = name_dimensions(axes, len(strides)), list(spec.shape)
    sizes.insert(names.index("block"), 0)
    every = [Axis(*axis) for axis in zip(names, sizes, strides, strict=True)]
    _check_size(every, element_nbytes)
    inner = tuple(axis for axis in every if axis.name not in ("block", "kv"))
    kv = every[names.index("kv")] if "kv" in names else Axis("kv", 1, 0)
    block_stride = strides[names.index("block")]
    return [
        Plane(tensor, i * kv.stride, block_stride, spec.dtype, element_nbytes, inner) for i in range(kv.size)
    ]


def _check_size(axes: list[Axis], element_nbytes: int) -> None:
    """Every offset that the planner derives from these must fit the native code's 64 bits."""
    for name, size, _ in axes:
        if size > (most := _MAX_AXIS_SIZES.get(name, size)):
            raise InvalidArgumentError(f"a cache's {name} axis has at most {most:,} entries, not {size:,}")
    nbytes = element_nbytes * math.prod(axis.size for axis in axes if axis.size)
    if max(nbytes, sum(axis.size * abs(axis.stride) for axis in axes)) >= 1 << 63:
        raise InvalidArgumentError("a tensor is larger than any memory")


def layer_key(key: object) -> LayerKey:
    if isinstance(key, str):
        return key
    if isinstance(key, (int, numbers.Integral)) and not isinstance(key, bool):
        return int(key)
    raise InvalidArgumentError(f"a layer is named by text or a number, not {key!r}")


def layer_keys(layers: Iterable[LayerKey]) -> LayerKeys:
    if isinstance(layers, str) or not isinstance(layers, (list, Iterable)):
        raise InvalidArgumentError(f"layers are chosen by a list of their names or numbers, not {layers!r}")
    return tuple(map(layer_key, at_most(_MAX_LAYERS, layers, "layers")))


def describe_cache(layers: Any, axes: str, shard: Shard | None, tag: str) -> tuple[Geometry, list[Tensor]]:
    """Check the arguments of `register_cache`, and find its tensors."""
    if not isinstance(layers, Mapping | list | tuple) or not layers:
        raise InvalidArgumentError(
            "layers must be a list or a dict with at least one layer, each a tensor or a tuple of tensors"
        )
    if not isinstance(tag, str) or not isinstance(shard, Shard | None):
        raise InvalidArgumentError(f"tag must be text and shard a kvflow.Shard, not {tag!r} and {shard!r}")
    names = parse_axes(axes)
    tensors: list[Tensor] = []
    described = []
    block_counts: dict[int, LayerKey] = {}
    keyed = layers.items() if isinstance(layers, Mapping) else enumerate(layers)
    for key, layer in at_most(_MAX_LAYERS, keyed, "layers"):
        members: Sequence[object] = layer if isinstance(layer, tuple | list) else [layer]
        specs = []
        try:
            if not members:
                raise InvalidArgumentError("it has no tensor")
            for tensor in map(tensor_of, members):
                if tensor.tiled and names != ["block", OPAQUE]:
                    raise InvalidArgumentError("a tiled format, such as NZ, moves only with axes='block ...'")
                shape = list(tensor.shape)
                block_counts.setdefault(shape.pop(name_dimensions(names, len(shape)).index("block")), key)
                specs.append(TensorSpec(tensor.dtype.name, tuple(shape)))
                tensors.append(tensor)
        except InvalidArgumentError as error:
            raise error._during(f"layer {key!r}") from error.__cause__
        described.append((layer_key(key), tuple(specs)))
    if len(block_counts) > 1:
        counts = ", ".join(f"{count} in layer {key!r}" for count, key in block_counts.items())
        raise InvalidArgumentError(f"all tensors must have the same number of blocks, but there are {counts}")
    (blocks,) = block_counts
    if blocks > _MAX_BLOCKS:
        raise InvalidArgumentError(f"a cache has fewer than 2**32 blocks, not {blocks:,}")
    layout = Layout(" ".join(names), shard, tag, tuple(described))
    placements = [(tensor.dtype.nbytes, tensor.strides) for tensor in tensors]
    fields = layout, blocks, placements, _aliases(tensors), not isinstance(layers, Mapping)
    try:
        return geometry_of(msgpack.packb(fields)), tensors
    except (UnicodeError, OverflowError) as error:
        raise InvalidArgumentError(f"the tag or a layer's key cannot be sent to a peer: {error}") from None


def _aliases(tensors: list[Tensor]) -> list[tuple[int, int]]:
    first: dict[object, int] = {}
    pairs = (
        (i, first.setdefault((t.address, t.shape, t.strides, t.dtype.nbytes), i))
        for i, t in enumerate(tensors)
        if t.nbytes
    )
    return [(again, earlier) for again, earlier in pairs if again != earlier]
