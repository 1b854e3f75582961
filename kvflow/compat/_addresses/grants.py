"""Opening memory that is known only by address to this engine's own transfers."""

import contextlib
import itertools
from typing import NamedTuple

from ...engine.lowlevel import Grant, LowLevel
from ...memory.access import Extent, check_access
from ...memory.devices import HOST, Device
from ...memory.keepalive import keep_alive
from .ranges import Column, merge_ranges

# For each piece, the tensor that holds it and its offset there.
Places = tuple[Column, Column]


class Granted(NamedTuple):
    """A grant whose tensors are these ranges, which are in order and share no byte."""

    grant: Grant
    starts: Column
    ends: Column

    def locate(self, starts: Column, lengths: Column) -> Places | None:
        """None unless each piece lies within one tensor."""
        tensors = self.starts.searchsorted(starts, "right") - 1
        if (tensors < 0).any() or (starts + lengths > self.ends[tensors]).any():
            return None
        return tensors, starts - self.starts[tensors]


async def grant_ranges(
    stack: contextlib.AsyncExitStack, lowlevel: LowLevel, starts: Column, ends: Column, device: Device
) -> Granted:
    """The grant lasts until `stack` closes."""
    extents = _extents(starts, ends)
    kept = [keep_alive(None, address, address + nbytes) for address, _, nbytes in extents]
    grant = await stack.enter_async_context(lowlevel.private_grant(kept, extents, device))
    return Granted(grant, starts, ends)


async def grant_pieces(
    stack: contextlib.AsyncExitStack,
    lowlevel: LowLevel,
    starts: Column,
    lengths: Column,
    device: Device,
    *,
    writing: bool,
    least_gap: int = 1,
) -> tuple[Grant, Places]:
    """The same for one call's pieces, which were never registered.

    On the host, pieces with fewer than `least_gap` bytes between them share a tensor.
    """
    # Pieces that touch may lie in two of a runtime's allocations, and no device copy can span those. So a
    # device's pieces stay separate tensors, and pinned memory counts as ordinary memory, which is staged.
    if device.on_host:
        device, ranges = HOST, merge_ranges(starts, starts + lengths, least_gap)
        check_access(_extents(*ranges), writing=writing)
    else:
        ranges = merge_ranges(starts, starts + lengths, 0)
    granted = await grant_ranges(stack, lowlevel, *ranges, device)
    places = granted.locate(starts, lengths)
    assert places
    return granted.grant, places


def _extents(starts: Column, ends: Column) -> list[Extent]:
    return list(zip(starts.tolist(), itertools.repeat(0), (ends - starts).tolist()))
