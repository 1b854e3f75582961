"""Memory that SGLang gives by address, as caches whose heads can be split and joined."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ... import blocking
from ...errors import InvalidArgumentError
from ...memory.handles import Cache
from ...memory.layout import Shard
from ...memory.pointer import Pointer
from .ranks import Rank


class Buffer(NamedTuple):
    """Each of its `items`, a page or a slot, has `rows`. A row is this rank's heads, end to end."""

    address: int
    items: int
    item_stride: int
    rows: int
    row_stride: int
    row_nbytes: int

    @classmethod
    def dense(cls, address: int, items: int, item_nbytes: int, rows: int = 1) -> "Buffer":
        return cls(address, items, item_nbytes, rows, item_nbytes // rows, item_nbytes // rows)


class Pool(NamedTuple):
    """Buffers that one list of indices selects from.

    `heads` is their count over all ranks: 1 if every rank holds the same bytes, and the number of ranks if
    nothing is known of how the bytes are split. `form` is whatever else decides their order.
    """

    name: str
    layers: Mapping[int | str, Sequence[Buffer]]
    heads: int
    form: str = ""

    def register(self, engine: blocking.Engine, rank: Rank, identity: str) -> Cache:
        shard = Shard(rank.tp, rank.tp_size, self.heads)
        # Some pools have a spare item in some of their buffers.
        items = min(buffer.items for buffers in self.layers.values() for buffer in buffers)
        layers = {
            key: tuple(self._pointer(buffer, items, len(shard.held)) for buffer in buffers)
            for key, buffers in self.layers.items()
        }
        tag = ", ".join(filter(None, (identity, self.name, self.form)))
        return engine.register_cache(self.name, layers, axes="block ... head dim", shard=shard, tag=tag)

    def _pointer(self, buffer: Buffer, items: int, heads: int) -> Pointer:
        width, rest = divmod(buffer.row_nbytes, heads)
        if rest:
            raise InvalidArgumentError(f"{self.name} has rows of {buffer.row_nbytes} bytes for {heads} heads")
        strides = buffer.item_stride, buffer.row_stride, width, 1
        return Pointer(buffer.address, (items, buffer.rows, heads, width), strides=strides)
