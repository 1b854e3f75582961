"""Finds the region in which each of many addresses lies."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy

from ...memory.handles import Region
from .batch import Column

NOWHERE = -1


class Placed(NamedTuple):
    address: int
    region: Region


class Located(NamedTuple):
    """For each piece, an index into `regions` or NOWHERE, and its offset there."""

    regions: list[Region]
    which: Column
    offsets: Column


class Table:
    """One process's regions at one moment. They may overlap."""

    def __init__(self, placed: Iterable[Placed]) -> None:
        # The first row holds nothing, and takes the addresses below every region.
        self.regions: list[Region] = []
        rows = [(numpy.iinfo(numpy.int64).min, 0)]
        for address, region in sorted(placed, key=lambda each: each.address):
            # Of the regions that start at or before an address, only the one that reaches furthest counts.
            if address + region.nbytes > rows[-1][1]:
                rows.append((address, address + region.nbytes))
                self.regions.append(region)
        self._starts, self._ends = numpy.array(rows, numpy.int64).T.copy()

    def locate(self, addresses: Column, lengths: Column) -> Located:
        """A piece is found only if one region holds all of it."""
        rows = self._starts.searchsorted(addresses, "right") - 1
        which = rows - 1
        which[lengths > self._ends[rows] - addresses] = NOWHERE
        return Located(self.regions, which, addresses - self._starts[rows])
