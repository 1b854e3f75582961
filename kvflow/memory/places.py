"""Where memory lies: on an NPU, by its number, or on the host."""

import ctypes
import os
import re
from collections.abc import Collection, Iterable

from .._native import place_of
from ..errors import DeviceError, InvalidArgumentError

# Mirrors `Place` in _native/core/memory.h.
ORDINARY, PINNED = -1, -2


def unsupported(device: object) -> DeviceError:
    return DeviceError(f"memory on device {device} is not supported; kvflow moves host and Ascend NPU memory")


def named(place: int) -> str:
    return "cpu" if place < 0 else f"npu:{place}"


def acl_is_loaded() -> bool:
    try:
        ctypes.CDLL("libascendcl.so", os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def place_for(address: int, device: str | None) -> int:
    """Check a device's name, and ask ACL for what it leaves open."""
    if device == "cpu":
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


def common_place(places: Collection[int], addresses: Iterable[int]) -> int:
    """Where tensors lie together. Host memory is pinned only if all of it is."""
    if len(names := sorted(set(map(named, places)))) > 1:
        raise InvalidArgumentError(f"the tensors must lie on one device, not on {' and '.join(names)}")
    if (place := max(places)) >= 0:
        return place
    try:
        return PINNED if all(place_of(address) == PINNED for address in addresses) else ORDINARY
    except DeviceError:
        return ORDINARY
