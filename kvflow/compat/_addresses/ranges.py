"""Ranges of addresses, as arrays."""

import numpy

from .batch import Column

NOWHERE = -1

_LOWEST = numpy.array([numpy.iinfo(numpy.int64).min])


class Ranges:
    """They may overlap, but both their starts and their ends are in order."""

    def __init__(self, starts: Column, ends: Column) -> None:
        # The first row takes the addresses below every range.
        self._starts, self._ends = numpy.concatenate((_LOWEST, starts)), numpy.concatenate((_LOWEST, ends))

    def locate(self, addresses: Column, lengths: Column) -> tuple[Column, Column]:
        """For each piece, the range that holds all of it or NOWHERE, and its offset there."""
        rows = self._starts.searchsorted(addresses, "right") - 1
        which = rows - 1
        which[lengths > self._ends[rows] - addresses] = NOWHERE
        return which, addresses - self._starts[rows]


def joined(starts: Column, ends: Column, least_gap: int) -> tuple[Column, Column]:
    """The starts and ends of ranges that cover these pieces, and lie at least `least_gap` bytes apart."""
    order = starts.argsort()
    starts, reach = starts[order], numpy.maximum.accumulate(ends[order])
    first = numpy.ones(len(starts), bool)
    first[1:] = starts[1:] - reach[:-1] >= least_gap
    return starts[first], reach[numpy.roll(first, -1)]
