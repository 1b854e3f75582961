"""What the twins with a loop thread of their own have in common."""

import contextlib
from collections.abc import Callable
from typing import Generic, ParamSpec, Protocol, Self, TypeVar

from .._util.time import timeout_or
from ..engine.lowlevel import fenced
from ..errors import ClosedError
from .runner import Call, Runner, submit

P = ParamSpec("P")
T = TypeVar("T")


class _Service(Protocol):
    async def start(self, *, timeout: float | None = None) -> object: ...
    async def close(self, *, timeout: float | None = None) -> None: ...


S = TypeVar("S", bound=_Service)


class Threaded(Generic[S]):
    """Runs an object that has `start` and `close` on a loop thread, which lasts from one to the other."""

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
        """Start the loop thread, then do as the asyncio twin does. A failure or Ctrl-C closes it again."""
        self._runner.start()
        try:
            self._runner.run(self._inner.start(timeout=timeout))
        except BaseException:
            self.close()
            raise
        return self

    def close(self, *, timeout: float | None = None) -> None:
        """Do as the asyncio twin does, then stop the loop thread. Ctrl-C is raised once both are done."""
        timeout_or(timeout)  # Checked first, or the loop would stop with the sockets open.
        if self._runner.running:
            self._runner.check_thread()
            # Another thread may close it first. After a failure or Ctrl-C, what is left is closed at once.
            fenced(lambda: self._close(timeout, ClosedError), lambda: self._close(0, Exception))

    def submit(self, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Call[T]:
        """Start a blocking method, such as `engine.pull_blocks`, and give its `Call`.

        This returns once the method has read its arguments. Its memory is in use until `Call.done()`, and its
        errors come from `Call.result()`. Ctrl-C during `submit` cancels it.

        Raises:
            InvalidArgumentError: `method` is not a bound method of a blocking twin.
            ClosedError: its object is not running.
        """
        return submit(method, *args, **kwargs)

    def _close(self, timeout: float | None, ignored: type[Exception]) -> None:
        with contextlib.suppress(ignored):
            self._runner.run(self._inner.close(timeout=timeout))
        self._runner.stop()


def unwrap(twin: Threaded[S]) -> tuple[S, Runner]:
    """For kvflow's own layers: the asyncio object behind a twin, and the runner of its loop."""
    return twin._inner, twin._runner
