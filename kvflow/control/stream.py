"""The msgpack messages that follow a handshake, for groups and the registry."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any, cast

import msgpack

from .._util.countdown import Countdown
from .._util.schema import Schema
from ..errors import CapacityError, KVFlowError, PeerLostError, ProtocolError
from .connection import Connection

READ_NBYTES = 64 << 10


class _PerThread(threading.local):
    def __init__(self) -> None:
        # Each read is copied out before the next begins, so thousands of streams can share this.
        self.buffer = memoryview(bytearray(READ_NBYTES))


_per_thread = _PerThread()


class MessageStream(asyncio.BufferedProtocol):
    """Takes over a connection's socket. It calls back, which saves a turn of the loop for each message.

    `received` gets the messages of each read, checked against `schema`. It may raise ProtocolError.
    `lost` is called once, with the reason why the stream ended. `drained` is called when `unsent_nbytes`
    falls to 0. `max_nbytes` bounds what has been read but not parsed, and `max_silence` is in seconds.
    """

    def __init__(
        self,
        connection: Connection,
        schema: Schema,
        received: Callable[[list[Any]], None],
        *,
        max_nbytes: int,
        max_silence: float | None = None,
        lost: Callable[[KVFlowError], None] = lambda _: None,
        drained: Callable[[], None] = lambda: None,
    ) -> None:
        self._schema, self._max_silence = schema, max_silence
        self._received, self._lost, self._drained = received, lost, drained
        self._unpacker = msgpack.Unpacker(use_list=False, read_size=4096, max_buffer_size=max_nbytes)
        self._closed = asyncio.Event()
        self._reason: KVFlowError | None = None
        self._silence: Countdown | None = None
        self._transport: asyncio.Transport | None = None
        self._early: list[Callable[[], None]] = []  # What was asked for before the transport existed.
        self._tls = connection.tls
        self._loop, self._socket = asyncio.get_running_loop(), connection.take_socket()
        opening = self._loop.create_connection(lambda: self, sock=self._socket)
        self._opening = self._loop.create_task(opening, name="kvflow-stream")
        self._opening.add_done_callback(self._opened)

    @property
    def unsent_nbytes(self) -> int:
        transport = self._transport
        return transport.get_write_buffer_size() if transport and not transport.is_closing() else 0

    def send(self, packed: bytes) -> None:
        """Never waits or raises. A stream that cannot take a message ends, so none is ever skipped."""
        if self._transport is None:
            self._early.append(lambda: self.send(packed))
        elif not self._transport.is_closing():
            try:
                self._transport.write(self._tls.seal(packed) if self._tls else packed)
            except (PeerLostError, CapacityError) as error:
                self.abort(error)
            except MemoryError:
                self.abort(CapacityError("there is no memory to send a message"))

    def send_eof(self) -> None:
        """End the stream after what is queued. The other end answers by closing."""
        if self._transport is None:
            self._early.append(self.send_eof)
        elif not self._transport.is_closing():
            try:
                self._transport.write_eof()
            except OSError:
                self.abort()

    def abort(self, reason: KVFlowError | None = None) -> None:
        """Drop what is queued, and receive nothing more."""
        self._reason = self._reason or reason
        if self._transport is None:
            self._early.append(self.abort)
        elif not self._closed.is_set():
            self._transport.abort()

    async def wait_closed(self) -> KVFlowError:
        """Give the reason why it ended."""
        await self._closed.wait()
        assert self._reason is not None
        return self._reason

    async def aclose(self) -> None:
        self.abort()
        await self._closed.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # With a limit of 0, uvloop writes at once. Otherwise it waits until the caller yields to the loop.
        self._transport.set_write_buffer_limits(0)
        self._restart_silence_timer()
        while self._early:
            self._early.pop(0)()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _per_thread.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._restart_silence_timer()
        try:
            fresh = _per_thread.buffer[:nbytes]
            self._unpacker.feed(self._tls.open(bytes(fresh)) if self._tls else fresh)
            self._received(list(map(self._schema.check, self._unpacker)))
        except (PeerLostError, CapacityError) as error:
            self.abort(error)
        except msgpack.BufferFull:
            self.abort(ProtocolError("the other end sent a message that is too long"))
        except ValueError:
            self.abort(ProtocolError("the other end sent a message that is not msgpack"))
        except MemoryError:
            self.abort(CapacityError("there is no memory to receive a message"))

    def eof_received(self) -> None:
        self.abort()  # A plain close would wait to send to an end that has stopped reading.

    def resume_writing(self) -> None:
        self._drained()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._silence:
            self._silence.cancel()
        if not self._closed.is_set():
            self._closed.set()
            del self._unpacker  # Its buffer can be large, and a cycle with the owner keeps this object alive.
            self._reason = self._reason or PeerLostError("the connection closed")
            self._lost(self._reason)

    def _opened(self, opening: asyncio.Task[Any]) -> None:
        if opening.cancelled() or opening.exception():
            self._socket.close()
            self.connection_lost(None)

    def _restart_silence_timer(self) -> None:
        if self._silence:
            self._silence.cancel()
        if self._max_silence is not None:
            self._silence = Countdown(self._max_silence, self._time_out)

    def _time_out(self) -> None:
        self.abort(PeerLostError(f"it was silent for {self._max_silence:g} s"))
