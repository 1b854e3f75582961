"""Waiting for the work that the caller has queued on devices."""

from collections.abc import Iterable

from ...engine.lowlevel import Gates, LowLevel, gates_on
from ...memory.places import acl_is_loaded


class Marks:
    """Where streams stand now. Made on the caller's thread, whose current streams count."""

    def __init__(self, places: Iterable[int], stream: int | None = None, device: int = 0) -> None:
        """`places` are where the memory lies. `stream` is on `device`, unless the memory is on another."""
        self._devices = sorted({place for place in places if place >= 0}, key=lambda npu: npu != device)
        if stream and not self._devices and acl_is_loaded():
            self._devices = [device]  # The stream may be copying to or from this host memory.
        self._gates = gates_on(self._devices, stream) if self._devices else Gates()

    def __bool__(self) -> bool:
        return bool(self._gates)

    async def passed(self, lowlevel: LowLevel, timeout: float) -> float:
        """Gives the time that is left."""
        return await lowlevel.wait_for_streams(self._gates, timeout, self._devices)
