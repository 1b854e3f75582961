"""The original's three kinds of copy, as the engine's plans.

A cache is registered as bytes: each tensor is a layer, and each block or batch row is a block. The
engine's public calls move only whole blocks of one size, and these also move and split parts of a row.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ...engine.lowlevel import LowLevel, Pattern, Plan, StreamEvents, block_ids, geometry_of
from ...errors import InvalidArgumentError
from ...memory.handles import Cache as Handle
from ...memory.planner import check_aliases


def row_nbytes(cache: Handle) -> int:
    """The bytes of one block or batch row, in one tensor."""
    return cache.block_nbytes // len(cache.layers)


@dataclass(frozen=True, slots=True)
class Tensors:
    """One end of a copy."""

    cache: Handle
    numbers: range

    @classmethod
    def of(cls, cache: Handle, numbers: range | None = None) -> Self:
        count = len(cache.layers)
        if numbers and numbers.stop > count:
            raise InvalidArgumentError(f"the layers need {numbers.stop} tensors, and {cache} has {count}")
        return cls(cache, numbers or range(count))

    @property
    def row_nbytes(self) -> int:
        return row_nbytes(self.cache)


@functools.lru_cache(maxsize=1024)
def _pattern(tensors: range, offset: int, nbytes: int, stride: int) -> Pattern:
    return Pattern([(tensor, offset, nbytes, stride, 0, []) for tensor in tensors], 1)


class Move:
    """A copy from `src` to `dst`, either of which may be a peer's. Say which bytes, then `run` it."""

    def __init__(self, src: Tensors, dst: Tensors) -> None:
        if len(src.numbers) != len(dst.numbers):
            raise InvalidArgumentError(
                f"{len(src.numbers)} tensors of {src.cache} cannot fill {len(dst.numbers)} of {dst.cache}"
            )
        check_aliases(
            geometry_of(src.cache), geometry_of(dst.cache), zip(src.numbers, dst.numbers, strict=True)
        )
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
        self._read(src_blocks, 0, nbytes)
        self._write(dst_blocks, 0, nbytes)
        return self

    def row(self, src_row: int, dst_row: int, nbytes: int, src_offset: int = 0, dst_offset: int = 0) -> Self:
        self._read([src_row], src_offset, nbytes)
        self._write([dst_row], dst_offset, nbytes)
        return self

    def row_into_blocks(self, src_row: int, dst_blocks: Sequence[int]) -> Self:
        """The blocks take the start of the row. It may end within the last of them."""
        held, size = self._src.row_nbytes, self._dst.row_nbytes
        if (len(dst_blocks) - 1) * size >= held:
            raise InvalidArgumentError(
                f"a row of {held} bytes cannot fill {len(dst_blocks)} blocks of {size}"
            )
        block_ids(dst_blocks, self._dst.cache.num_blocks, True, "the destination")
        whole, rest = divmod(min(held, len(dst_blocks) * size), size)
        if whole:
            self._read([src_row], 0, whole * size)
            self._write(dst_blocks[:whole], 0, size)
        return self.row(src_row, dst_blocks[-1], rest, whole * size) if rest else self

    async def run(
        self, lowlevel: LowLevel, timeout: float | None = None, events: StreamEvents | None = None
    ) -> None:
        """`timeout` begins once the caller's streams have reached `events`."""
        transfers = lowlevel.transfers
        prepared = transfers.planned(self._src.cache, self._src_plan, self._dst.cache, self._dst_plan)
        if events:
            await lowlevel.wait_for_streams(events, lowlevel.timeout())
        await transfers.run(prepared, timeout)

    def _read(self, rows: Sequence[int], offset: int, nbytes: int) -> None:
        _add(self._src_plan, self._src, rows, offset, nbytes, written=False)

    def _write(self, rows: Sequence[int], offset: int, nbytes: int) -> None:
        _add(self._dst_plan, self._dst, rows, offset, nbytes, written=True)


def _add(plan: Plan, end: Tensors, rows: Sequence[int], offset: int, nbytes: int, *, written: bool) -> None:
    stride, side = end.row_nbytes, "the destination" if written else "the source"
    if not 0 < nbytes <= stride - offset:
        raise InvalidArgumentError(f"{nbytes} bytes at offset {offset} do not fit {side}'s rows of {stride}")
    plan.add(
        _pattern(end.numbers, offset, nbytes, stride), block_ids(rows, end.cache.num_blocks, written, side)
    )
