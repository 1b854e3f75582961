"""A store's values that are known only by addresses and sizes. Their pieces are handled as arrays."""

import array
import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from ..._util.tasks import Tasks
from ...engine.lowlevel import AddressMap, Grant, LowLevel, Pattern, Plan, record_events
from ...errors import InvalidArgumentError
from ...memory.access import is_writable
from ...memory.devices import HOST, Device, common_device, device_at
from ...memory.keepalive import keep_alive
from ...store.values import FIRST_BLOCK, MAX_PIECES, Values
from ...store.wire import Array
from .grants import Granted, grant_pieces, grant_ranges
from .ranges import Column, check_apart, overlap

_BEYOND_ANY_ADDRESS = 1 << 62
_BEYOND_ANY_SIZE = 1 << 44
# Granting the memory of one call takes about as long as adding this many buffers to a shared grant.
_BUFFERS_PER_CALL = 64


class _Buffer(NamedTuple):
    start: int
    end: int
    device: Device
    writable: bool
    kept: object


class _Generation:
    """The calls that began between two changes to the buffers, and the grants that they share."""

    def __init__(self) -> None:
        self.calls: set[asyncio.Future[None]] = set()
        self.cost = 0  # Of the calls so far, in buffers.
        self.grants: dict[tuple[Device, bool], Granted | None] = {}  # By device, and by being writable.
        self.stack = contextlib.AsyncExitStack()

    async def close(self) -> None:
        async with self.stack:
            if self.calls:
                await asyncio.wait(self.calls)


class RegisteredBuffers:
    """Buffers that stay granted between calls, so that RDMA registers them once."""

    def __init__(self) -> None:
        self._buffers = AddressMap()
        self._generation = _Generation()
        self._closing = Tasks("kvflow-buffers")

    async def add(self, address: int, nbytes: int) -> None:
        if not (0 < address < _BEYOND_ANY_ADDRESS and 0 < nbytes < _BEYOND_ANY_SIZE):
            raise InvalidArgumentError(f"{nbytes:,} bytes at {address:#x} cannot be a buffer")
        if self._buffers.overlaps(address, nbytes):
            raise InvalidArgumentError(f"the buffer at {address:#x} overlaps one that is registered")
        device, end = device_at(address), address + nbytes
        writable = not device.on_host or is_writable([(address, 0, nbytes)])
        self._buffers.add(
            address, nbytes, _Buffer(address, end, device, writable, keep_alive(None, address, end))
        )
        self._end_generation()

    async def remove(self, address: int) -> None:
        """It returns once the calls that began while the buffer was registered have ended."""
        if not (0 < address < _BEYOND_ANY_ADDRESS and self._buffers.pop(address)):
            raise InvalidArgumentError(f"no registered buffer starts at {address:#x}")
        self._end_generation()
        await self._closing.wait()

    @contextlib.asynccontextmanager
    async def granted(
        self, lowlevel: LowLevel, device: Device, starts: Column, writing: bool
    ) -> AsyncIterator[Granted | None]:
        """Surrounds each call. Gives the grant of all the buffers like its first piece's, if there is one.

        That grant takes time for each buffer, and any change ends it. So it is made only once the calls since
        the last change have cost as much, and calls between registrations do not slow down as buffers add up.
        """
        # Read-only buffers are granted apart. RDMA registers a grant's neighbours as one, with one access.
        first = None if writing or not len(starts) else self._buffers.get(int(starts[0]), 1)
        generation, kind = self._generation, (device, first is None or first.writable)
        generation.cost += len(starts) + _BUFFERS_PER_CALL
        if kind not in generation.grants and generation.cost >= len(self._buffers.values):
            bounds = [
                (each.start, each.end)
                for each in self._buffers.values
                if (each.device, each.writable) == kind
            ]
            granted = None
            if bounds:
                lows, highs = numpy.array(bounds, numpy.int64).T.copy()
                granted = await grant_ranges(generation.stack, lowlevel, lows, highs, device)
            generation.grants[kind] = granted
        generation.calls.add(ended := asyncio.get_running_loop().create_future())
        try:
            yield generation.grants.get(kind)
        finally:
            generation.calls.remove(ended)
            ended.set_result(None)

    def _end_generation(self) -> None:
        if self._generation.cost:
            self._closing.start(self._generation.close())
            self._generation = _Generation()


