"""Waiting for the work that the caller has queued on devices."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from ...engine.lowlevel import LowLevel, record_events
from ...errors import InvalidArgumentError
from ...memory.cuda import started_torch
from ...memory.devices import ACCELERATORS, Device


class Stream(NamedTuple):
    """A vendor's handle, and what the caller's library knows of its device. The memory's device overrides."""

    handle: int
    kind: str = ""
    device_index: int = 0


def cuda_stream(handle: int) -> Stream:
    return Stream(handle, "cuda", torch.cuda.current_device() if (torch := started_torch()) else 0)


def followed(devices: Iterable[Device], protocol: str = "") -> list[Device]:
    """Those of `devices` whose current stream a transfer comes after, if its caller names none.

    The originals wait for no stream. Engines rely on that: a background thread waits for its own event, and
    then sends while the model runs on the default stream. Any other stream has only the caller's own work.
    """
    in_background = threading.current_thread() is not threading.main_thread()
    return [
        device
        for device in devices
        if device.on_host
        or not in_background
        # Mooncake's TCP transport copies with cudaMemcpy, which does wait for the default stream.
        or (protocol, device.kind) == ("tcp", "cuda")
        or not ACCELERATORS[device.kind].on_default_stream(device.index)
    ]


class QueuedWork:
    """What is on the caller's streams now. Made on the caller's thread, whose current streams count."""

    def __init__(self, devices: Iterable[Device], stream: Stream | None = None) -> None:
        """The memory lies on `devices`."""
        every = set(devices)
        self._devices = sorted(device for device in every if not device.on_host)
        if stream:
            self._devices.sort(key=lambda device: device.index != stream.device_index)
            # The stream may be copying to or from host memory.
            self._devices = self._devices or _device_of(stream, every)
            if self._devices and stream.kind not in ("", self._devices[0].kind):
                raise InvalidArgumentError(
                    f"a {stream.kind} stream cannot order memory on {self._devices[0]}"
                )
        self._events = record_events(self._devices, stream.handle if stream else None)

    def __bool__(self) -> bool:
        return bool(self._events)

    async def wait(self, lowlevel: LowLevel, timeout: float) -> float:
        """Gives the time that is left."""
        return await lowlevel.wait_for_streams(self._events, timeout, self._devices)


def _device_of(stream: Stream, host_memory: Iterable[Device]) -> list[Device]:
    """There is none if no runtime can have queued anything. One that pinned the memory is the likeliest."""
    kinds = (
        [stream.kind] if stream.kind else [*(each.kind for each in host_memory if each.kind), *ACCELERATORS]
    )
    return [Device(kind, stream.device_index) for kind in kinds if ACCELERATORS[kind].is_started()][:1]
