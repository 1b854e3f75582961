"""Messages between kvflow's registry and a member, after the handshake.

A member sends `[verb, key, packed]`: "put", "delete", "watch", "unwatch" and "leave" are answered in order
by `["done", code, text]`, and "beat" by `["beat", "", None]`. The registry also sends
`["listing", prefix, entries]` and `["changes", prefix, entries]`.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgpack

from .._util.headroom import check_headroom
from ..control.connection import Connection
from ..errors import PeerLostError, ProtocolError
from .table import MAX_NBYTES

PURPOSE = "registry"
_CHUNK_NBYTES = 64 << 10
_MAX_BUFFERED_NBYTES = 2 * MAX_NBYTES
# A read, after the start of the longest request.
MAX_UNPARSED_REQUEST_NBYTES = 2 * _CHUNK_NBYTES


class Channel:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, lease: float, most_unparsed: int
    ) -> None:
        self._reader, self._transport, self._lease = reader, writer.transport, lease
        self._unpacker = msgpack.Unpacker(max_buffer_size=most_unparsed, read_size=4096)
        self.wrote: Callable[[int], None] = lambda nbytes: None

    @property
    def unsent_nbytes(self) -> int:
        return 0 if self._transport.is_closing() else self._transport.get_write_buffer_size()

    @property
    def behind(self) -> bool:
        return self.unsent_nbytes > _CHUNK_NBYTES

    def send(self, *message: object) -> None:
        """Never waits or fails. An end that would miss a message is cut off, and catches up on its return."""
        try:
            self.send_packed(msgpack.packb(message))
        except MemoryError:
            self.cut()

    def send_packed(self, packed: bytes) -> None:
        if self.unsent_nbytes + len(packed) > _MAX_BUFFERED_NBYTES:
            self.cut()
        if not self._transport.is_closing():
            try:
                self._transport.write(packed)
                if self.behind:  # Afterwards, since one write can grow the buffer by megabytes.
                    check_headroom()
            except MemoryError:
                self.cut()
            self.wrote(len(packed))

    def cut(self) -> None:
        self._transport.abort()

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
async def channel_over(
    connection: Connection, lease: float, most_unparsed: int = _MAX_BUFFERED_NBYTES
) -> AsyncIterator[Channel]:
    """Take over the socket of a connection whose handshake is done."""
    sock = connection.duplicate_socket()
    connection.close()
    try:
        reader, writer = await asyncio.open_connection(sock=sock)
    except OSError as error:
        sock.close()
        raise PeerLostError("the connection closed") from error
    try:
        yield Channel(reader, writer, lease, most_unparsed)
    finally:
        writer.transport.abort()
        with contextlib.suppress(OSError):
            await writer.wait_closed()
