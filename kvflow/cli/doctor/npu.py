"""Tries each Ascend NPU."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import kvflow
from kvflow.cli.notices import Notices

from . import devices
from .finding import Finding

LIBRARY = "libascendcl.so"
_DRIVER = "check the driver with `npu-smi info`, and that this user may open /dev/davinci*"


async def examine() -> list[Finding]:
    return await devices.in_another_process(__name__, "npu", _DRIVER)


async def _examine() -> list[Finding]:
    try:
        acl = ctypes.CDLL(LIBRARY)
    except OSError as error:
        advice = "install CANN, and source its set_env.sh"
        return [devices.without_library("npu", LIBRARY, error, "davinci", advice)]
    count, code = ctypes.c_uint32(), acl.aclInit(None)
    if code := code or acl.aclrtGetDeviceCount(ctypes.byref(count)):
        return [Finding("npu", "no", f"starting ACL failed with error {code}", [_DRIVER])]
    if not count.value:
        return [Finding("npu", "no", "ACL sees no device", [_DRIVER])]
    names, notices = [f"npu:{index}" for index in range(count.value)], Notices()
    return [await devices.round_trip(name, partial(allocated, acl, name), notices, _DRIVER) for name in names]


@contextmanager
def allocated(acl: ctypes.CDLL, device: str) -> Iterator[int]:
    """The address of `NBYTES` on it, allocated without torch. ACL must have been started."""
    address = ctypes.c_void_p()
    if code := acl.aclrtSetDevice(int(device.removeprefix("npu:"))):
        raise kvflow.DeviceError(f"opening it failed with ACL error {code}")
    if code := acl.aclrtMalloc(ctypes.byref(address), ctypes.c_size_t(devices.NBYTES), 0):
        raise kvflow.DeviceError(f"allocating 1 MiB failed with ACL error {code}")
    try:
        yield address.value or 0
    finally:
        acl.aclrtFree(address)
