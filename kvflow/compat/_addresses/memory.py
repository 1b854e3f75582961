"""This process's memory, registered by address."""

import contextlib
import itertools
import threading
from collections.abc import Sequence

import numpy

from ...blocking import Engine
from ...blocking.threaded import unwrap
from ...engine.lowlevel import AddressMap, LowLevel, address_lists, fenced
from ...errors import CapacityError, InvalidArgumentError, KVFlowError, NotFoundError
from ...memory.access import check_access, is_writable
from ...memory.devices import device_at
from ...memory.handles import Region
from ...memory.pointer import Pointer
from .streams import QueuedWork


class OverlapError(InvalidArgumentError):
    """Some of the memory is registered already."""


def unsigned(value: int) -> int:
    """What is no C `unsigned long` raises TypeError, as in the originals."""
    return address_lists([value])[0][0]


def pointer_to(address: int, nbytes: int) -> Pointer:
    """The result names its device, so that the vendors' runtimes are asked only once."""
    if address <= 0 or nbytes <= 0 or address + nbytes >= 1 << 63:
        raise InvalidArgumentError(f"{nbytes} bytes at {address:#x} cannot be memory")
    return Pointer(address, nbytes, device=Pointer(address, nbytes).device)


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
        self.regions = AddressMap()  # Transfers read it without the lock.
        self._allocated: dict[int, object] = {}
        self._serials = itertools.count()

    def register(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        """All of them or none, once the current stream has done its work."""
        pointers = list(map(pointer_to, *address_lists(addresses, sizes)))
        buffers = [(pointer.address, pointer, _access_to(pointer)) for pointer in pointers]
        # Or the kernel that zeroes a new tensor could land on top of a peer's first write.
        if queued := QueuedWork(device_at(pointer.address, pointer.device) for pointer in pointers):
            inner, runner = unwrap(self._engine)
            lowlevel = LowLevel(inner)
            runner.run(queued.wait(lowlevel, lowlevel.timeout()))
        with self._lock:
            if not self._may_overlap:
                self._check_apart(pointers)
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
            found = {address: self.regions.pop(address) for address in set(address_lists(addresses)[0])}
        regions = list(itertools.chain(*found.values()))
        fenced(lambda: list(map(self._engine.unregister, regions)), lambda: self._discard(regions))
        if unknown := [address for address, regions in found.items() if not regions]:
            raise NotFoundError(f"no memory is registered at {unknown[0]:#x}")

    def _check_apart(self, pointers: Sequence[Pointer]) -> None:
        earlier = AddressMap()
        for pointer in pointers:
            address, (nbytes,) = pointer.address, pointer.shape
            if self.regions.overlaps(address, nbytes) or earlier.overlaps(address, nbytes):
                raise OverlapError(f"the {nbytes} bytes at {address:#x} overlap another registration")
            earlier.add(address, nbytes, None)

    def _add(self, buffers: Sequence[tuple[int, object, str]]) -> None:
        added: list[tuple[int, Region]] = []

        def add() -> None:
            for address, buffer, access in buffers:
                name = f"{address:#x} #{next(self._serials)}"
                added.append((address, self._engine.register_region(name, buffer, access=access)))

        fenced(add, lambda: self._discard([region for _, region in added]))
        for address, region in added:
            self.regions.add(address, region.nbytes, region)

    def _discard(self, regions: Sequence[Region]) -> None:
        """After a failure or Ctrl-C, peers must not reach memory that the caller has no way to unregister."""
        for region in regions:
            with contextlib.suppress(KVFlowError):
                self._engine.unregister(region)
