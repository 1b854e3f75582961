"""One batch as native transfers: one for each pair of regions that it touches."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy

from ..._native import Operation, Plan, span_plans
from ...engine.parts import Parts
from ...engine.transfers import PUSH, Direction, _failed
from ...errors import InvalidArgumentError
from ...memory.handles import Region
from .batch import Batch, Column
from .table import Located


class _Move(NamedTuple):
    src: Region
    src_plan: Plan
    dst: Region
    dst_plan: Plan


async def move(
    parts: Parts, direction: Direction, src: Located, dst: Located, batch: Batch, timeout: float
) -> None:
    """Nothing moves unless every plan is valid. However this exits, all the transfers have ended."""
    moves = [_planned(*group) for group in _groups(src, dst, batch.lengths)]
    if len(moves) > 1:  # Each plan has been checked only against itself.
        batch.check_apart(write=direction is PUSH)
    running: list[Operation] = []
    try:
        for each in moves:
            running.append(parts.transfers._submit(direction, *each, None, timeout))
        # The last first: they end roughly in order, so this wakes once and not for each.
        for each, operation in zip(reversed(moves), reversed(running), strict=True):
            await parts.operations.wait((operation,))
            if operation.error:
                raise _failed(operation.error, direction, each.src, each.dst)
    except BaseException as error:
        await parts.operations.fence([operation for operation in running if not operation.ended], error)
        raise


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


def _planned(src: Region, dst: Region, spans: Column) -> _Move:
    try:
        src_plan, dst_plan = span_plans(spans, src.nbytes, dst.nbytes)
    except InvalidArgumentError:
        # The originals take a piece that is named twice, as a padding block is. It moves once.
        src_plan, dst_plan = span_plans(numpy.unique(spans, axis=0), src.nbytes, dst.nbytes)
    return _Move(src, src_plan, dst, dst_plan)
