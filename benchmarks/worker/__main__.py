"""Obeys a `benchmarks.process.Process`. Arguments: driver, event loop, control descriptor, [--compat]."""

import asyncio
import os
import signal
import sys
import traceback
from importlib import import_module
from multiprocessing.connection import Connection

from benchmarks.method.clocks import settle
from benchmarks.worker.commands import Commands


async def obey(commands: Commands, control: Connection) -> None:
    loop, fd = asyncio.get_running_loop(), control.fileno()
    while True:
        readable = asyncio.Event()
        loop.add_reader(fd, readable.set)
        await readable.wait()
        loop.remove_reader(fd)
        os.set_blocking(fd, True)  # uvloop makes whatever it watches non-blocking
        try:
            command, args = control.recv()
        except (EOFError, ConnectionError):
            os.killpg(0, signal.SIGKILL)  # the benchmark is gone, and this process leads its own group
        try:
            control.send((True, await settle(getattr(commands, command)(*args))))
        except Exception as error:
            traceback.print_exc()
            control.send((False, f"{command}: {error!r}"))


if __name__ == "__main__":
    driver, loop_name, descriptor, *flags = sys.argv[1:]
    if "--compat" in flags:
        import_module("kvflow.compat").install()
    module = import_module(f"benchmarks.drivers.{driver}")
    # A driver whose work is not moving a pool brings its own commands.
    import_module(loop_name).run(
        obey(getattr(module, "Commands", Commands)(module), Connection(int(descriptor)))
    )
