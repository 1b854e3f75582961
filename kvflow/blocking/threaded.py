"""What the twins with a loop thread of their own have in common."""

import contextlib
from collections.abc import Callable
from typing import Generic, ParamSpec, Protocol, Self, TypeVar

from .._time import timeout_or
from ..errors import ClosedError
from .runner import Call, Runner, submit

P = ParamSpec("P")
T = TypeVar("T")


class _Service(Protocol):
    async def start(self, *, timeout: float | None = None) -> object: ...
    async def close(self, *, timeout: float | None = None) -> None: ...


S = TypeVar("S", bound=_Service)


class Threaded(Generic[S]):
    def __init__(self, inner: S) -> None:
        self._inner = inner
        self._runner = Runner()

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, *, timeout: float | None = None) -> Self:
        self._runner.start()
        try:
            self._runner.run(self._inner.start(timeout=timeout))
        except BaseException:
            self.close()
            raise
        return self

    def close(self, *, timeout: float | None = None) -> None:
        timeout_or(timeout)  # Refused now, or the loop would stop with the sockets open.
        if self._runner.running:
            try:
                with contextlib.suppress(ClosedError):  # Another thread closed it first.
                    self._runner.run(self._inner.close(timeout=timeout))
            finally:
                self._runner.stop()

    def submit(self, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Call[T]:
        """Start a blocking method, such as `engine.pull_blocks`, without waiting for its end."""
        return submit(method, *args, **kwargs)
