"""Runs coroutines on a loop thread, for callers that block."""

import asyncio
import contextlib
import functools
import inspect
import math
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from .._threads import start_thread
from .._time import timeout_or
from ..errors import CapacityError, ClosedError, DeadlineError, InvalidArgumentError, KVFlowError
from .loops import new_loop

P = ParamSpec("P")
T = TypeVar("T")

_CLOSED = "it is not started, is closed, or belongs to the parent of a fork"
# A signal that comes just before a sleep, or to another thread, is handled only once the sleep ends.
_LONGEST_SLEEP = 0.25


class _Latch:
    """Unlike `threading.Event`, it holds no lock that a signal handler's own call could run into."""

    def __init__(self) -> None:
        self.opened = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def open(self) -> None:
        if not self.opened:
            self.opened = True
            self._gate.release()

    def wait(self, timeout: float = math.inf) -> bool:
        while not self.opened:
            if self._gate.acquire(timeout=min(timeout, _LONGEST_SLEEP)):
                self._gate.release()
            elif (timeout := timeout - _LONGEST_SLEEP) <= 0:
                break
        return self.opened


class Call(Generic[T]):
    """A call in progress, from `submit`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> None:
        self._loop = loop
        self._work = work
        self._task: asyncio.Task[T] | None = None
        self._begun = _Latch()
        self._ended = _Latch()

    def done(self) -> bool:
        """Whether the call has ended. From then on nothing is written on its behalf."""
        return self._ended.opened

    def cancel(self) -> None:
        """Ask the call to stop, and return at once. Its memory is in use until `done()`."""
        with contextlib.suppress(RuntimeError):  # The loop is closed, so the call is over.
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    def result(self, timeout: float | None = None) -> T:
        """Wait for the end, and return or raise what the call did. A cancelled call raises CancelledError.

        If `timeout` passes first, this raises DeadlineError and the call goes on.
        """
        limit = timeout_or(timeout)
        if not self._ended.wait(limit):
            raise DeadlineError(f"the call is still running after {limit:g} s")
        if self._task is None or not self._task.done():
            raise ClosedError(_CLOSED)
        return self._task.result()

    def _end(self, task: asyncio.Task[T] | None = None) -> None:
        if self._task is None:
            self._work.close()
        elif task and not task.cancelled():
            task.exception()  # Nobody has to ask for the result.
        self._begun.open()
        self._ended.open()


class Runner:
    """Calls take no lock, so that a signal handler may make one, or close the engine, at any moment."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._calls: set[Call[Any]] = set()

    @property
    def running(self) -> bool:
        return self._running is not None and self._pid == os.getpid()

    def start(self) -> None:
        with self._lock:
            if self._running is None:
                loop = new_loop()
                try:
                    thread = start_thread("kvflow-loop", lambda: _serve(loop))
                except CapacityError:
                    loop.close()
                    raise
                self._pid, self._running = os.getpid(), (loop, thread)

    def stop(self) -> None:
        self._check_thread()
        with self._lock:
            running, self._running = self._running, None
            if running:
                loop, thread = running
                loop.call_soon_threadsafe(loop.stop)
                thread.join()
                for call in self._calls.copy():
                    call._end()
                self._calls.clear()

    def _check_thread(self) -> None:
        if (running := self._running) and running[1] is threading.current_thread():
            raise InvalidArgumentError(
                "a blocking call cannot be made on the engine's own thread, as by a finalizer"
            )

    def submit(self, work: Coroutine[Any, Any, T]) -> Call[T]:
        """Return once the call has read its arguments, so that the caller may change them."""
        call = self._schedule(work)
        call._begun.wait()
        return call

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        call = self._schedule(work)
        try:
            return call.result()
        finally:
            # Ctrl-C ends the call as a cancellation would: only after its fence.
            while not call.done():
                call.cancel()
                with contextlib.suppress(KeyboardInterrupt):
                    call._ended.wait()

    def _schedule(self, work: Coroutine[Any, Any, T]) -> Call[T]:
        try:
            self._check_thread()
            if (running := self._running) and self._pid == os.getpid():
                call = Call(running[0], work)
                # Listed before the second look, so that either this or `stop` sees the other.
                self._calls.add(call)
                if self._running is running:
                    with contextlib.suppress(RuntimeError):
                        call._loop.call_soon_threadsafe(self._begin, call)
                    return call
            raise ClosedError(_CLOSED)
        except KVFlowError:
            work.close()
            raise

    def _begin(self, call: Call[Any]) -> None:
        call._task = call._loop.create_task(call._work)
        call._task.add_done_callback(call._end)
        call._task.add_done_callback(lambda _: self._calls.discard(call))
        call._loop.call_soon(call._begun.open)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
        # Calls that the close has just failed get to say so, before the rest are cancelled.
        if calls := asyncio.all_tasks(loop):
            loop.run_until_complete(asyncio.wait(calls, timeout=1))


class _Blocking(Protocol):
    _runner: Runner


B = TypeVar("B", bound=_Blocking)


def blocking(method: Callable[Concatenate[B, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[B, P], T]:
    """Make an async method block until its object's runner has run it."""

    @functools.wraps(method)
    def call(self: B, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._runner.run(method(self, *args, **kwargs))

    call.__dict__["_coroutine_function"] = method
    return call


@overload
def twin(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]: ...
@overload
def twin(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]: ...
def twin(method: Callable[..., Any]) -> Callable[..., Any]:
    """The method that calls `method` of the wrapped object, on the loop thread."""

    @functools.wraps(method)
    async def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(self._inner, *args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    return blocking(call)


def ordered_twin(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """A twin that is called on the caller's thread, whose current stream counts, and run on the loop's."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return method(self._inner, *args, **kwargs)

    return blocking(call)


def submit(method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Call[T]:
    bound: Any = method
    if not hasattr(bound, "_coroutine_function") or not hasattr(bound, "__self__"):
        raise InvalidArgumentError(
            f"submit takes a blocking method, such as engine.pull_blocks, not {method!r}"
        )
    runner: Runner = bound.__self__._runner
    return runner.submit(bound._coroutine_function(bound.__self__, *args, **kwargs))
