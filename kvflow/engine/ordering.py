"""Orders work on device memory after the caller's stream."""

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from .._native import Gate
from ..errors import InvalidArgumentError
from ..memory.handles import Handle
from ..memory.selection import Selection

P = ParamSpec("P")
T = TypeVar("T")


class Gates(tuple[Gate, ...]):
    """What a call's `stream=` becomes: an event on the caller's stream of each device that it touches."""


def raw_stream(device: int, stream: Any) -> int | None:
    """ACL's handle, or None if there is nothing to wait for."""
    if stream is None:
        if "torch_npu" not in sys.modules:
            return None
        stream = sys.modules["torch"].npu.current_stream(device)
    try:
        # Reading it hands torch_npu's queued tasks to ACL, so that our event comes after them.
        handle = operator.index(getattr(stream, "npu_stream", stream))
        if 0 <= handle < 1 << 64:
            return handle
    except TypeError:
        pass
    raise InvalidArgumentError(f"stream must be a torch.npu.Stream or ACL's handle for one, not {stream!r}")


def gates_for(args: Iterable[object], kwargs: Mapping[str, object], npus: set[int]) -> Gates:
    stream = kwargs.get("stream")
    if isinstance(stream, Gates):
        return stream
    devices = npus.intersection(_npus_in((*args, *kwargs.values())))
    return Gates(
        Gate(device, handle) for device in devices if (handle := raw_stream(device, stream)) is not None
    )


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
            kwargs["stream"] = gates_for(args, kwargs, self._npus)
        return method(self, *args, **kwargs)

    return call


def gates_in(stream: object) -> Gates | None:
    return stream if isinstance(stream, Gates) else None
