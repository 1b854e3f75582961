"""Tries each NVIDIA GPU, and says whether processes may read each other's GPU memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import kvflow
from kvflow.cli.harness import gpu
from kvflow.cli.notices import Notices
from kvflow.memory.cuda import IPC_VARIABLE, ipc_kinds

from . import devices
from .finding import Finding

_DRIVER = "check the driver with `nvidia-smi`, and that this user may open /dev/nvidia*"
_IPC_KINDS = {"legacy": "plain allocations", "vmm": "mapped memory, such as torch's expandable segments"}


async def examine() -> list[Finding]:
    findings = await devices.in_another_process(__name__, "cuda", _DRIVER)
    return [*findings, _ipc()] if any(each.works for each in findings) else findings


async def _examine() -> list[Finding]:
    try:
        gpu.library()
    except kvflow.DeviceError as error:
        advice = "install NVIDIA's driver, or start the container with NVIDIA's runtime"
        return [devices.without_library("cuda", gpu.LIBRARY, error.__cause__ or error, "nvidia", advice)]
    if not (count := gpu.count()):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        why = "" if visible is None else f"; CUDA_VISIBLE_DEVICES is {visible!r}"
        return [Finding("cuda", "n/a", f"{gpu.LIBRARY} sees no GPU{why}")]
    notices = Notices()
    return [await _try(f"cuda:{index}", notices) for index in range(count)]


async def _try(device: str, notices: Notices) -> Finding:
    card = gpu.Gpu(device)
    finding = await devices.round_trip(device, partial(_allocated, card), notices, _DRIVER)
    return finding._replace(text=f"{card.name}: {finding.text}")


@contextmanager
def _allocated(card: gpu.Gpu) -> Iterator[int]:
    allocation = gpu.Allocation(card, devices.NBYTES)
    try:
        yield allocation.address
    finally:
        allocation.free()


def _ipc() -> Finding:
    """The engine has already refused a value that it does not know."""
    if not (kinds := [kind for kind in _IPC_KINDS if kind in ipc_kinds()]):
        note = (
            f"{IPC_VARIABLE}=legacy,vmm turns it on in the process that reads; it has not been shown that a "
            "reader on another GPU survives the exporter's death"
        )
        return Finding("cuda ipc", "limited", "off: GPU memory is staged between processes", [note])
    notes = [f"not {kind}, so kvflow stages {what}" for kind, what in _IPC_KINDS.items() if kind not in kinds]
    return Finding.working(
        "cuda ipc", f"on for {' and '.join(kinds)}, by {IPC_VARIABLE}; it was not tried", notes
    )
