"""The two ends of `kvflow bench`, with more kinds of memory, and evidence of the path that bytes took."""

from importlib import import_module
from typing import Any, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

import kvflow
from kvflow.cli.bench import ends
from kvflow.cli.harness.engine import EngineWorker
from kvflow.cli.harness.mirror import Mirror
from kvflow.cli.harness.pool import ordinary_memory
from kvflow.cli.notices import Notices
from kvflow.cli.qualify.survey import Survey, lacking_transports, survey
from kvflow.cli.qualify.worker import QualifyingWorker
from kvflow.control.address import Address
from kvflow.engine.settings import TRANSPORTS


class Evidence(TypedDict):
    """Of the path that is being tried."""

    carriers: list[str]
    # A transfer names one transport even if a part of it fell back, and IPC's fallback is "local" too.
    # But a source counts every byte that it copies from its device into host memory.
    packed_nbytes: int


def _pinned_memory(nbytes: int) -> NDArray[np.uint8]:
    torch = import_module("torch")
    memory: NDArray[np.uint8] = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True).numpy()
    return memory


_ALLOCATORS = {"device": ordinary_memory, "shared": ends.shared_memory, "pinned": _pinned_memory}


class Initiator(ends.Initiator):
    def __init__(self, device: str, trust: dict[str, Any]) -> None:
        super().__init__(device, trust)
        self.notices = Notices().take

    async def survey(self) -> Survey:
        return await survey(self._device)

    def has_expandable_segments(self) -> bool:
        """torch_npu takes ordinary segments where the driver has no others. True if it cannot be asked."""
        segments = getattr(import_module("torch").npu, "memory_snapshot", None)
        return segments is None or any(segment.get("is_expandable", True) for segment in segments())

    async def hold(self, fields: list[Any], transports: list[str]) -> None:
        worker = self._worker = QualifyingWorker(await self._new_pool(fields, ordinary_memory))
        engine = kvflow.Engine(transports=transports, timeout=ends.TIMEOUT, **self._trust)
        worker.register(await self._held.enter_async_context(engine), self._device)

    async def dial(self, address: Address, wait: float) -> str:
        """Gives the link's transport."""
        peer = await self._holding().engine.link(address, timeout=wait)
        await self._holding().use_peer(peer, peer.transport)
        return peer.transport

    def evidence(self) -> Evidence:
        return Evidence(carriers=sorted(self.carriers), packed_nbytes=self.engine.stats()["packed_nbytes"])


class Target(ends.Target):
    COMMANDS = (
        "hello",
        "survey",
        "require",
        "hold",
        "fill",
        "verify",
        "evidence",
        "notices",
        "release",
        "leave",
    )
    program = "qualify"

    def __init__(self, device: str, trust: dict[str, Any]) -> None:
        super().__init__(device, trust)
        self.notices = Notices().take

    @classmethod
    def after(cls, device: str, trust: dict[str, Any]) -> Self:
        """On the next NPU, as in a deployment. With only one, both ends share it."""
        Mirror(np.zeros(8, np.uint8), device)  # It imports torch_npu, or says why it cannot.
        index = (int(device.removeprefix("npu:")) + 1) % import_module("torch").npu.device_count()
        return cls(f"npu:{index}", trust)

    async def listen(self, address: Address) -> Address:
        """HIXL's ports open only when a peer that has linked asks for a transfer over it."""
        lacks = await lacking_transports()
        self._trust = self._trust | {"transports": [name for name in TRANSPORTS if name not in lacks]}
        return await super().listen(address)

    async def survey(self) -> Survey:
        return await survey(self._device)

    async def hold(self, fields: list[Any], memory: str) -> None:
        self._worker = EngineWorker(await self._new_pool(fields, _ALLOCATORS[memory]))
        self._register(self._device if memory == "device" else "cpu")
        self._packed_before = self.engine.stats()["packed_nbytes"]

    def evidence(self) -> Evidence:
        return Evidence(carriers=[], packed_nbytes=self.engine.stats()["packed_nbytes"] - self._packed_before)

    def leave(self) -> None:
        self.finished = True
