"""A store's values that are known only by addresses and sizes. Their pieces are handled as arrays."""

import array
import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy

from ...engine.lowlevel import Grant, LowLevel, Pattern, Plan, record_events
from ...errors import InvalidArgumentError
from ...memory.access import Extent, check_access, is_writable
from ...memory.devices import HOST, Device, common_device, device_at
from ...memory.keepalive import keep_alive
from ...store.values import FIRST_BLOCK, MAX_PIECES, Values
from .batch import Batch, Column, pieces_overlap
from .ranges import NOWHERE, Ranges, joined

_BEYOND_ANY_ADDRESS = 1 << 62
_BEYOND_ANY_SIZE = 1 << 44


class _Areas:
    """Stretches of memory in one place, in order and apart, as the tensors of one grant."""

    def __init__(self, starts: Column, ends: Column, device: Device) -> None:
        self._starts, self._ends, self._device = starts, ends, device
        self._ranges = Ranges(starts, ends)
        self._grant: Grant | None = None
        self._opened = contextlib.AsyncExitStack()
        self._users = 0
        self._idle = asyncio.Event()

    @classmethod
    def covering(cls, starts: Column, ends: Column, *, writing: bool) -> Self:
        """For memory that was never registered."""
        starts, ends = joined(starts, ends, 1)
        addresses = starts.tolist()
        device = common_device({device_at(address) for address in addresses} or {HOST}, addresses)
        areas = cls(starts, ends, device)
        if device.on_host:
            check_access(areas._extents(), writing=writing)
        return areas

    def find(self, starts: Column, lengths: Column) -> tuple[Column, Column] | None:
        """The stretch that holds each piece, and its offset there, if all are held."""
        which, offsets = self._ranges.locate(starts, lengths)
        return None if which.min(initial=0) == NOWHERE else (which, offsets)

    @contextlib.asynccontextmanager
    async def granted(self, lowlevel: LowLevel) -> AsyncIterator[Grant]:
        if self._grant is None:
            extents = self._extents()
            kept = [keep_alive(None, address, address + nbytes) for address, _, nbytes in extents]
            self._grant = await self._opened.enter_async_context(
                lowlevel.private_grant(kept, extents, self._device)
            )
        self._users += 1
        self._idle.clear()
        try:
            yield self._grant
        finally:
            self._users -= 1
            if not self._users:
                self._idle.set()

    async def close(self) -> None:
        try:
            if self._users:
                await self._idle.wait()
        finally:
            await self._opened.aclose()

    def _extents(self) -> list[Extent]:
        return list(zip(self._starts.tolist(), itertools.repeat(0), (self._ends - self._starts).tolist()))


class _Buffer(NamedTuple):
    end: int
    device: Device
    writable: bool
    kept: object


class Registered:
    """Buffers that stay granted between calls, so that RDMA pins them once."""

    def __init__(self) -> None:
        self._buffers: dict[int, _Buffer] = {}  # By start.
        self.read_only = 0  # How many of them are.
        self._areas: dict[Device, _Areas] = {}
        self._closing: set[asyncio.Task[None]] = set()

    async def add(self, address: int, nbytes: int) -> None:
        if not (0 < address < _BEYOND_ANY_ADDRESS and 0 < nbytes < _BEYOND_ANY_SIZE):
            raise InvalidArgumentError(f"{nbytes:,} bytes at {address:#x} cannot be a buffer")
        for start, buffer in self._buffers.items():
            if start < address + nbytes and address < buffer.end:
                raise InvalidArgumentError(f"the buffer at {address:#x} overlaps the one at {start:#x}")
        device = device_at(address)
        writable = not device.on_host or is_writable([(address, 0, nbytes)])
        self._buffers[address] = _Buffer(
            address + nbytes, device, writable, keep_alive(None, address, address + nbytes)
        )
        self.read_only += not writable
        self._retire(device)

    async def remove(self, address: int) -> None:
        """It returns once the calls that began while the buffer was registered have ended."""
        if address not in self._buffers:
            raise InvalidArgumentError(f"no registered buffer starts at {address:#x}")
        self.read_only -= not self._buffers[address].writable
        self._retire(self._buffers.pop(address).device)
        if self._closing:
            await asyncio.wait(self._closing)

    def areas_in(self, device: Device) -> _Areas | None:
        if device not in self._areas:
            bounds = sorted(
                (start, each.end) for start, each in self._buffers.items() if each.device == device
            )
            if not bounds:
                return None
            starts, ends = numpy.array(bounds, numpy.int64).T.copy()
            self._areas[device] = _Areas(starts, ends, device)
        return self._areas[device]

    def _retire(self, device: Device) -> None:
        if areas := self._areas.pop(device, None):
            self._closing.add(task := asyncio.create_task(areas.close()))
            task.add_done_callback(self._closing.discard)


