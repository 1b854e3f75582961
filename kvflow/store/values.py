"""The caller's side of a batch: where each value's bytes lie."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import numpy

from ..engine.lowlevel import (
    Grant,
    LowLevel,
    Pattern,
    Plan,
    StreamEvents,
    block_ids,
    check_writable,
    device_of,
    geometry_of,
    grant_of,
    host_buffer,
    producers_of,
    record_events,
)
from ..errors import InvalidArgumentError
from ..memory.access import Extent, check_access
from ..memory.devices import HOST, Device, Producer, common_device
from ..memory.handles import Cache
from ..memory.keepalive import keep_alive
from ..memory.planner import Piece, logical_pattern, walk
from ..memory.tensors import tensor_of
from ..memory.views import any_overlap, view_of
from .formats import BUFFERS
from .loans import Ranges
from .readers import OF_BUFFERS
from .wire import Array

MAX_PIECES = 1 << 18
FIRST_BLOCK = block_ids([0], 1, False, "")


class Portion(NamedTuple):
    """What one transfer moves of some values."""

    end: tuple[Grant, Plan]  # The caller's.
    ranges: Ranges | None = None  # Of the values. None stands for all of their bytes.


class Values:
    """Made on the caller's thread, before the first await, so that its events are on the caller's stream."""

    sizes: Array
    events: StreamEvents
    labels: Sequence[bytes] = ()  # For a `Catalogue`: what nodes keep beside each value.
    format = BUFFERS
    reader = OF_BUFFERS

    def granted(self, lowlevel: LowLevel) -> contextlib.AbstractAsyncContextManager[None]:
        """Opens the memory to transfers."""
        raise NotImplementedError

    def portions(self, rows: Array, sizes: Array) -> list[Portion]:
        """Those values, one portion for each device that they lie on. `sizes` are ones that it `takes`."""
        raise NotImplementedError

    def takes(self, row: int, nbytes: int) -> bool:
        """Whether to load a value that differs in size from its destination."""
        raise InvalidArgumentError(
            f"the value of key {row} has {nbytes:,} bytes, but its destination {self.sizes[row]:,}"
        )


class CacheBlocks(Values):
    def __init__(self, cache: Cache, blocks: object, writing: bool, stream: object) -> None:
        if writing:
            check_writable(cache)
        self.cache, self.grant, self.writing = cache, grant_of(cache), writing
        self._ids = numpy.frombuffer(
            block_ids(blocks, cache.num_blocks, writing, "blocks").tobytes(), numpy.uint32
        )
        self._pattern = logical_pattern(geometry_of(cache))
        self.sizes = numpy.full(len(self._ids), cache.block_nbytes)
        self.events = record_events([device_of(cache)], stream, producers_of(cache))

    def granted(self, lowlevel: LowLevel) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    def portions(self, rows: Array, sizes: Array) -> list[Portion]:
        return [Portion((self.grant, self.plan(rows)))]

    def plan(self, rows: Array, pattern: Pattern | None = None) -> Plan:
        """With a `pattern`, only that of each block."""
        return Plan().add_each(pattern or self._pattern, self._ids[rows].tobytes())


class Buffers(Values):
    def __init__(self, values: object, writing: bool, stream: object) -> None:
        if not isinstance(values, list | tuple):
            raise InvalidArgumentError(
                f"expected a list with a buffer for each key, not {type(values).__name__}"
            )
        self._owners: list[object] = []
        self._extents: list[Extent] = []
        # Buffers that someone else has mapped are mostly slices of one pool: it is held and probed once.
        self._kept: dict[int, object] = {}  # By the id of the pool.
        self._foreign: list[Extent] = []
        self._devices: set[Device] = set()
        self._producers: list[Producer] = []
        self._pieces: list[list[Piece]] = []
        sizes = []
        for value in values:
            buffers = value if isinstance(value, list | tuple) else (value,)
            self._pieces.append([])
            sizes.append(sum([self._add(buffer, writing) for buffer in buffers]))
            if len(self._extents) > MAX_PIECES:
                raise InvalidArgumentError(f"one call takes at most {MAX_PIECES:,} buffers")
        self.sizes = numpy.array(sizes, numpy.int64)
        check_access(self._foreign, writing=writing)
        if writing and self._overlap():
            raise InvalidArgumentError("the destinations overlap in memory; give each value its own buffer")
        self._device = common_device(self._devices or {HOST}, (address for address, _, _ in self._extents))
        self.events = record_events([self._device], stream, self._producers)

    @contextlib.asynccontextmanager
    async def granted(self, lowlevel: LowLevel) -> AsyncIterator[None]:
        async with lowlevel.private_grant(self._owners, self._extents, self._device) as self._grant:
            yield

    def portions(self, rows: Array, sizes: Array) -> list[Portion]:
        pattern = Pattern([piece for row in rows.tolist() for piece in self._pieces[row]], 1)
        return [Portion((self._grant, Plan().add(pattern, FIRST_BLOCK)))]

    def _overlap(self) -> bool:
        pieces = [piece for pieces in self._pieces for piece in pieces]
        if any(piece[-1] for piece in pieces):
            return any_overlap(
                [view_of(self._extents[at][0], run, dims) for at, _, run, _, _, dims in pieces]
            )
        pairs = itertools.pairwise(sorted(self._extents))
        return any(start + nbytes > following for (start, _, nbytes), (following, _, _) in pairs)

    def _add(self, buffer: Any, writing: bool) -> int:
        owner: object
        dims: list[tuple[int, int]] = []
        if found := host_buffer(buffer):
            view, base, owner, address, nbytes, writable = found
            extent, run, device = (address, 0, nbytes), nbytes, HOST
            if owner is None and nbytes:
                if id(base) not in self._kept:
                    self._kept[id(base)] = keep_alive(view, address, address + nbytes)
                owner = view, self._kept[id(base)]
                self._foreign.append(extent)
        else:
            owner = tensor = tensor_of(buffer)
            extent, nbytes, writable, device = tensor.extent(), tensor.nbytes, tensor.writable, tensor.device
            steps = zip(reversed(tensor.shape), reversed(tensor.strides), strict=True)
            run, dims = walk(tensor.dtype.nbytes, steps)
            if tensor.producer:
                self._producers.append(tensor.producer)
        if writing and not writable:
            raise InvalidArgumentError("a destination is read-only or broadcast memory")
        if nbytes:
            self._pieces[-1].append((len(self._extents), 0, run, 0, 0, dims))
            self._owners.append(owner)
            self._extents.append(extent)
            self._devices.add(device)
        return nbytes
