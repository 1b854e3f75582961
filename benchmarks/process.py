"""Starts a row's driver in a process, with the row's interpreter, loop and log."""

from collections.abc import Sequence
from typing import Any

from benchmarks.drivers import load
from benchmarks.environment import PACKAGE, caching_bytecode, interpreter, log_path
from benchmarks.rows import Row
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.process import Process


class RowProcess(Process):
    """Holds the class `name` of the row's driver module, made from `args`."""

    def __init__(self, row: Row, name: str, *args: object, wrapper: Sequence[str] = ()) -> None:
        ipc = {"KVFLOW_CUDA_IPC": row.options["ipc"]} if "ipc" in row.options else {}
        with log_path(row).open("a") as log:
            super().__init__(
                load,
                row.driver,
                row.compat,
                name,
                *args,
                python=[*wrapper, interpreter(row)],
                loop=row.options.get("loop", "asyncio"),
                cwd=PACKAGE.parent,  # from which the peers' interpreter imports the drivers and the harness
                env=caching_bytecode() | ipc,
                stdout=log,
                stderr=log,
            )

    def reply(self, timeout: float = 300) -> Any:
        if not self.connection.poll(timeout):
            raise MeasurementError(f"no answer in {timeout:.0f} s")
        return super().reply()