class Addresses(Values):
    """For each value, its pieces' addresses and sizes."""

    def __init__(
        self,
        addresses: Sequence[Sequence[int]],
        sizes: Sequence[Sequence[int]],
        registered: RegisteredBuffers,
        writing: bool,
        takes_smaller: bool,
    ) -> None:
        counts = list(map(len, addresses))
        if counts != list(map(len, sizes)):
            raise InvalidArgumentError("the lists of addresses and of sizes differ in length")
        if sum(counts) > MAX_PIECES:
            raise InvalidArgumentError(f"a value has at most {MAX_PIECES:,} pieces")
        starts, runs = _flat(addresses, _BEYOND_ANY_ADDRESS), _flat(sizes, _BEYOND_ANY_SIZE)
        filled = runs > 0
        self._registered, self._writing, self._takes_smaller = registered, writing, takes_smaller
        self._starts, self._runs = starts[filled], runs[filled]
        if not self._starts.all():
            raise InvalidArgumentError("a buffer's address is 0")
        self._bounds = _totals(filled)[_totals(counts)]  # Of each value's pieces.
        self._before = _totals(self._runs)  # The bytes of all earlier pieces.
        self.sizes = numpy.diff(self._before[self._bounds])
        self._device = device_at(int(self._starts[0])) if len(self._starts) else HOST
        self.events = record_events([self._device], None)

    @contextlib.asynccontextmanager
    async def granted(self, lowlevel: LowLevel) -> AsyncIterator[Grant]:
        starts, runs = self._starts, self._runs
        async with contextlib.AsyncExitStack() as stack:
            granted = await stack.enter_async_context(
                self._registered.granted(lowlevel, self._device, starts, self._writing)
            )
            if granted and (places := granted.locate(starts, runs)):
                grant = granted.grant
            else:
                device = common_device(set(map(device_at, starts.tolist())) or {HOST}, ())
                grant, places = await grant_pieces(
                    stack, lowlevel, starts, runs, device, writing=self._writing
                )
            self._tensors, self._offsets = places
            yield grant

    def takes(self, row: int, nbytes: int) -> bool:
        return self._takes_smaller and nbytes < int(self.sizes[row])

    def plan(self, rows: Array) -> Plan:
        return self.fronts(rows, self.sizes[rows])

    def fronts(self, rows: Array, sizes: Array) -> Plan:
        firsts = self._bounds[rows]
        counts = self._bounds[rows + 1] - firsts
        pieces = numpy.arange(counts.sum()) + (firsts - _totals(counts)[:-1]).repeat(counts)
        left = (self._before[firsts] + sizes).repeat(counts) - self._before[pieces]
        pieces, left = pieces[left > 0], left[left > 0]
        columns = self._tensors[pieces], self._offsets[pieces], numpy.minimum(self._runs[pieces], left)
        unstrided: Iterator[Iterable[Any]] = map(itertools.repeat, (0, 0, ()))
        pattern = Pattern(zip(*(column.tolist() for column in columns), *unstrided, strict=False), 1)
        return Plan().add(pattern, FIRST_BLOCK)


def check_destinations(batches: list[tuple[list[bytes], Any]]) -> list[tuple[list[bytes], Any]]:
    """Take keys with their `Addresses`. Only a key named twice, with the same buffers, may land on itself."""
    if len(batches) > 1 or any(overlap(into._starts, into._runs) for _, into in batches):
        numbers: dict[bytes, int] = {}
        pieces = []
        for names, into in batches:
            # A number for each piece's source: its key, and its place among that key's pieces.
            keys = numpy.array([numbers.setdefault(name, len(numbers)) for name in names])
            firsts = (keys * MAX_PIECES - into._bounds[:-1]).repeat(numpy.diff(into._bounds))
            pieces.append((firsts + numpy.arange(len(firsts)), into._starts, into._runs))
        check_apart(*map(numpy.concatenate, zip(*pieces, strict=True)))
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
