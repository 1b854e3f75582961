"""Orders work on device memory after the caller's stream."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

from .._native import StreamEvent
from ..errors import InvalidArgumentError
from ..memory.devices import ACCELERATORS, Device, Producer
from ..memory.handles import Handle
from ..memory.selection import Selection

P = ParamSpec("P")
T = TypeVar("T")


class StreamEvents(tuple[StreamEvent, ...]):
    """What a call's `stream=` becomes: an event on the caller's stream of each device that it touches."""


def record_events(
    devices: Iterable[Device], stream: object, producers: Iterable[Producer] = ()
) -> StreamEvents:
    """Record an event on each of `devices` that is not the host, from the caller's thread.

    `stream` counts for its own device, or else for the first. Any other takes its current stream.
    """
    if isinstance(stream, StreamEvents):
        return stream
    if not (devices := [device for device in devices if not device.on_host]):
        return StreamEvents()
    on: Any = getattr(stream, "device", None)
    own = Device(on.type, on.index) if hasattr(on, "type") else devices[0]
    if own not in devices:
        raise InvalidArgumentError(f"the stream is on {on}, but the memory is on {devices[0]}")
    events, handles = [], {}
    for device in devices:
        handle = ACCELERATORS[device.kind].stream_handle(device.index, stream if device == own else None)
        if handle is not None:
            handles[device] = handle
            events.append(StreamEvent(device, handle))
    # Only now, since a stream that is being captured has been refused, and no producer will touch it.
    others = {
        (device, order_before(handles[device])) for device, order_before in producers if device in handles
    }
    events += [StreamEvent(device, handles[device] if other is None else other) for device, other in others]
    return StreamEvents(events)


def _handles_in(arguments: Iterable[object]) -> Iterator[Handle]:
    for argument in arguments:
        if isinstance(argument, Handle):
            yield argument
        elif isinstance(argument, Selection):
            yield argument.cache
        elif isinstance(argument, list | tuple) and argument and isinstance(argument[0], Selection):
            yield from _handles_in(argument)


def ordered(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """Record events when the call is made. An `async def` runs later, perhaps under another stream."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> T:
        # Naming `self` would cost a new tuple on every call.
        if open_devices := args[0]._open_devices:
            ours = [each for each in _handles_in((*args, *kwargs.values())) if each._device in open_devices]
            devices = dict.fromkeys(handle._device for handle in ours)
            producers = [producer for handle in ours for producer in handle._producers]
            kwargs["stream"] = record_events(devices, kwargs.get("stream"), producers)
        return method(*args, **kwargs)

    return call


def events_in(stream: object) -> StreamEvents | None:
    return stream if isinstance(stream, StreamEvents) else None
