"""Starts a worker process and exchanges commands with it."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, Self

from benchmarks.environment import PACKAGE, caching_bytecode, interpreter, log_path
from benchmarks.results import MeasurementError
from benchmarks.rows import Row


class Process:
    """A worker in its own process group, so that whatever it starts ends with it.

    The commands are the methods of `benchmarks.worker.commands.Commands`.
    """

    def __init__(self, row: Row, wrapper: Sequence[str] = ()) -> None:
        self._control, theirs = Pipe()
        arguments = [row.driver, row.options.get("loop", "asyncio"), str(theirs.fileno())]
        arguments += ["--compat"] if row.compat else []
        with theirs, log_path(row).open("a") as log:
            self._child = subprocess.Popen(
                [*wrapper, interpreter(row), "-m", "benchmarks.worker", *arguments],
                cwd=PACKAGE.parent,
                env=caching_bytecode(),
                pass_fds=[theirs.fileno()],
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self._child.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._child.wait()
        self._control.close()

    def send(self, command: str, *args: object) -> None:
        with suppress(ConnectionError):  # reply() reports it
            self._control.send((command, args))

    def has_replied(self, timeout: float = 0) -> bool:
        return self._control.poll(timeout)

    def reply(self, timeout: float = 300) -> Any:
        if not self.has_replied(timeout):
            raise MeasurementError(f"no answer in {timeout:.0f} s")
        try:
            ok, value = self._control.recv()
        except (EOFError, ConnectionError):
            raise MeasurementError("the process died") from None
        if not ok:
            raise MeasurementError(value)
        return value

    def call(self, command: str, *args: object) -> Any:
        self.send(command, *args)
        return self.reply()
