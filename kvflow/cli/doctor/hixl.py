"""Tries the hixl transport between two other processes, since a vendor's library may hang or crash."""

import ctypes
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import kvflow
from kvflow._util.time import deadline
from kvflow.cli.harness.process import Process
from kvflow.cli.notices import Notices

from .devices import NBYTES
from .finding import Finding
from .npu import LIBRARY, allocated

_TIMEOUT = 120
_HCCN = Path("/etc/hccn.conf")
_VERSIONS = "it needs CANN 9.1 and driver 25.5, or later"
_NETWORK = "check the NPUs' addresses and ports with `hccn_tool`"
# By the words of the step that failed.
_ADVICE = {
    "allocating HIXL's buffers": ["its buffers need free device memory, in huge pages; see `npu-smi info`"],
    "starting at": [_VERSIONS, "of the A2 machines, the vendor lists only the 800I A2 and the A200I A2 Box"],
    "registering a buffer": [_VERSIONS],
    "connecting to": [
        f"{_NETWORK}, and that their TLS switches agree",
        "HIXL listens on a free TCP port of each host, which a firewall must let through",
    ],
    "READ": [_NETWORK],
}


async def examine(devices: Sequence[str]) -> Finding:
    """`devices` are the NPUs that work."""
    if not devices:
        return Finding("hixl", "n/a", "it is only for NPU memory")
    near, far = devices[0], devices[:2][-1]
    try:
        async with deadline(_TIMEOUT, lambda: "trying it"):
            failure = await _try(near, far)
    except kvflow.KVFlowError as error:
        failure = str(error).removeprefix("starting the hixl transport: ")
    if failure is None:
        text = f"a block went from {near} to {far} and back; an engine uses it only if it is named"
        return Finding("hixl", "ok", text)
    notes = advice(failure)
    if notes and near == far:
        notes.append("both ends were on one NPU, which HIXL may not allow; try with two")
    return Finding("hixl", "no", failure, notes)


def advice(failure: str) -> list[str]:
    """What to check, if that is the text of a failure of HIXL's."""
    notes = next(([*notes] for words, notes in _ADVICE.items() if words in failure), [])
    if notes and not _HCCN.exists():
        notes.append(f"there is no {_HCCN} here; a container needs the host's, or `hccn_tool`")
    return notes


async def _try(near: str, far: str) -> str | None:
    secret = secrets.token_hex(16)
    with Process(_End, near, secret) as ours, Process(_End, far, secret) as theirs:
        for end in ours, theirs:
            end.send("start")
        await ours.async_reply()
        ours.send("round_trip", await theirs.async_reply())
        carriers = await ours.async_reply()
        notices = []
        for end in theirs, ours:  # The receiver logs the cause, and each end receives once.
            end.send("notices")
            notices += await end.async_reply()
    if notices:
        return str(notices[0])
    return None if carriers == {"hixl"} else f"the bytes went over {' and '.join(sorted(carriers))}"


class _End:
    """HIXL listens at the link's own address, so a link on loopback keeps its unguarded TCP port there."""

    def __init__(self, device: str, secret: str) -> None:
        self.notices = Notices().take
        self._device, self._held = device, ExitStack()
        self._engine = kvflow.Engine(
            listen="127.0.0.1:0", transports=["hixl"], secret=secret, staging="32MiB"
        )

    async def start(self) -> str | None:
        acl = ctypes.CDLL(LIBRARY)
        if code := acl.aclInit(None):
            raise kvflow.DeviceError(f"starting ACL failed with error {code}")
        await self._engine.start()
        block = kvflow.Pointer(self._held.enter_context(allocated(acl, self._device)), (1, NBYTES))
        self._cache = self._engine.register_cache("npu", [block], access="rw")
        return self._engine.address

    async def round_trip(self, address: str) -> set[str]:
        """Gives the transports that carried the block."""
        engine, ours = self._engine, self._cache
        sent, _, received = memory = np.zeros((3, NBYTES), "uint8")
        sent[:] = np.frombuffer(secrets.token_bytes(NBYTES), "uint8")
        host, theirs = (
            engine.register_cache("host", [memory]),
            await (await engine.link(address)).cache("npu"),
        )
        await engine.copy_blocks(host, ours, [0], [0])
        there = await engine.push_blocks(ours, theirs, [0], [0])
        await engine.copy_blocks(host, ours, [1], [0])  # Or a pull that wrote nothing would pass.
        back = await engine.pull_blocks(theirs, ours, [0], [0])
        await engine.copy_blocks(ours, host, [0], [2])
        if not np.array_equal(sent, received):
            raise kvflow.DeviceError("wrong bytes arrived")
        return {there.transport, back.transport}
