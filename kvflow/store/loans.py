"""Values in a node's memory that it has lent to a client, and where their bytes lie."""

from typing import NamedTuple

import numpy

from ..engine.lowlevel import Grant, Plan
from ..engine.peer import Peer
from . import wire
from .wire import Array


class Ranges(NamedTuple):
    """Parts of some values, in the order in which they move. The arrays have an item for each part."""

    values: Array  # Positions among those values.
    offsets: Array
    lengths: Array  # None is 0.


class Loan(NamedTuple):
    """Some values in a node's memory, while its lease on them lasts. The arrays have an item for each."""

    peer: Peer
    grant: Grant
    rows: Array
    sizes: Array
    counts: Array  # Of its spans.
    spans: Array

    def only(self, chosen: Array) -> "Loan":
        if all_of(chosen):
            return self
        spans = self.spans[chosen.repeat(self.counts)]
        return Loan(self.peer, self.grant, self.rows[chosen], self.sizes[chosen], self.counts[chosen], spans)

    def end(self, ranges: Ranges | None = None) -> tuple[Grant, Plan]:
        """As one end of a transfer: those ranges, or else the values, one after another."""
        spans = self.spans if ranges is None else self._spans_of(ranges)
        return self.grant, Plan().add_spans(spans.tobytes())

    def _spans_of(self, ranges: Ranges) -> Array:
        # Bytes are counted through all the values here, as if they lay end to end.
        places, lengths = self.spans.astype(numpy.int64).T
        bounds = totals(lengths)
        begins = totals(self.sizes)[ranges.values] + ranges.offsets
        ends = begins + ranges.lengths
        firsts = bounds.searchsorted(begins, "right") - 1
        counts = bounds.searchsorted(ends) - firsts
        spans = runs_from(firsts, counts)
        lows = numpy.maximum(begins.repeat(counts), bounds[spans])
        highs = numpy.minimum(ends.repeat(counts), bounds[spans + 1])
        return numpy.column_stack((places[spans] + lows - bounds[spans], highs - lows))


def loan_of(peer: Peer, lent: bytes, rows: Array, sizes: Array, counts: Array, spans: Array) -> Loan:
    """From a node's answer, which it checks."""
    wire.check_lengths(counts.sum(), spans)
    if not all_of(counts) or spans[:, 1].sum() != sizes.sum(dtype=numpy.uint64):
        raise wire.malformed("its spans do not add up to its values")
    return Loan(peer, Grant.decode(lent), rows, sizes, counts, spans)


def all_of(flags: Array) -> bool:
    """Several times as fast as `flags.all()`, on a batch's keys."""
    return bool(numpy.count_nonzero(flags) == len(flags))


def totals(numbers: Array) -> Array:
    """Running sums, from 0."""
    sums = numpy.zeros(len(numbers) + 1, numpy.int64)
    numpy.cumsum(numbers, out=sums[1:])
    return sums


def runs_from(firsts: Array, counts: Array) -> Array:
    """`range(first, first + count)` for each pair, joined."""
    return numpy.arange(counts.sum()) + (firsts - totals(counts)[:-1]).repeat(counts)  # type: ignore[no-any-return]
