"""Waiting for the work that the caller has queued on devices."""

from collections.abc import Iterable

from ...engine.ordering import gates_on
from ...engine.parts import Parts
from ...memory.places import acl_is_loaded


class Marks:
    """Where streams stand now. Made on the caller's thread, whose current streams count."""

    def __init__(self, places: Iterable[int], stream: int | None = None, device: int = 0) -> None:
        """`places` are where the memory lies. `stream` is on `device`, unless the memory is on another."""
        self._devices = sorted({place for place in places if place >= 0}, key=lambda npu: npu != device)
        if stream and not self._devices and acl_is_loaded():
            self._devices = [device]  # The stream may be copying to or from this host memory.
        self._gates = gates_on(self._devices, stream) if self._devices else ()

    def __bool__(self) -> bool:
        return bool(self._gates)

    async def passed(self, parts: Parts, timeout: float) -> float:
        """Gives the time that is left."""
        for device in self._devices:  # Only an open device can be waited for, and it may hold no region.
            parts.devices.use(device)
        return await parts.operations.pass_gates(self._gates, timeout)
