"""Tries each Ascend NPU, in another process, since a vendor's library may hang or crash."""

import ctypes
import secrets
from importlib import import_module
from pathlib import Path

import numpy as np

import kvflow
from kvflow._util.time import deadline
from kvflow.cli.harness.process import Process

from .finding import Finding

_NBYTES = 1 << 20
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
        acl = ctypes.CDLL("libascendcl.so")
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
    return [await _try(acl, index) for index in range(count.value)]


async def _try(acl: ctypes.CDLL, index: int) -> Finding:
    device, address = f"npu:{index}", ctypes.c_void_p()
    if code := acl.aclrtSetDevice(index):
        return Finding(device, "no", f"opening it failed with ACL error {code}", [_DRIVER])
    if code := acl.aclrtMalloc(ctypes.byref(address), ctypes.c_size_t(_NBYTES), 0):
        return Finding(device, "no", f"allocating 1 MiB failed with ACL error {code}", [_DRIVER])
    memory = np.zeros((2, _NBYTES), "uint8")
    memory[0] = np.frombuffer(secrets.token_bytes(_NBYTES), "uint8")
    try:
        async with kvflow.Engine(transports=["tcp"]) as engine:
            host = engine.register_cache("host", [memory])
            there = engine.register_cache("npu", [kvflow.Pointer(address.value or 0, (1, _NBYTES))])
            await engine.copy_blocks(host, there, [0], [0])
            await engine.copy_blocks(there, host, [0], [1])
    except kvflow.KVFlowError as error:
        return Finding(device, "no", str(error), [_DRIVER])
    finally:
        acl.aclrtFree(address)
    if not np.array_equal(memory[0], memory[1]):
        return Finding(device, "no", "wrong bytes came back")
    return Finding(device, "ok", "a block went to the device and back")
