"""Finds the region in which each of many addresses lies."""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

import numpy

from ...memory.handles import Region
from .batch import Column
from .ranges import Ranges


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
        self._starts: list[int] = []
        ends = [0]
        for address, region in sorted(placed, key=lambda each: each.address):
            # Of the regions that start at or before an address, only the one that reaches furthest counts.
            if address + region.nbytes > ends[-1]:
                self._starts.append(address)
                ends.append(address + region.nbytes)
                self.regions.append(region)
        self._ranges = Ranges(numpy.array(self._starts, numpy.int64), numpy.array(ends[1:], numpy.int64))

    def find(self, address: int, nbytes: int) -> tuple[Region, int] | None:
        """The region and the offset of one piece, for which NumPy would take ten times as long."""
        if (index := bisect.bisect(self._starts, address) - 1) < 0:
            return None
        region, offset = self.regions[index], address - self._starts[index]
        return (region, offset) if offset + nbytes <= region.nbytes else None

    def locate(self, addresses: Column, lengths: Column) -> Located:
        """A piece is found only if one region holds all of it."""
        return Located(self.regions, *self._ranges.locate(addresses, lengths))
