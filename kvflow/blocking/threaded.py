"""How a blocking twin is made from an asyncio class."""

import contextlib
import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeAlias, TypeVar

from .._util.time import timeout_or
from ..engine.lowlevel import fenced
from ..errors import ClosedError, InvalidArgumentError
from .runner import Call, Runner

P = ParamSpec("P")
T = TypeVar("T")
Method: TypeAlias = Callable[Concatenate[Any, P], T]
AsyncMethod: TypeAlias = Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]
Undo = Callable[[Any, Any], object]  # It takes the twin and the result.


def blocking(method: AsyncMethod[P, T], undo: Undo | None = None) -> Method[P, T]:
    """Call an async method on the caller's thread, whose current stream counts, and run it on the loop's.

    `undo` is for a result that opens memory to peers, and so must not be lost to Ctrl-C.
    """

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        runner: Runner = self._runner
        return runner.run(method(self, *args, **kwargs), undo and functools.partial(undo, self))

    call.__dict__["_submitted"] = method, undo
    return call


def twin(method: AsyncMethod[P, T]) -> Method[P, T]:
    """The blocking twin of an async method of the wrapped object."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return method(self._inner, *args, **kwargs)

    return blocking(call)


def sync_twin(method: Method[P, T], undo: Undo | None = None) -> Method[P, T]:
    """The twin of a plain method, which must also run on the loop's thread."""

    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._inner, *args, **kwargs)

    return blocking(call, undo)


def parameters_of(original: Callable[P, object]) -> Callable[[Callable[..., None]], Method[P, None]]:
    """For an `__init__` that passes all its arguments on to the class `original`."""
    return functools.wraps(vars(original)["__init__"])


def documented_as(original: type) -> Callable[[type[T]], type[T]]:
    """Give each public member that has no docstring the one of its namesake in `original`."""

    def document(cls: type[T]) -> type[T]:
        for name, member in vars(cls).items():
            if not name.startswith("_") and not member.__doc__ and hasattr(original, name):
                member.__doc__ = getattr(original, name).__doc__
        return cls

    return document


class _Service(Protocol):
    async def start(self, *, timeout: float | None = None) -> object: ...
    async def close(self, *, timeout: float | None = None) -> None: ...


S = TypeVar("S", bound=_Service)


class Twin(Generic[S]):
    """Runs an object that has `start` and `close` on a loop thread that is running already."""

    def __init__(self, inner: S, runner: Runner) -> None:
        self._inner = inner
        self._runner = runner

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, *, timeout: float | None = None) -> Self:
        """Do as the asyncio twin does."""
        self._runner.run(self._inner.start(timeout=timeout))
        return self

    def close(self, *, timeout: float | None = None) -> None:
        """Do as the asyncio twin does, unless the loop has stopped."""
        if self._runner.running:
            self._runner.run(self._inner.close(timeout=timeout))

    def submit(self, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Call[T]:
        """Start a blocking method, such as `engine.pull_blocks`, and give its `Call`.

        This returns once the method has read its arguments. Its memory is in use until `Call.done()`, and its
        errors come from `Call.result()`. Ctrl-C during `submit` cancels it.

        Raises:
            InvalidArgumentError: `method` is not a bound method of a blocking twin.
            ClosedError: its object is not running.
        """
        if not (hasattr(method, "_submitted") and hasattr(method, "__self__")):
            raise InvalidArgumentError(
                f"submit takes a blocking method, such as engine.pull_blocks, not {method!r}"
            )
        owner, (function, undo) = method.__self__, method._submitted
        runner: Runner = owner._runner
        return runner.submit(function(owner, *args, **kwargs), undo and functools.partial(undo, owner))


class Threaded(Twin[S]):
    """A twin with a loop thread of its own, which lasts from `start` to `close`."""

    def __init__(self, inner: S) -> None:
        super().__init__(inner, Runner())

    def start(self, *, timeout: float | None = None) -> Self:
        """Start the loop thread, then do as the asyncio twin does. A failure or Ctrl-C closes it again."""
        timeout_or(timeout)  # Checked first, since a wrong argument must not close it.
        self._runner.start()
        try:
            return super().start(timeout=timeout)
        except BaseException:
            self.close()
            raise

    def close(self, *, timeout: float | None = None) -> None:
        """Do as the asyncio twin does, then stop the loop thread. Ctrl-C is raised once both are done."""
        timeout_or(timeout)  # Checked first, or the loop would stop with the sockets open.
        if self._runner.running:
            self._runner.check_thread()
            # Another thread may close it first. After a failure or Ctrl-C, what is left is closed at once.
            fenced(lambda: self._close(timeout, ClosedError), lambda: self._close(0, Exception))

    def _close(self, timeout: float | None, ignored: type[Exception]) -> None:
        with contextlib.suppress(ignored):
            self._runner.run(self._inner.close(timeout=timeout))
        self._runner.stop()


def unwrap(twin: Twin[S]) -> tuple[S, Runner]:
    """For kvflow's own layers: the asyncio object behind a twin, and the runner of its loop."""
    return twin._inner, twin._runner
