"""This process's memory, registered by address."""

import contextlib
import itertools
import mmap
import re
import threading
from collections.abc import Sequence

import numpy

from ...blocking import Engine
from ...blocking.threaded import unwrap
from ...engine.lowlevel import LowLevel, fenced
from ...errors import CapacityError, InvalidArgumentError, KVFlowError, NotFoundError
from ...memory.access import check_access, is_writable
from ...memory.devices import Device, device_at
from ...memory.handles import Region
from ...memory.pointer import Pointer
from .batch import Column, column, columns
from .ranges import NOWHERE, Ranges, joined
from .streams import QueuedWork
from .table import Located, Placed, Table

_NAME = re.compile(r"(0x[0-9a-f]+) #\d+")


class OverlapError(InvalidArgumentError):
    """Some of the memory is registered already."""


def placed_by_name(regions: dict[str, Region]) -> list[Placed]:
    """A region's name begins with its address, which is how peers learn it. Others are left out."""
    named = ((_NAME.fullmatch(name), region) for name, region in regions.items())
    placed = (Placed(int(match[1], 16), region) for match, region in named if match)
    return [each for each in placed if each.address + each.region.nbytes < 1 << 63]


def pointer_to(address: int, nbytes: int) -> Pointer:
    """With its device found."""
    if address <= 0 or nbytes <= 0 or address + nbytes >= 1 << 63:
        raise InvalidArgumentError(f"{nbytes} bytes at {address:#x} cannot be memory")
    return Pointer(address, nbytes, device=Pointer(address, nbytes).device)


def pointer_device(pointer: Pointer) -> Device:
    return device_at(pointer.address, pointer.device)


def check_host(address: int, nbytes: int, *, writing: bool = True) -> None:
    if nbytes and (device := pointer_to(address, nbytes).device) != "cpu":
        raise InvalidArgumentError(f"{address:#x} lies on {device}, not in host memory")
    check_access([(address, 0, nbytes)], writing=writing)


def _access_to(pointer: Pointer) -> str:
    """The originals take read-only memory, such as a mapped file of weights, as a source."""
    on_device = pointer.device != "cpu"
    return "rw" if on_device or is_writable([(pointer.address, 0, pointer.shape[0])]) else "r"


class Memory:
    """What peers may read and write. Any thread may call."""

    def __init__(self, engine: Engine, *, may_overlap: bool) -> None:
        self._engine = engine
        self._may_overlap = may_overlap
        self._lock = threading.RLock()
        self._regions: dict[int, list[Region]] = {}
        self._allocated: dict[int, object] = {}
        self._table: Table | None = None
        self._serials = itertools.count()

    def ranges(self) -> list[tuple[int, int]]:
        """The address and the size of each registration."""
        with self._lock:
            return [(address, each.nbytes) for address, regions in self._regions.items() for each in regions]

    def register(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        """All of them or none, once the current stream has done its work."""
        ranges = list(zip(*(each.tolist() for each in columns(addresses, sizes)), strict=True))
        pointers = list(itertools.starmap(pointer_to, ranges))
        buffers = [(pointer.address, pointer, _access_to(pointer)) for pointer in pointers]
        # Or the kernel that zeroes a new tensor could land on top of a peer's first write.
        if queued := QueuedWork(map(pointer_device, pointers)):
            inner, runner = unwrap(self._engine)
            lowlevel = LowLevel(inner)
            runner.run(queued.wait(lowlevel, lowlevel.timeout()))
        with self._lock:
            if not self._may_overlap:
                _check_apart(self.ranges() + ranges)
            self._add(buffers)

    def allocate(self, nbytes: int) -> int:
        """Registered host memory, which lasts until `free`."""
        try:
            buffer = numpy.zeros(max(nbytes, 1), numpy.uint8)
        except (MemoryError, ValueError):
            raise CapacityError(f"cannot allocate {nbytes:,} bytes") from None
        address: int = buffer.ctypes.data
        with self._lock:
            self._add([(address, buffer, "rw")])
            self._allocated[address] = buffer
        return address

    def free(self, address: int) -> None:
        if (buffer := self._allocated.pop(address, None)) is None:
            raise NotFoundError(f"no buffer was allocated at {address:#x}")
        with contextlib.suppress(NotFoundError):  # The caller may have unregistered it.
            self.unregister([address])
        del buffer  # Only now can no transfer touch it.

    def unregister(self, addresses: Sequence[int]) -> None:
        """Returns once no transfer touches them. An unknown address does not hold up the others."""
        with self._lock:
            found = {address: self._regions.pop(address, []) for address in column(addresses).tolist()}
            self._table = None
        regions = list(itertools.chain(*found.values()))
        fenced(lambda: list(map(self._engine.unregister, regions)), lambda: self._discard(regions))
        if unknown := [address for address, regions in found.items() if not regions]:
            raise NotFoundError(f"no memory is registered at {unknown[0]:#x}")

    def table(self) -> Table:
        if (table := self._table) is None:
            with self._lock:
                placed = (Placed(at, each) for at, regions in self._regions.items() for each in regions)
                table = self._table = Table(placed)
        return table

    def _add(self, buffers: Sequence[tuple[int, object, str]]) -> None:
        added: list[Placed] = []

        def add() -> None:
            for address, buffer, access in buffers:
                name = f"{address:#x} #{next(self._serials)}"
                added.append(Placed(address, self._engine.register_region(name, buffer, access=access)))

        fenced(add, lambda: self._discard([region for _, region in added]))
        for address, region in added:
            self._regions.setdefault(address, []).append(region)
        self._table = None

    def _discard(self, regions: Sequence[Region]) -> None:
        """After a failure or Ctrl-C, peers must not reach memory that the caller has no way to unregister."""
        for region in regions:
            with contextlib.suppress(KVFlowError):
                self._engine.unregister(region)


def locate_own(table: Table, addresses: Column, lengths: Column) -> tuple[Located, list[Pointer]]:
    """Also gives the unregistered memory that is named. Its indexes follow those of the regions."""
    located = table.locate(addresses, lengths)
    if located.which.min(initial=0) != NOWHERE:
        return located, []
    loose = numpy.flatnonzero(located.which == NOWHERE)
    starts, lengths = addresses[loose], lengths[loose]
    if (overruns := table.locate(starts, numpy.ones_like(starts)).which != NOWHERE).any():
        at = overruns.argmax()
        raise InvalidArgumentError(f"{lengths[at]} bytes at {starts[at]:#x} run past their registration")
    if ((ends := starts + lengths) <= starts).any():
        raise InvalidArgumentError("an address or a length is out of range")
    run_starts, run_ends = joined(starts, ends, mmap.PAGESIZE)  # A page in between might not be mapped.
    run_of, located.offsets[loose] = Ranges(run_starts, run_ends).locate(starts, lengths)
    located.which[loose] = len(table.regions) + run_of
    return located, list(map(pointer_to, run_starts.tolist(), (run_ends - run_starts).tolist()))


def _check_apart(ranges: list[tuple[int, int]]) -> None:
    for (first, nbytes), (second, _) in itertools.pairwise(sorted(ranges)):
        if second < first + nbytes:
            raise OverlapError(f"the memory at {second:#x} overlaps the {nbytes} bytes at {first:#x}")
