"""Lists of addresses and lengths, read with no Python work for each one."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy
from numpy.typing import NDArray

from ...errors import InvalidArgumentError

Column: TypeAlias = NDArray[numpy.int64]
# Our addresses, the peer's, and the lengths.
Lists: TypeAlias = tuple[Sequence[int], Sequence[int], Sequence[int]]


class UnequalListsError(InvalidArgumentError):
    """Lists that pair up item by item differ in length."""


class OverlappingPiecesError(InvalidArgumentError):
    """Two pieces would land on one byte."""


def column(values: Sequence[int]) -> Column:
    """What is no list of C's unsigned longs raises TypeError, as in the originals."""
    if isinstance(values, str | bytes | bytearray):
        raise TypeError(f"expected a list of addresses or lengths, not {type(values).__name__}")
    try:
        # The fastest way out of a list. Values from 2**63 turn negative, and so lie in no region.
        return numpy.frombuffer(array("L", values), numpy.int64)
    except OverflowError:
        raise TypeError("addresses and lengths are integers from 0 to 2**64 - 1") from None


def columns(*lists: Sequence[int]) -> list[Column]:
    found = [column(values) for values in lists]
    if len({len(each) for each in found}) > 1:
        raise UnequalListsError(f"the lists differ in length: {[len(each) for each in found]}")
    return found


def scalar(value: int) -> int:
    """One number, read as `column` reads it."""
    return int(column([value])[0])


def pieces_overlap(starts: Column, lengths: Column) -> bool:
    return bool((numpy.sort(starts)[1:] < numpy.sort(starts + lengths)[:-1]).any())


class Batch(NamedTuple):
    """The pieces of one transfer. None is empty."""

    ours: Column
    theirs: Column
    lengths: Column

    @classmethod
    def of(cls, ours: Sequence[int], theirs: Sequence[int], lengths: Sequence[int]) -> Self:
        batch = cls(*columns(ours, theirs, lengths))
        shortest = batch.lengths.min(initial=1)
        if shortest < 0:
            raise InvalidArgumentError("a length is out of range")
        return batch if shortest else cls(*(each[batch.lengths > 0] for each in batch))

    def check_apart(self, *, write: bool) -> None:
        """Only a piece that is named twice may overlap another in the destination."""
        if self._overlap(write) and Batch(*numpy.unique(self, axis=1))._overlap(write):
            raise OverlappingPiecesError("some pieces overlap in the destination")

    def check_sides_apart(self) -> None:
        """For a transfer within one process. A piece that moves onto itself changes nothing, and may stay."""
        ours, theirs, lengths = (each[self.ours != self.theirs] for each in self)
        begun = numpy.sort(ours).searchsorted(theirs + lengths)
        if (begun > numpy.sort(ours + lengths).searchsorted(theirs, "right")).any():
            raise InvalidArgumentError("the source and the destination overlap in memory")

    def _overlap(self, write: bool) -> bool:
        return pieces_overlap(self.theirs if write else self.ours, self.lengths)
