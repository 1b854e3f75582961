"""Waiting for the work that the caller has queued on devices."""

from collections.abc import Iterable

from ...engine.ordering import record_events
from ...engine.parts import Parts
from ...memory.devices import ACCELERATORS, Device


class QueuedWork:
    """What is on the caller's streams now. Made on the caller's thread, whose current streams count."""

    def __init__(self, devices: Iterable[Device], stream: int | None = None, index: int = 0) -> None:
        """The memory lies on `devices`. `stream` is on device `index`, unless the memory is on another."""
        accelerators = {device for device in devices if not device.on_host}
        self._devices = sorted(accelerators, key=lambda device: (device.index != index, device))
        if stream is not None and not self._devices:
            # The stream may be copying to or from this host memory.
            self._devices = [Device(kind, index) for kind, each in ACCELERATORS.items() if each.is_loaded()][
                :1
            ]
        self._events = record_events(self._devices, stream)

    def __bool__(self) -> bool:
        return bool(self._events)

    async def wait(self, parts: Parts, timeout: float) -> float:
        """Gives the time that is left."""
        for device in self._devices:  # Only an open device can be waited for, and it may hold no region.
            parts.devices.open(device)
        return await parts.operations.wait_for_streams(self._events, timeout)