class Addresses(Values):
    """For each value, its pieces' addresses and sizes. A `roomy` destination also takes a smaller value."""

    def __init__(
        self,
        addresses: Sequence[Sequence[int]],
        sizes: Sequence[Sequence[int]],
        registered: Registered,
        *,
        writing: bool = True,
        roomy: bool = False,
    ) -> None:
        counts = list(map(len, addresses))
        if counts != list(map(len, sizes)):
            raise InvalidArgumentError("the lists of addresses and of sizes differ in length")
        if sum(counts) > MAX_PIECES:
            raise InvalidArgumentError(f"a value has at most {MAX_PIECES:,} pieces")
        starts, runs = _flat(addresses, _BEYOND_ANY_ADDRESS), _flat(sizes, _BEYOND_ANY_SIZE)
        filled = runs > 0
        self._registered, self._writing, self._roomy = registered, writing, roomy
        self._starts, self._runs = starts[filled], runs[filled]
        if not self._starts.all():
            raise InvalidArgumentError("a buffer's address is 0")
        self._bounds = _totals(filled)[_totals(counts)]  # Of each value's pieces.
        self._before = _totals(self._runs)  # The bytes of all earlier pieces.
        self.sizes = numpy.diff(self._before[self._bounds]).tolist()
        self._device = device_at(int(self._starts[0])) if len(self._starts) else HOST
        self.events = record_events([self._device], None)

    @contextlib.asynccontextmanager
    async def granted(self, lowlevel: LowLevel) -> AsyncIterator[Grant]:
        starts, runs = self._starts, self._runs
        async with contextlib.AsyncExitStack() as stack:
            areas = self._registered.areas_in(self._device)
            if not (areas and (found := areas.find(starts, runs))):
                areas = _Areas.covering(starts, starts + runs, writing=self._writing)
                stack.push_async_callback(areas.close)
                found = areas.find(starts, runs)
            elif self._writing and self._device.on_host and self._registered.read_only:
                check_access(list(zip(starts.tolist(), itertools.repeat(0), runs.tolist())), writing=True)
            assert found
            self._tensors, self._offsets = found
            yield await stack.enter_async_context(areas.granted(lowlevel))

    def takes(self, row: int, nbytes: int) -> bool:
        return self._roomy and nbytes < self.sizes[row]

    def plan(self, rows: Sequence[int]) -> Plan:
        return self.fronts(rows, [self.sizes[row] for row in rows])

    def fronts(self, rows: Sequence[int], sizes: Sequence[int]) -> Plan:
        chosen = numpy.array(rows)
        firsts = self._bounds[chosen]
        counts = self._bounds[chosen + 1] - firsts
        pieces = numpy.arange(counts.sum()) + (firsts - _totals(counts)[:-1]).repeat(counts)
        left = (self._before[firsts] + sizes).repeat(counts) - self._before[pieces]
        pieces, left = pieces[left > 0], left[left > 0]
        columns = self._tensors[pieces], self._offsets[pieces], numpy.minimum(self._runs[pieces], left)
        unstrided: Iterator[Iterable[Any]] = map(itertools.repeat, (0, 0, ()))
        pattern = Pattern(zip(*(column.tolist() for column in columns), *unstrided, strict=False), 1)
        return Plan().add(pattern, FIRST_BLOCK)


def check_destinations(batches: list[tuple[list[bytes], Any]]) -> list[tuple[list[bytes], Any]]:
    """Take keys with their `Addresses`. Only a key named twice, with the same buffers, may land on itself."""
    if len(batches) > 1 or any(pieces_overlap(into._starts, into._runs) for _, into in batches):
        numbers: dict[bytes, int] = {}
        pieces = []
        for names, into in batches:
            # A number for each piece's source: its key, and its place among that key's pieces.
            keys = numpy.array([numbers.setdefault(name, len(numbers)) for name in names])
            firsts = (keys * MAX_PIECES - into._bounds[:-1]).repeat(numpy.diff(into._bounds))
            pieces.append((firsts + numpy.arange(len(firsts)), into._starts, into._runs))
        Batch(*map(numpy.concatenate, zip(*pieces, strict=True))).check_apart(write=True)
    return batches


def _flat(lists: Sequence[Sequence[int]], beyond: int) -> Column:
    """Unlike NumPy, `array` raises TypeError for what is not an integer."""
    flat = array.array("Q")
    with contextlib.suppress(OverflowError):
        for numbers in lists:
            flat.fromlist(numbers if isinstance(numbers, list) else list(numbers))
        if (found := numpy.frombuffer(flat, numpy.uint64)).max(initial=0) < beyond:
            return found.view(numpy.int64)
    raise InvalidArgumentError("an address or a size is negative, or beyond any memory")


def _totals(numbers: Any) -> Column:
    """Running sums, from 0."""
    totals = numpy.zeros(len(numbers) + 1, numpy.int64)
    numpy.cumsum(numbers, out=totals[1:])
    return totals
