"""Runs a coroutine function in another process, which does not outlive this one."""

import asyncio
import os
import pickle
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import uvloop

from kvflow import KVFlowError
from kvflow.cli.bench.errors import BenchError, explained

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _main; _main(int(sys.argv[1]))"
_LENGTH = struct.Struct("Q")
_GRACE = 5


class Channel:
    """One end of the private socket between a process and its child."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def tell(self, value: object) -> None:
        pickled = pickle.dumps(value)
        if not self._writer.is_closing():
            self._writer.write(_LENGTH.pack(len(pickled)) + pickled)
            with suppress(ConnectionError):  # `hear` reports it
                await self._writer.drain()

    async def hear(self) -> Any:
        """The next value. The child's last is its function's result, or its error, which is raised."""
        try:
            (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            value = pickle.loads(await self._reader.readexactly(length))
        except (EOFError, ConnectionError) as error:
            raise BenchError("the other process ended early") from error
        if isinstance(value, KVFlowError):
            raise value
        return value


@asynccontextmanager
async def child(function: Callable[..., Awaitable[object]], *args: object) -> AsyncIterator[Channel]:
    """Run `function(channel, *args)` on uvloop in a new process, and end that process on leaving."""
    with explained():
        ours, theirs = socket.socketpair()
    async with _channel(ours) as channel:
        with theirs, explained():
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent
            )
        try:
            await channel.tell((function, args))
            yield channel
        finally:
            _end(process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    """Blocks, so that no cancellation can cut it short."""
    with process:
        process.terminate()
        try:
            process.wait(_GRACE)
        except subprocess.TimeoutExpired:
            process.kill()


@asynccontextmanager
async def _channel(end: socket.socket) -> AsyncIterator[Channel]:
    reader, writer = await asyncio.open_connection(sock=end)
    writer.transport.set_write_buffer_limits(0)  # so that what was told survives the teller's exit
    try:
        yield Channel(reader, writer)
    finally:
        writer.close()


def _main(descriptor: int) -> None:
    async def obey() -> None:
        async with _channel(socket.socket(fileno=descriptor)) as parent:
            try:
                function, args = await parent.hear()
                with explained():
                    result = await function(parent, *args)
            except KVFlowError as error:
                result = error
            await parent.tell(result)

    def follow_parent() -> None:
        os.read(0, 1)  # returns when the parent is gone, however it ended
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    uvloop.run(obey())
