"""One batch as native transfers: one for each pair of regions that it touches."""

from collections.abc import Iterator

import numpy

from ...engine.lowlevel import PUSH, Direction, LowLevel, Plan, span_plans
from ...errors import InvalidArgumentError
from ...memory.handles import Region
from .batch import Batch, Column
from .table import Located


async def move(
    lowlevel: LowLevel, direction: Direction, src: Located, dst: Located, batch: Batch, timeout: float
) -> None:
    """Nothing moves unless every plan is valid. However this exits, all the transfers have ended.

    The caller has compared the two sides' addresses, if they lie in one process.
    """
    transfers = lowlevel.transfers
    moves = [
        transfers.planned(*_planned(*group), known_apart=True) for group in _groups(src, dst, batch.lengths)
    ]
    if len(moves) > 1:  # Each plan has been checked only against itself.
        batch.check_apart(write=direction is PUSH)
    await transfers.run_all(moves, timeout)


def _groups(src: Located, dst: Located, lengths: Column) -> Iterator[tuple[Region, Region, Column]]:
    spans = numpy.empty((len(lengths), 3), numpy.int64)
    spans[:, 0], spans[:, 1], spans[:, 2] = src.offsets, dst.offsets, lengths
    pairs = src.which * len(dst.regions) + dst.which
    edges: list[int] = []
    if (pairs != pairs[0]).any():
        order = pairs.argsort(kind="stable")
        spans, pairs = spans.take(order, axis=0), pairs[order]
        edges = (numpy.flatnonzero(numpy.diff(pairs)) + 1).tolist()
    for first, last in zip([0, *edges], [*edges, len(pairs)], strict=True):
        from_index, to_index = divmod(int(pairs[first]), len(dst.regions))
        yield src.regions[from_index], dst.regions[to_index], spans[first:last]


def _planned(src: Region, dst: Region, spans: Column) -> tuple[Region, Plan, Region, Plan]:
    try:
        src_plan, dst_plan = span_plans(spans, src.nbytes, dst.nbytes)
    except InvalidArgumentError:
        # The originals take a piece that is named twice, as a padding block is. It moves once.
        src_plan, dst_plan = span_plans(numpy.unique(spans, axis=0), src.nbytes, dst.nbytes)
    return src, src_plan, dst, dst_plan
