"""The original's three kinds of copy, as the engine's plans.

A cache is registered as bytes: each tensor is a layer, and each block or batch row is a block. The
engine's public calls move only whole blocks of one size, and these also move and split parts of a row.
"""

import functools
from collections.abc import Sequence
from typing import Self

from ...engine.lowlevel import LowLevel, Pattern, Plan, block_ids, device_of, geometry_of, record_events
from ...errors import InvalidArgumentError
from ...memory.handles import Cache as Handle
from ...memory.planner import check_aliases
from .._addresses.streams import followed


class Tensors:
    """Some of a cache's tensors, or by default all. `row_nbytes` is one block or batch row of one tensor."""

    def __init__(self, cache: Handle, numbers: range | None = None) -> None:
        count = len(cache.layers)
        if numbers and numbers.stop > count:
            raise InvalidArgumentError(f"the layers need {numbers.stop} tensors, and {cache} has {count}")
        self.cache, self.numbers = cache, numbers or range(count)
        self.row_nbytes = cache.block_nbytes // count


@functools.lru_cache(maxsize=1024)
def _pattern(tensors: range, offset: int, nbytes: int, stride: int) -> Pattern:
    return Pattern([(tensor, offset, nbytes, stride, 0, []) for tensor in tensors], 1)


class TransferPlan:
    """A copy from `src` to `dst`, either of which may be a peer's. Say which bytes, then `run` it."""

    def __init__(self, src: Tensors, dst: Tensors) -> None:
        if len(src.numbers) != len(dst.numbers):
            raise InvalidArgumentError(
                f"{len(src.numbers)} tensors of {src.cache} cannot fill {len(dst.numbers)} of {dst.cache}"
            )
        pairs = zip(src.numbers, dst.numbers, strict=True)
        check_aliases(geometry_of(src.cache), geometry_of(dst.cache), pairs)
        self._src, self._dst = src, dst
        self._src_plan, self._dst_plan = Plan(), Plan()

    def blocks(self, src_blocks: Sequence[int], dst_blocks: Sequence[int]) -> Self:
        nbytes = self._src.row_nbytes
        if nbytes != self._dst.row_nbytes:
            raise InvalidArgumentError(f"the blocks differ: {nbytes} and {self._dst.row_nbytes} bytes")
        if len(src_blocks) != len(dst_blocks):
            raise InvalidArgumentError(
                f"there are {len(src_blocks)} source blocks for {len(dst_blocks)} destination blocks"
            )
        self._add(src_blocks, 0, nbytes, written=False)
        self._add(dst_blocks, 0, nbytes, written=True)
        return self

    def row(self, src_row: int, dst_row: int, nbytes: int, src_offset: int = 0, dst_offset: int = 0) -> Self:
        self._add([src_row], src_offset, nbytes, written=False)
        self._add([dst_row], dst_offset, nbytes, written=True)
        return self

    def row_into_blocks(self, src_row: int, dst_blocks: Sequence[int]) -> Self:
        """The blocks take the start of the row. It may end within the last of them."""
        held, size, count = self._src.row_nbytes, self._dst.row_nbytes, len(dst_blocks)
        if (count - 1) * size >= held:
            raise InvalidArgumentError(f"a row of {held} bytes cannot fill {count} blocks of {size}")
        block_ids(dst_blocks, self._dst.cache.num_blocks, True, "the destination")
        whole, rest = divmod(min(held, count * size), size)
        if whole:
            self._add([src_row], 0, whole * size, written=False)
            self._add(dst_blocks[:whole], 0, size, written=True)
        return self.row(src_row, dst_blocks[-1], rest, whole * size) if rest else self

    def run(self, lowlevel: LowLevel, timeout: float | None = None, *, after_streams: bool = True) -> None:
        """Move the bytes on this thread. `timeout` begins once its current streams have done their work."""
        transfers, src, dst = lowlevel.transfers, self._src.cache, self._dst.cache
        prepared = transfers.planned(src, self._src_plan, dst, self._dst_plan)
        if after_streams and (events := record_events(followed({device_of(src), device_of(dst)}), None)):
            transfers.wait_for_streams_blocking(prepared, events)
        transfers.run_blocking(prepared, timeout)

    def _add(self, rows: Sequence[int], offset: int, nbytes: int, *, written: bool) -> None:
        plan, end = (self._dst_plan, self._dst) if written else (self._src_plan, self._src)
        size, side = end.row_nbytes, "the destination" if written else "the source"
        if not 0 < nbytes <= size - offset:
            raise InvalidArgumentError(
                f"{nbytes} bytes at offset {offset} do not fit {side}'s rows of {size}"
            )
        ids = block_ids(rows, end.cache.num_blocks, written, side)
        plan.add(_pattern(end.numbers, offset, nbytes, size), ids)
