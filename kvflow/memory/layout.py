"""What a cache's blocks hold, as plain values."""

import operator
from typing import Any, NamedTuple, Self

import msgpack

from .._util.schema import Count, Schema, Whole
from ..errors import InvalidArgumentError, ProtocolError

LayerKey = int | str
LayerKeys = tuple[LayerKey, ...]

OPAQUE = "..."
AXES = ("kv", "block", "token", "head", "dim")

_Layer = tuple[Whole | str, list[tuple[str, list[Count]]]]
_SERIALIZED = Schema("it", tuple[str, tuple[Count, Count, Count] | None, str, list[_Layer]])


class _ShardFields(NamedTuple):
    rank: int
    size: int
    heads: int


class Shard(_ShardFields):
    """Rank `rank` of `size` tensor-parallel ranks, in a model with `heads` KV heads in all.

    With more ranks than heads, neighbouring ranks hold the same head.

    Raises:
        InvalidArgumentError: unless all three are integers, `0 <= rank < size`, `heads` is positive, and one
            of `size` and `heads` divides the other.
    """

    __slots__ = ()

    def __new__(cls, rank: int, size: int, heads: int) -> Self:
        try:
            rank, size, heads = map(operator.index, (rank, size, heads))
        except TypeError:
            raise InvalidArgumentError(f"a Shard takes integers, not {(rank, size, heads)}") from None
        if not 0 <= rank < size or heads < 1:
            raise InvalidArgumentError(f"there is no rank {rank} of {size} over {heads} heads")
        if heads % size and size % heads:
            raise InvalidArgumentError(f"{size} ranks can neither divide nor replicate {heads} heads")
        return super().__new__(cls, rank, size, heads)

    @property
    def held(self) -> range:
        """The model's heads that this rank holds."""
        first = self.rank * self.heads // self.size
        return range(first, first + max(1, self.heads // self.size))

    @property
    def copies(self) -> int:
        """How many ranks hold each head."""
        return max(1, self.size // self.heads)


class TensorSpec(NamedTuple):
    """One tensor of a layer. Its shape leaves out the block axis."""

    dtype: str
    shape: tuple[int, ...]


class Layout(NamedTuple):
    """Everything about a cache but its name, its number of blocks and where it lies.

    It is made of tuples, strings and numbers, so msgpack, JSON and pickle all carry it.
    """

    axes: str
    shard: Shard | None
    tag: str
    layers: tuple[tuple[LayerKey, tuple[TensorSpec, ...]], ...]

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Rebuild a layout from JSON or msgpack, which turn its tuples into lists.

        Raises:
            InvalidArgumentError: if `value` does not have a layout's structure.
        """
        try:
            axes, shard, tag, layers = _SERIALIZED.unpack(msgpack.packb(value))
            layers = tuple(
                (key, tuple(TensorSpec(dtype, tuple(shape)) for dtype, shape in specs))
                for key, specs in layers
            )
            return cls(axes, None if shard is None else Shard(*shard), tag, layers)
        except (TypeError, ValueError, OverflowError, ProtocolError) as error:
            raise InvalidArgumentError(f"not a cache's layout: {error}") from error

    def __str__(self) -> str:
        kinds = dict.fromkeys(specs for _, specs in self.layers)
        shapes = " or ".join(" + ".join(f"{p.dtype}{list(p.shape)}" for p in specs) for specs in kinds)
        shard = f", {self.shard}" if self.shard else ""
        return f"{len(self.layers)} layers of {shapes} per block, axes {self.axes!r}{shard}, tag {self.tag!r}"


def parse_axes(axes: object) -> list[str]:
    names = axes.replace(",", " ").split() if isinstance(axes, str) else []
    for name in names:
        if name not in (*AXES, OPAQUE):
            raise InvalidArgumentError(f"axes {axes!r}: unknown axis {name!r}; use {', '.join(AXES)} and ...")
        if names.count(name) > 1:
            raise InvalidArgumentError(f"axes {axes!r} name {name!r} twice")
    if "block" not in names:
        raise InvalidArgumentError(
            f"axes must be text with a 'block' axis, such as 'block ...', not {axes!r}"
        )
    return names


def name_dimensions(axes: list[str], rank: int) -> list[str]:
    """Give each of a tensor's `rank` dimensions its name."""
    if OPAQUE in axes and rank >= len(axes) - 1:
        at = axes.index(OPAQUE)
        return [*axes[:at], *[OPAQUE] * (rank - len(axes) + 1), *axes[at + 1 :]]
    if rank != len(axes):
        raise InvalidArgumentError(f"axes {' '.join(axes)!r} do not fit a tensor of {rank} dimensions")
    return axes
