"""Runs coroutines on a loop thread, for callers that block."""

import asyncio
import contextlib
import math
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Self, TypeVar

import uvloop

from .._util.threads import start_thread
from .._util.time import timeout_or
from ..engine.lowlevel import fenced
from ..errors import CapacityError, ClosedError, DeadlineError, InvalidArgumentError, KVFlowError

R = TypeVar("R")
T = TypeVar("T")
Undo = Callable[[T], object]

NOT_RUNNING = "it is not started, is closed, or belongs to the parent of a fork"
# A signal that comes just before a sleep, or to another thread, is handled only once the sleep ends.
_MAX_SLEEP = 0.25
_DESCRIPTORS_OF_A_LOOP = 12


class _Latch:
    """Unlike `threading.Event`, it holds no lock that a signal handler's own call could run into."""

    def __init__(self) -> None:
        self.opened = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def open(self) -> None:
        if not self.opened:
            self.opened = True
            self._lock.release()

    def wait(self, timeout: float = math.inf) -> bool:
        while not self.opened:
            if self._lock.acquire(timeout=min(timeout, _MAX_SLEEP)):
                self._lock.release()
            elif (timeout := timeout - _MAX_SLEEP) <= 0:
                break
        return self.opened


class Call(Generic[T]):
    """A call in progress, from `submit`. Any thread may use it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> None:
        self._loop = loop
        self._work = work
        self._task: asyncio.Task[T] | None = None
        self._begun = _Latch()
        self._finished = _Latch()

    def done(self) -> bool:
        """Whether the call has ended. From then on nothing is written on its behalf."""
        return self._finished.opened

    def cancel(self) -> None:
        """Ask the call to stop, and return at once. Its memory is in use until `done()`."""
        self._post(self._stop)

    def result(self, timeout: float | None = None) -> T:
        """Wait for the end, and return or raise what the call did. Ctrl-C ends only the wait.

        Raises:
            DeadlineError: `timeout` passed first. The call goes on, and its memory is still in use.
            asyncio.CancelledError: the call was cancelled.
            ClosedError: its engine closed before the call began.
        """
        limit = timeout_or(timeout)
        if not self._finished.wait(limit):
            raise DeadlineError(f"the call is still running after {limit:g} s")
        if self._task is None or not self._task.done():
            raise ClosedError(NOT_RUNNING)
        return self._task.result()

    def _once_begun(self) -> Self:
        self._begun.wait()
        return self

    def _begin(self, calls: set["Call[Any]"]) -> None:
        self._task = self._loop.create_task(self._work)
        self._task.add_done_callback(self._end)
        self._task.add_done_callback(lambda _: calls.discard(self))
        self._loop.call_soon(self._begun.open)

    def _post(self, callback: Callable[..., object], *args: object) -> None:
        try:
            self._loop.call_soon_threadsafe(callback, *args)
        except RuntimeError:
            if not self._loop.is_closed():  # If it is, the call is over.
                raise

    def _stop(self) -> None:
        if task := self._task:
            self._loop.call_soon(task.cancel)  # After its first step, so that `unregister` takes effect.
        else:  # Its caller was interrupted before it could begin it.
            self._end()

    def _end(self, task: asyncio.Task[T] | None = None) -> None:
        if self._task is None:
            self._work.close()
        elif task and not task.cancelled():
            task.exception()  # Nobody has to ask for the result.
        self._begun.open()
        self._finished.open()


class Runner:
    """A loop on a thread. Calls take no lock, so that a signal handler may make one or stop the loop."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._stopping: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._stopped = _Latch()
        self._asked_to_stop = asyncio.Event()
        self._calls: set[Call[Any]] = set()

    @property
    def running(self) -> bool:
        return self._running is not None and self._pid == os.getpid()

    def start(self) -> None:
        with self._lock:
            if self._running is None:
                loop, stopped, self._asked_to_stop = _new_loop(), _Latch(), asyncio.Event()
                try:
                    thread = start_thread("kvflow-loop", lambda: self._serve(loop, stopped))
                except CapacityError:
                    loop.close()
                    raise
                self._pid, self._stopped, self._running = os.getpid(), stopped, (loop, thread)

    def stop(self) -> None:
        self.check_thread()
        fenced(self._stop, self._stop)

    def check_thread(self) -> None:
        if (running := self._running or self._stopping) and running[1] is threading.current_thread():
            raise InvalidArgumentError(
                "a blocking call cannot be made on the engine's own thread, as by a finalizer"
            )

    def submit(self, work: Coroutine[Any, Any, T], undo: Undo[T] | None = None) -> Call[T]:
        """Return once the call has read its arguments, so that the caller may change them."""
        return self._follow(work, Call._once_begun, undo)

    def post(self, work: Coroutine[Any, Any, T]) -> Call[T]:
        """Return at once, with no wait for the loop's thread. The call's arguments must not change."""
        return self._follow(work, lambda call: call, None)

    def run(self, work: Coroutine[Any, Any, T], undo: Undo[T] | None = None) -> T:
        """`undo` takes back a result that Ctrl-C kept from the caller. It may be called more than once."""
        return self._follow(work, Call.result, undo)

    def _follow(self, work: Coroutine[Any, Any, T], wait: Callable[[Call[T]], R], undo: Undo[T] | None) -> R:
        """If a signal handler raises, as Ctrl-C's does, the call ends first, as it would if cancelled."""
        try:
            self.check_thread()
            if not ((running := self._running) and self._pid == os.getpid()):
                raise ClosedError(NOT_RUNNING)
        except KVFlowError:
            work.close()
            raise
        call, stopped = Call(running[0], work), self._stopped

        def begin() -> R:
            # Listed before the check: either a stopping loop ends the call, or the check sees the stop.
            self._calls.add(call)
            if self._running is not running:
                raise ClosedError(NOT_RUNNING)
            call._post(call._begin, self._calls)
            return wait(call)

        return fenced(begin, lambda: self._abandon(call, stopped, undo))

    def _abandon(self, call: Call[T], stopped: _Latch, undo: Undo[T] | None) -> None:
        if not call.done():
            call._post(call._stop)
        while not (stopped.opened or call._finished.wait(_MAX_SLEEP)):
            pass
        if not call.done():  # The loop never saw it.
            call._end()
        self._calls.discard(call)
        if not ((task := call._task) and task.done()):
            return
        if task.cancelled() or task.exception():
            call._task = None  # Or its traceback would form a cycle, and keep the call's memory alive.
        elif undo:
            with contextlib.suppress(KVFlowError):
                undo(task.result())

    def _stop(self) -> None:
        with self._lock:
            if self._running:
                self._stopping, self._running = self._running, None
            if (stopping := self._stopping) and self._pid == os.getpid():
                loop, thread = stopping
                with contextlib.suppress(RuntimeError):  # An attempt that was interrupted has closed it.
                    loop.call_soon_threadsafe(self._asked_to_stop.set)
                self._stopped.wait()
                thread.join()
            self._stopping = None

    def _serve(self, loop: asyncio.AbstractEventLoop, stopped: _Latch) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop):
                loop.run_until_complete(self._asked_to_stop.wait())
                # Let calls that the close has just failed raise their errors, before the rest are cancelled.
                if tasks := asyncio.all_tasks(loop):
                    loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        finally:
            for call in self._calls.copy():
                call._end()
            self._calls.clear()
            stopped.open()


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        # Tried beforehand, since libuv aborts the process if it runs out at the wrong step.
        with contextlib.ExitStack() as trial:
            for _ in range(_DESCRIPTORS_OF_A_LOOP):
                trial.callback(os.close, os.eventfd(0))
        return uvloop.new_event_loop()
    except OSError as error:
        raise CapacityError(f"cannot start an event loop: {error.strerror}; see `ulimit -n`") from error
