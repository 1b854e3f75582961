"""The buffers that a store's caller has registered by address."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

import numpy

from ..._util.tasks import Tasks
from ...engine.lowlevel import AddressMap, LowLevel
from ...errors import InvalidArgumentError
from ...memory.access import is_writable
from ...memory.devices import Device, device_at
from ...memory.keepalive import keep_alive
from .grants import Granted, grant_ranges
from .ranges import BEYOND_ANY_ADDRESS, BEYOND_ANY_SIZE, Column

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
        self._devices: list[Device] = []  # It only grows.
        # A column for each buffer, in order: its start, its end and its device's number. The first is empty.
        # A change replaces the array, so that any thread may read it.
        self._table: Column = numpy.zeros((3, 1), numpy.int64)

    def devices_of(self, starts: Column) -> tuple[list[Device], Column]:
        """Some devices, and the number among them of each piece's. Any thread may call."""
        lows, highs, numbers = self._table
        at = lows.searchsorted(starts, "right") - 1
        found, known = numbers[at], {device: number for number, device in enumerate(self._devices[:])}
        if len(outside := (starts >= highs[at]).nonzero()[0]):
            devices = map(device_at, starts[outside].tolist())
            found[outside] = [known.setdefault(device, len(known)) for device in devices]
        return list(known), found

    async def add(self, address: int, nbytes: int) -> None:
        if not (0 < address < BEYOND_ANY_ADDRESS and 0 < nbytes < BEYOND_ANY_SIZE):
            raise InvalidArgumentError(f"{nbytes:,} bytes at {address:#x} cannot be a buffer")
        if self._buffers.overlaps(address, nbytes):
            raise InvalidArgumentError(f"the buffer at {address:#x} overlaps one that is registered")
        device, end = device_at(address), address + nbytes
        writable = not device.on_host or is_writable([(address, 0, nbytes)])
        self._buffers.add(
            address, nbytes, _Buffer(address, end, device, writable, keep_alive(None, address, end))
        )
        if device not in self._devices:
            self._devices.append(device)
        column = address, end, self._devices.index(device)
        self._table = numpy.insert(self._table, self._table[0].searchsorted(address), column, axis=1)
        self._end_generation()

    async def remove(self, address: int) -> None:
        """It returns once the calls that began while the buffer was registered have ended."""
        if not (0 < address < BEYOND_ANY_ADDRESS and self._buffers.pop(address)):
            raise InvalidArgumentError(f"no registered buffer starts at {address:#x}")
        self._table = self._table[:, self._table[0] != address]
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
