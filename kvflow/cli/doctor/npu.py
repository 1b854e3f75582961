"""Tries each Ascend NPU, in another process, since a vendor's library may hang or crash."""

import ctypes
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np

import kvflow
from kvflow._util.time import deadline
from kvflow.cli.harness.process import Process

from .finding import Finding

LIBRARY = "libascendcl.so"
NBYTES = 1 << 20
_TIMEOUT = 120
_DRIVER = "check the driver with `npu-smi info`, and that this user may open /dev/davinci*"


async def examine() -> list[Finding]:
    try:
        async with deadline(_TIMEOUT, lambda: "trying it"):
            with Process(import_module, __name__) as this_module:
                this_module.send("_examine")
                findings: list[Finding] = await this_module.async_reply()
    except kvflow.KVFlowError as error:
        return [Finding("npu", "no", str(error), [_DRIVER])]
    return findings


async def _examine() -> list[Finding]:
    try:
        acl = ctypes.CDLL(LIBRARY)
    except OSError as error:
        present = any(Path("/dev").glob("davinci[0-9]*"))
        advice = "install CANN, and source its set_env.sh"
        note = advice if present else f"there is no /dev/davinci* either; on a host with NPUs, {advice}"
        return [Finding("npu", "no", f"libascendcl is missing ({error})", [note])]
    count, code = ctypes.c_uint32(), acl.aclInit(None)
    if code := code or acl.aclrtGetDeviceCount(ctypes.byref(count)):
        return [Finding("npu", "no", f"starting ACL failed with error {code}", [_DRIVER])]
    if not count.value:
        return [Finding("npu", "no", "ACL sees no device", [_DRIVER])]
    return [await _try(acl, f"npu:{index}") for index in range(count.value)]


@contextmanager
def block_on(acl: ctypes.CDLL, device: str) -> Iterator[kvflow.Pointer]:
    """A cache's tensor with one block of `NBYTES`, made without torch. ACL must have been started."""
    address = ctypes.c_void_p()
    if code := acl.aclrtSetDevice(int(device.removeprefix("npu:"))):
        raise kvflow.DeviceError(f"opening it failed with ACL error {code}")
    if code := acl.aclrtMalloc(ctypes.byref(address), ctypes.c_size_t(NBYTES), 0):
        raise kvflow.DeviceError(f"allocating 1 MiB failed with ACL error {code}")
    try:
        yield kvflow.Pointer(address.value or 0, (1, NBYTES))
    finally:
        acl.aclrtFree(address)


async def _try(acl: ctypes.CDLL, device: str) -> Finding:
    memory = np.zeros((2, NBYTES), "uint8")
    memory[0] = np.frombuffer(secrets.token_bytes(NBYTES), "uint8")
    try:
        with block_on(acl, device) as block:
            async with kvflow.Engine(transports=["tcp"]) as engine:
                host, there = engine.register_cache("host", [memory]), engine.register_cache("npu", [block])
                await engine.copy_blocks(host, there, [0], [0])
                await engine.copy_blocks(there, host, [0], [1])
    except kvflow.KVFlowError as error:
        return Finding(device, "no", str(error), [_DRIVER])
    if not np.array_equal(memory[0], memory[1]):
        return Finding(device, "no", "wrong bytes came back")
    return Finding(device, "ok", "a block went to the device and back")
