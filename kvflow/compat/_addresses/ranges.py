"""Ranges of addresses, as arrays."""

from typing import TypeAlias

import numpy
from numpy.typing import NDArray

from ...errors import InvalidArgumentError

Column: TypeAlias = NDArray[numpy.int64]

BEYOND_ANY_ADDRESS = 1 << 62
BEYOND_ANY_SIZE = 1 << 44


class OverlappingPiecesError(InvalidArgumentError):
    """Two pieces would land on one byte."""


def overlap(starts: Column, lengths: Column) -> bool:
    return bool((numpy.sort(starts)[1:] < numpy.sort(starts + lengths)[:-1]).any())


def check_apart(sources: Column, starts: Column, lengths: Column) -> None:
    """Pieces may overlap in the destination only if they are the same piece, from the same source."""
    if overlap(starts, lengths) and overlap(*numpy.unique((sources, starts, lengths), axis=1)[1:]):
        raise OverlappingPiecesError("some pieces overlap in the destination")


def merge_ranges(starts: Column, ends: Column, least_gap: int) -> tuple[Column, Column]:
    """The starts and ends of ranges that cover these, and lie at least `least_gap` bytes apart."""
    order = starts.argsort()
    starts, reach = starts[order], numpy.maximum.accumulate(ends[order])
    first = numpy.ones(len(starts), bool)
    first[1:] = starts[1:] - reach[:-1] >= least_gap
    return starts[first], reach[numpy.roll(first, -1)]
