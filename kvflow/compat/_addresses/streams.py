"""Waiting for the work that the caller has queued on devices."""

from collections.abc import Iterable

from ...engine.lowlevel import LowLevel, record_events
from ...memory.devices import ACCELERATORS, Device


class QueuedWork:
    """What is on the caller's streams now. Made on the caller's thread, whose current streams count."""

    def __init__(self, devices: Iterable[Device], stream: int | None = None, index: int = 0) -> None:
        """The memory lies on `devices`. `stream` is on device `index`, unless the memory is on another."""
        accelerators = {device for device in devices if not device.on_host}
        self._devices = sorted(accelerators, key=lambda device: (device.index != index, device))
        if stream is not None and not self._devices:
            # The stream may be copying to or from this host memory.
            loaded = [kind for kind, each in ACCELERATORS.items() if each.is_loaded()]
            self._devices = [Device(kind, index) for kind in loaded[:1]]
        self._events = record_events(self._devices, stream)

    def __bool__(self) -> bool:
        return bool(self._events)

    async def wait(self, lowlevel: LowLevel, timeout: float) -> float:
        """Gives the time that is left."""
        return await lowlevel.wait_for_streams(self._events, timeout, self._devices)
