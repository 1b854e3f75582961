"""Finds the region in which each of many addresses lies."""

import bisect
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
        self.regions: list[Region] = []
        # The first row holds nothing, and takes the addresses below every region.
        rows = [(numpy.iinfo(numpy.int64).min, 0)]
        for address, region in sorted(placed, key=lambda each: each.address):
            # Of the regions that start at or before an address, only the one that reaches furthest counts.
            if address + region.nbytes > rows[-1][1]:
                rows.append((address, address + region.nbytes))
                self.regions.append(region)
        self._starts, self._ends = numpy.array(rows, numpy.int64).T.copy()
        self._start_list = [start for start, _ in rows[1:]]

    def find(self, address: int, nbytes: int) -> tuple[Region, int] | None:
        """The region and the offset of one piece, for which NumPy would take ten times as long."""
        if (index := bisect.bisect(self._start_list, address) - 1) < 0:
            return None
        region, offset = self.regions[index], address - self._start_list[index]
        return (region, offset) if offset + nbytes <= region.nbytes else None

    def locate(self, addresses: Column, lengths: Column) -> Located:
        """A piece is found only if one region holds all of it."""
        rows = self._starts.searchsorted(addresses, "right") - 1
        which = rows - 1
        which[lengths > self._ends[rows] - addresses] = NOWHERE
        return Located(self.regions, which, addresses - self._starts[rows])
