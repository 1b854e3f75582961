"""Orders work on device memory after the caller's stream."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from .._native import Gate
from ..errors import DeviceError, InvalidArgumentError
from ..memory.handles import Handle
from ..memory.selection import Selection

P = ParamSpec("P")
T = TypeVar("T")


class Gates(tuple[Gate, ...]):
    """What a call's `stream=` becomes: an event on the caller's stream of each device that it touches."""


def raw_stream(device: int, stream: Any) -> int | None:
    """ACL's handle, or None if there is nothing to wait for."""
    if stream is None and "torch_npu" not in sys.modules:
        return None
    if stream is None or isinstance(stream, _torch_streams()):
        npu = sys.modules["torch"].npu
        # Reading the handle gives ACL the tasks that torch_npu has queued, but only the current device's.
        with npu.device(device):
            chosen: Any = stream or npu.current_stream(device)
            if drained := chosen.npu_stream:
                return int(drained)
        raise DeviceError(f"torch_npu could not hand its queued tasks to npu:{device}")
    with contextlib.suppress(TypeError):
        if 0 <= (handle := operator.index(getattr(stream, "npu_stream", stream))) < 1 << 64:
            return handle
    raise InvalidArgumentError(f"stream must be a torch.npu.Stream or ACL's handle for one, not {stream!r}")


def _torch_streams() -> tuple[type[Any], ...]:
    return (sys.modules["torch"].npu.Stream,) if "torch_npu" in sys.modules else ()


def gates_on(devices: Sequence[int], stream: object) -> Gates:
    """`stream` counts for its own device, or else for the first. Any other takes its current stream."""
    if isinstance(stream, Gates):
        return stream
    own = getattr(getattr(stream, "device", None), "index", devices[0] if devices else None)
    if devices and own not in devices:
        raise InvalidArgumentError(f"the stream is on npu:{own}, but the memory is on npu:{devices[0]}")
    handles = ((device, raw_stream(device, stream if device == own else None)) for device in devices)
    return Gates(Gate(device, handle) for device, handle in handles if handle is not None)


def _npus_in(arguments: Iterable[object]) -> Iterator[int | None]:
    for argument in arguments:
        if isinstance(argument, Handle):
            yield argument._npu
        elif isinstance(argument, Selection):
            yield argument.cache._npu
        elif isinstance(argument, list | tuple) and argument and isinstance(argument[0], Selection):
            yield from _npus_in(argument)


def ordered(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """Mark the stream when the call is made. The body of an `async def` runs later, perhaps under another."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self._npus:
            devices = [npu for npu in dict.fromkeys(_npus_in((*args, *kwargs.values()))) if npu in self._npus]
            kwargs["stream"] = gates_on(cast(list[int], devices), kwargs.get("stream"))
        return method(self, *args, **kwargs)

    return call


def gates_in(stream: object) -> Gates | None:
    return stream if isinstance(stream, Gates) else None
