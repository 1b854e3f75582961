"""Messages between kvflow's registry and a member, after the handshake.

A member sends `[verb, key, packed]`: "put", "delete", "watch", "unwatch" and "leave" are answered in order
by `["done", code, text]`, and "beat" by `["beat", "", None]`. The registry also sends
`["listing", prefix, entries]` and `["changes", prefix, entries]`.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import msgpack

from ..control.connection import Connection
from ..errors import PeerLostError, ProtocolError
from .table import MOST_NBYTES

PURPOSE = "registry"
_CHUNK_NBYTES = 64 << 10
_MOST_BUFFERED_NBYTES = 2 * MOST_NBYTES


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, lease: float) -> None:
        self._reader, self._transport, self._lease = reader, writer.transport, lease
        self._unpacker = msgpack.Unpacker(max_buffer_size=_MOST_BUFFERED_NBYTES, read_size=4096)

    def send(self, *message: object) -> None:
        """Never waits. An end that has fallen too far behind is cut off."""
        if self._transport.get_write_buffer_size() > _MOST_BUFFERED_NBYTES:
            self._transport.abort()
        if not self._transport.is_closing():
            self._transport.write(msgpack.packb(message))

    async def receive(self) -> Any:
        """Raises PeerLostError if the other end has gone, or is silent for a lease."""
        while True:
            try:
                return self._unpacker.unpack()
            except msgpack.OutOfData:
                pass
            except ValueError as error:
                raise ProtocolError("the other end sent a message that is not msgpack") from error
            try:
                self._unpacker.feed(await self._read())
            except msgpack.BufferFull as error:
                raise ProtocolError("the other end sent a message that is too long") from error

    async def _read(self) -> bytes:
        try:
            async with asyncio.timeout(self._lease):
                chunk = await self._reader.read(_CHUNK_NBYTES)
        except TimeoutError:
            raise PeerLostError(f"it was silent for {self._lease:g} s") from None
        except OSError:
            chunk = b""
        if not chunk:
            raise PeerLostError("the connection closed")
        return chunk


@contextlib.asynccontextmanager
async def channel_over(connection: Connection, lease: float) -> AsyncIterator[Channel]:
    """Take over the socket of a connection whose handshake is done."""
    sock = connection.duplicate_socket()
    connection.close()
    try:
        reader, writer = await asyncio.open_connection(sock=sock)
    except OSError as error:
        sock.close()
        raise PeerLostError("the connection closed") from error
    try:
        yield Channel(reader, writer, lease)
    finally:
        writer.transport.abort()
        with contextlib.suppress(OSError):
            await writer.wait_closed()
