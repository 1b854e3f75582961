"""A child process that holds one object, and calls that object's methods on command."""

import asyncio
import fcntl
import inspect
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

from kvflow.cli.harness.errors import MeasurementError
from kvflow.errors import KVFlowError


class Process:
    """Holds `factory(*args)`. If that raises, so does the first `reply`.

    The child leads a process group, which is killed when the `with` block or this process ends.
    `python` is the command that starts it, `loop` is the module that runs it, and `popen` goes to `Popen`.
    """

    def __init__(
        self,
        factory: Callable[..., object],
        *args: object,
        python: Sequence[str] = (sys.executable, "-P"),
        loop: str = "uvloop",
        **popen: Any,
    ) -> None:
        popen.setdefault("env", os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
        try:
            self.connection, theirs = Pipe()
            with theirs:
                self._child = subprocess.Popen(
                    [*python, "-m", __name__, loop, str(theirs.fileno())],
                    stdin=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # so Ctrl-C reaches only the parent
                    **popen,
                )
        except OSError as error:
            raise MeasurementError(f"cannot start a process: {error}") from error
        self.pid = self._child.pid
        self._unanswered = -1  # since making the object has no reply
        self.send(factory, *args)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._child, self.connection, suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def send(self, command: object, *args: object) -> None:
        self._unanswered += 1
        with suppress(ConnectionError):  # `reply` reports it
            self.connection.send((command, args))

    def reply(self) -> Any:
        """Wait for the result of the oldest unanswered command, or raise its error."""
        self._unanswered -= 1
        try:
            result = self.connection.recv()
        except (EOFError, ConnectionError):
            raise MeasurementError("the other process ended early") from None
        if isinstance(result, KVFlowError):
            raise result
        return result

    def call(self, command: str, *args: object) -> Any:
        self.send(command, *args)
        return self.reply()

    def drain(self) -> None:
        """Discard the replies that an error has left unread."""
        while self._unanswered > 0:
            with suppress(KVFlowError):
                self.reply()

    async def async_reply(self) -> Any:
        await _readable(self.connection)
        return self.reply()


async def settle(result: Any) -> Any:
    """The result of a call that may or may not be async."""
    return await result if inspect.isawaitable(result) else result


async def _readable(connection: Connection) -> None:
    loop, fd, readable = asyncio.get_running_loop(), connection.fileno(), asyncio.Event()
    loop.add_reader(fd, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(fd)
        os.set_blocking(fd, True)  # uvloop makes whatever it watches non-blocking


async def _attempt(function: Callable[..., object], args: Sequence[object]) -> object:
    """The call's result, or its error in a form that the parent can unpickle."""
    try:
        return await settle(function(*args))
    except KVFlowError as error:
        return error
    except Exception as error:
        if not isinstance(error, OSError | MemoryError):
            traceback.print_exc()
        return MeasurementError(f"{function.__name__}: {error!r}")


async def _serve(parent: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        held = await _attempt(*parent.recv())
        while True:
            await _readable(parent)
            command, args = parent.recv()
            parent.send(
                held if isinstance(held, KVFlowError) else await _attempt(getattr(held, command), args)
            )
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    # Have the kernel kill this group when stdin closes, as it does when the parent ends. That works in the
    # middle of a hung call, and adds no thread to a process whose threads may be counted.
    fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    import_module(sys.argv[1]).run(_serve(Connection(int(sys.argv[2]))))
