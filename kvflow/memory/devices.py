"""Where memory lies, and what kvflow asks of each kind of accelerator in Python."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, Protocol

from .._native import locate
from ..errors import DeviceError, InvalidArgumentError
from . import ascend, cuda
from .dtypes import DType


class Device(NamedTuple):
    """Mirrors `Device` in _native/core/memory.h. Host memory with a kind is pinned by that kind's runtime."""

    kind: str = ""
    index: int = -1  # type: ignore[assignment]  # It hides `tuple.index`.

    @property
    def on_host(self) -> bool:
        return self.index < 0

    def __str__(self) -> str:
        return "cpu" if self.on_host else f"{self.kind}:{self.index}"


HOST = Device()


class Producer(NamedTuple):
    """The library behind an array, which may have work on it queued on a stream of its own."""

    device: Device
    # Called with the handle of a call's stream. It makes that wait, or gives another stream to wait for.
    order_before: Callable[[int], int | None]


class Accelerator(Protocol):
    """A module that knows one kind of device's torch extension. Its native half is a `DeviceRuntime`."""

    DESCRIPTION: str
    # If not, memory that its runtime does not know is taken to lie where its owner says.
    LOCATES_EVERY_ADDRESS: bool

    def is_started(self) -> bool:
        """Whether this process may have streams of this kind. Asking starts nothing."""

    def on_default_stream(self, index: int) -> bool:
        """Whether this thread has chosen no stream of its own. Asking waits for nothing."""

    def stream_handle(self, index: int, stream: Any) -> int | None:
        """The vendor's handle for `stream`, or for the current stream if that is None.

        0 is a stream. The result is None if there is nothing to wait for.
        """

    def opaque_blocks(self, tensor: Any, dtype: DType) -> tuple[tuple[int, int], DType] | None:
        """None if a torch tensor's strides describe its bytes.

        Otherwise, the shape of its blocks as bytes, and a dtype that names its format and shape.
        """


# By torch's name for the type of device.
ACCELERATORS: dict[str, Accelerator] = {"npu": ascend, "cuda": cuda}


def unsupported(device: object) -> DeviceError:
    kinds = " and ".join(accelerator.DESCRIPTION for accelerator in ACCELERATORS.values())
    return DeviceError(f"memory on device {device} is not supported; kvflow moves host, {kinds} memory")


def device_at(address: int, name: str | None = None) -> Device:
    """Check a device's name, and ask the vendors' runtimes for what it leaves open."""
    if name == "cpu":
        return HOST
    if name is None:
        try:
            return _located(address)
        except DeviceError as error:
            raise DeviceError(f"{error}; say where it lies with device=") from None
    found = re.fullmatch(r"(\w+)(?::(\d{1,4}))?", name)
    if not found or found[1] not in ACCELERATORS:
        raise unsupported(name)
    return Device(found[1], max(_located(address).index, 0) if found[2] is None else int(found[2]))


def common_device(devices: Collection[Device], addresses: Iterable[int]) -> Device:
    """Where tensors lie together. Host memory is pinned only if one runtime has pinned all of it."""
    if len(names := sorted(set(map(str, devices)))) > 1:
        raise InvalidArgumentError(f"the tensors must lie on one device, not on {' and '.join(names)}")
    if not (device := max(devices)).on_host:
        return device
    located = map(_located, addresses)
    try:
        first = next(located, HOST)
        return first if first.kind and first.on_host and all(each == first for each in located) else HOST
    except DeviceError:
        return HOST


def check_on(device: Device, extents: Iterable[tuple[int, int, int]]) -> None:
    """Refuse tensors whose first or last byte is not on `device`, which must have been opened."""
    if device.on_host or not ACCELERATORS[device.kind].LOCATES_EVERY_ADDRESS:
        return
    for address, low, high in extents:
        for byte in (address + low, address + high - 1) if low < high else ():
            if (found := _located(byte)) != device:
                where = "is no device's memory" if found.on_host else f"lies on {found}"
                tensor = f"the {high - low:,} bytes at {address + low:#x}"
                raise InvalidArgumentError(f"{tensor} are not all on {device}: {byte:#x} {where}")


def _located(address: int) -> Device:
    return Device(*found) if (found := locate(address)) else HOST
