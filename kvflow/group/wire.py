"""A stream of msgpack values between two ranks that have authenticated."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

import msgpack

from ..control.connection import Connection
from ..errors import ProtocolError
from .messages import MAX_MESSAGE_NBYTES

_READ_NBYTES = 32 << 10
_NO_MEMORY = "was cut off by a rank that ran out of memory"


class Wire(asyncio.BufferedProtocol):
    """Takes over a connection's socket. `received` gets each read's values, and may raise ProtocolError."""

    def __init__(
        self,
        connection: Connection,
        received: Callable[[list[Any]], None],
        lost: Callable[[str], None],
        drained: Callable[[], None] = lambda: None,
    ) -> None:
        self._socket = connection.duplicate_socket()
        self.congested = False
        self.closed = asyncio.Event()
        self._received, self._lost, self._drained = received, lost, drained
        self._fate = "has died or left the group"
        self._buffer = memoryview(bytearray(_READ_NBYTES))
        self._unpacker = msgpack.Unpacker(
            use_list=False, read_size=_READ_NBYTES, max_buffer_size=MAX_MESSAGE_NBYTES
        )
        self._transport: asyncio.Transport | None = None
        self._early: list[Callable[[], None]] = []  # What was asked for before the transport existed.
        self._opening = asyncio.create_task(self._open(), name="kvflow-group-wire")

    def send(self, packed: bytes) -> None:
        if self._transport is None:
            self._early.append(lambda: self.send(packed))
        elif not self._transport.is_closing():
            try:
                self._transport.write(packed)
            except MemoryError:
                self._cut(_NO_MEMORY)

    def finish(self) -> None:
        """Send an end of stream after what is queued. The other end answers it by closing."""
        if self._transport is None:
            self._early.append(self.finish)
        elif not self._transport.is_closing():
            try:
                self._transport.write_eof()
            except OSError:
                self._transport.abort()

    def abort(self) -> None:
        if self._transport is None:
            self._early.append(self.abort)
        elif not self.closed.is_set():
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # With no allowance uvloop writes at once, not after the caller's turn, which may be long.
        self._transport.set_write_buffer_limits(0)
        while self._early:
            self._early.pop(0)()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        try:
            self._unpacker.feed(self._buffer[:nbytes])
            self._received(list(self._unpacker))
        except (ProtocolError, ValueError, msgpack.UnpackException):
            self._cut("sent a malformed message")
        except MemoryError:
            self._cut(_NO_MEMORY)

    def eof_received(self) -> None:
        self.abort()  # A plain close would wait to send to a rank that has stopped listening.

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        self._drained()

    def connection_lost(self, exc: Exception | None) -> None:
        self.congested = False
        self.closed.set()
        self._lost(self._fate)

    def _cut(self, fate: str) -> None:
        self._fate = fate
        self.abort()

    async def _open(self) -> None:
        try:
            await asyncio.get_running_loop().create_connection(lambda: self, sock=self._socket)
        except OSError as error:
            self._socket.close()
            self.connection_lost(error)
