"""The devices whose memory an engine has registered."""

from collections.abc import Iterable

from .._native import open_device
from .._util.log import log
from ..errors import KVFlowError
from ..memory.devices import Device, check_on
from .operations import Operations
from .settings import Settings

_MAX_RECALL = 3


class Devices:
    def __init__(self, operations: Operations, settings: Settings, opened: set[Device]) -> None:
        self._operations = operations
        self._settings = settings
        self._opened = opened

    def open(self, device: Device, extents: Iterable[tuple[int, int, int]] = ()) -> None:
        """Get ready for tensors with these extents, and check that they lie there."""
        if not device.on_host and device not in self._opened:
            open_device(self._operations.core, device, self._settings.staging, self._settings.liveness)
            self._opened.add(device)
        check_on(device, extents)

    async def recall(self) -> None:
        """Give peers a moment to close what they imported, since importers must close before exporters."""
        if self._opened:
            await self._operations.wait([self._operations.core.recall(_MAX_RECALL)])

    async def wind_down(self) -> None:
        """Wait for vendors' slow calls here, and not in the core's `close`, which blocks the loop."""
        if self._opened:
            await self._operations.wait([self._operations.core.wind_down()])

    def failed(self, _: int, __: int, ___: bytes, why: KVFlowError | None) -> None:
        log.error("engine %r has failed: %s", self._settings.name, why)

    def warned(self, _: int, __: int, ___: bytes, what: KVFlowError | None) -> None:
        log.warning("in engine %r, %s", self._settings.name, what)
