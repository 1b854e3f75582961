"""What the trials of every kind of device share."""

import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path

import numpy as np

import kvflow
from kvflow._util.time import deadline
from kvflow.cli.harness.process import Process
from kvflow.cli.notices import Notices

from .finding import Finding

NBYTES = 1 << 20
_BLOCKS = 16
_TIMEOUT = 120
_NODES = Path("/dev")


async def in_another_process(module: str, kind: str, advice: str) -> list[Finding]:
    """Gives what that module's `_examine` finds. A vendor's library may hang or crash."""
    try:
        async with deadline(_TIMEOUT, lambda: "trying it"):
            with Process(import_module, module) as there:
                there.send("_examine")
                findings: list[Finding] = await there.async_reply()
    except kvflow.KVFlowError as error:
        return [Finding(kind, "no", str(error), [advice])]
    return findings


def without_library(kind: str, library: str, error: BaseException, node: str, advice: str) -> Finding:
    """It is a fault only on a host that has such a device. `node` is the start of their names in /dev."""
    if any(_NODES.glob(f"{node}[0-9]*")):
        return Finding(kind, "no", f"{library} is missing ({error})", [advice])
    return Finding(kind, "n/a", f"this host has no {library} and no /dev/{node}*")


async def round_trip(
    device: str, allocate: Callable[[], AbstractContextManager[int]], notices: Notices, advice: str
) -> Finding:
    """`allocate` gives the address of `NBYTES` on the device. The engine's warnings become notes."""
    sent, received = np.zeros((2, _BLOCKS, NBYTES // _BLOCKS), "uint8")
    sent[:] = np.frombuffer(secrets.token_bytes(NBYTES), "uint8").reshape(sent.shape)
    # Neighbours would merge into one plain copy, and leave untried the way that paged blocks take.
    in_order = list(range(_BLOCKS))
    scattered = in_order[::-1]
    try:
        with allocate() as address:
            async with kvflow.Engine(transports=["tcp"]) as engine:
                source = engine.register_cache("sent", [sent])
                sink = engine.register_cache("received", [received])
                there = engine.register_cache("device", [kvflow.Pointer(address, sent.shape, device=device)])
                await engine.copy_blocks(source, there, in_order, scattered)
                await engine.copy_blocks(there, sink, scattered, in_order)
    except kvflow.KVFlowError as error:
        notes = [advice] if isinstance(error, kvflow.DeviceError) else []
        return Finding(device, "no", str(error), notes + notices.take())
    if not np.array_equal(sent, received):
        return Finding(device, "no", "wrong bytes came back", notices.take())
    return Finding.working(device, "blocks went to the device and back", notices.take())
