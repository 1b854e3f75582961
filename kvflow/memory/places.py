"""Where memory lies: on an NPU, by its number, or on the host."""

import re

from .._native import place_of
from ..errors import DeviceError

# Mirrors `Place` in _native/core/memory.h.
ORDINARY, PINNED = -1, -2


def unsupported(device: object) -> DeviceError:
    return DeviceError(f"memory on device {device} is not supported; kvflow moves host and Ascend NPU memory")


def named(place: int) -> str:
    return "cpu" if place < 0 else f"npu:{place}"


def place_for(address: int, device: str | None) -> int:
    """Check a device's name, and ask ACL for what it leaves open."""
    if device == "cpu":
        try:
            return min(place_of(address), ORDINARY)
        except DeviceError:
            return ORDINARY
    if device is None:
        try:
            return place_of(address)
        except DeviceError as error:
            raise DeviceError(f"{error}; say where it lies with device=") from None
    found = re.fullmatch(r"npu(?::(\d{1,4}))?", device)
    if not found:
        raise unsupported(device)
    return max(place_of(address), 0) if found[1] is None else int(found[1])
