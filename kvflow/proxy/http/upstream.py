"""HTTP/1.1 requests to one server, over keep-alive connections.

A general client does not offer what the flows need: connecting before anything is sent, and a half-close
after which an answer that was already on its way is still read.
"""

import asyncio
import contextlib
import copy
import functools
import os
import ssl
import time
from typing import cast

import httptools

from ...control.address import Address
from ...control.connection import OUT_OF_RESOURCES
from ..failures import Failure, ProxyError, WorkerError, bad_answer, cut_short, out_of_resources
from ..urls import Url
from .downstream import HOP_HEADERS, Sink

_CONNECT_TIMEOUT = 5.0
# Below uvicorn's 5 s, so that a connection is not reused just as the server closes it.
_MAX_IDLE = 3.0
_MAX_UNREAD_NBYTES = 64 << 10
_MAX_WHOLE_NBYTES = 256 << 20
_MAX_HEAD_NBYTES = 1 << 20

# The client gets the proxy's own id.
_OWN_HEADERS = HOP_HEADERS | {b"x-request-id"}

# Making one reads the system's certificates, which takes tens of milliseconds.
_tls_context = functools.cache(ssl.create_default_context)


class UpstreamServer:
    def __init__(self, url: Url, title: str) -> None:
        self.url = url
        self.requests: set[UpstreamRequest] = set()
        self.on_another_host = False  # As of the last connection.
        self._title = title
        self._idle: dict[_Connection, float] = {}
        self._host = f"Host: {Address(url.host_name or url.address.host, url.address.port)}\r\n".encode()

    def __str__(self) -> str:
        return f"{self._title} {self.url.name}"

    async def ask(
        self, method: str, target: str, headers: bytes, body: bytes = b"", *, timeout: float | None = None
    ) -> "UpstreamRequest":
        """Send a request, and read all of its answer. Raises Failure unless it succeeds."""
        try:
            with contextlib.closing(UpstreamRequest(self)) as request:
                async with asyncio.timeout(timeout):
                    await request.connect()
                    request.send(method, target, headers, body)
                    await request.finish()
                return request
        except TimeoutError as error:
            raise ProxyError(504, "worker_timeout", f"{self} did not answer in time", culprit=self) from error

    def could_not_connect(self) -> None:
        pass

    def abort_requests(self, error: Failure, *, silent_for: float = 0) -> None:
        since = time.monotonic() - silent_for
        for request in list(self.requests):
            if not silent_for or (request._last_heard < since and not request._paused):
                request.fail(error)

    def close_idle(self, *, older_than: float = _MAX_IDLE) -> None:
        since = time.monotonic() - older_than
        for connection in [connection for connection, used in self._idle.items() if used <= since]:
            del self._idle[connection]
            connection.transport.abort()

    def _reuse(self) -> "_Connection | None":
        while self._idle:
            connection, used = self._idle.popitem()
            if time.monotonic() - used < _MAX_IDLE and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    async def _connect(self) -> "_Connection":
        connection, (host, port) = _Connection(), self.url.address
        tls, name = (_tls_context(), self.url.host_name or host) if self.url.tls else (None, None)
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                loop = asyncio.get_running_loop()
                await loop.create_connection(lambda: connection, host, port, ssl=tls, server_hostname=name)
        except OSError as error:
            if error.errno in OUT_OF_RESOURCES:
                raise out_of_resources(f"call {self}", error) from error
            self.could_not_connect()
            cause = os.strerror(error.errno) if isinstance(error, ConnectionError) and error.errno else error
            message = f"cannot reach {self}: {str(cause) or 'timed out'}"
            raise ProxyError(502, "worker_unreachable", message, culprit=self) from error
        near, far = map(connection.transport.get_extra_info, ("sockname", "peername"))
        if near and far:  # A connection to one of this host's addresses comes from that address, or loopback.
            self.on_another_host = near[0] != far[0] and not Address(far[0], 0).loopback
        return connection


class _Connection(asyncio.Protocol):
    __slots__ = ("request", "transport")
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.request: UpstreamRequest | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.request:
            self.request._feed(data)
        else:
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        if self.request:
            self.request._connection_lost(cleanly=error is None)


class UpstreamRequest:
    """One request and its answer. It has one reader at a time, and lasts until it is answered or closed."""

    __slots__ = (
        *("_connection", "_declared_nbytes", "_from_sink", "_half_closed", "_head_nbytes", "_keep_alive"),
        *("_last_heard", "_lines", "_parser", "_paused", "_reader", "_sink", "_unread", "_unread_nbytes"),
        *("complete", "ended", "error", "framed", "headers", "paced", "server", "status", "streams"),
    )

    def __init__(self, server: UpstreamServer) -> None:
        self.server = server
        self.status = 0
        self.headers = b""
        self.streams = False  # The answer is a successful event stream.
        self.framed = False  # It has a length or chunks. Otherwise it ends when the connection does.
        self.paced = True  # A stream that nobody reads holds up its server.
        self.complete = self.ended = False
        self.error: Exception | None = None
        self._connection: _Connection | None = None
        self._reader: asyncio.Future[None] | None = None
        self._sink: Sink | None = None
        self._from_sink: asyncio.Future[None] | Exception | None = None
        self._declared_nbytes = 0
        self._paused = self._half_closed = self._keep_alive = False
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._lines: list[bytes] = []
        self._unread: list[bytes] = []
        self._unread_nbytes = 0
        self._head_nbytes = 0  # All that has come since the last piece of the body, so trailers too.
        self._last_heard = time.monotonic()
        server.requests.add(self)

    @property
    def body(self) -> bytes:
        """What has arrived and was not taken by `chunk`."""
        body = b"".join(self._unread)
        if len(self._unread) > 1:
            self._unread = [body]  # Frees the pieces.
        return body

    async def connect(self) -> None:
        """Nothing is sent yet. Raises Failure."""
        self._attach(self.server._reuse() or await self.server._connect())

    def send(self, method: str, target: str, headers: bytes, body: bytes) -> None:
        """If the connection has broken meanwhile, the error is raised by the next read."""
        if self._connection and not self._connection.transport.is_closing():
            line = f"{method} {self.server.url.path}{target} HTTP/1.1\r\nContent-Length: {len(body)}\r\n"
            head = b"%b%b%b\r\n" % (line.encode(errors="surrogateescape"), self.server._host, headers)
            self._connection.transport.writelines((head, body))

    async def begin(self) -> None:
        """Wait for the first bytes of a stream, or for all of any other answer. Raises Failure."""
        while not (self.complete or (self.streams and self._unread)):
            await self._wait_for_data()
        if self.status >= 300:
            raise WorkerError(self.server, self.status, self.headers, self.body)

    async def finish(self) -> None:
        """Wait for all of the answer, which stays in `body`. Raises Failure."""
        self.paced = False
        while not self.complete:
            await self._wait_for_data()
        if self.status >= 300:
            raise WorkerError(self.server, self.status, self.headers, self.body)

    async def chunk(self) -> bytes:
        """Take what has arrived, waiting if there is nothing. Empty at the end. Raises Failure."""
        while not (self._unread or self.complete):
            await self._wait_for_data()
        return self._take()

    async def relay(self, sink: Sink) -> None:
        """Give `sink` the rest as it arrives. If that raises, so does this, and it may be called again."""
        while self._unread or not self.complete:
            if self._unread:
                if behind := sink(self._take()):
                    await behind
                continue
            self._sink = sink
            try:
                await self._wait_for_data()
                if isinstance(self._from_sink, Exception):
                    raise self._from_sink
                if self._from_sink:
                    await self._from_sink
            finally:
                self._sink = self._from_sink = None

    def _take(self) -> bytes:
        chunk = b"".join(self._unread)
        self._unread.clear()
        self._unread_nbytes = 0
        if self._paused:
            self._resume_reading()
        return chunk

    def half_close(self) -> None:
        """Shut down the sending side, so the server sees its client leave, but go on reading."""
        if self._connection and self._connection.transport.can_write_eof():
            self._half_closed = True
            with contextlib.suppress(OSError, RuntimeError):  # It is closing already.
                self._connection.transport.write_eof()
        else:
            self.close()

    def fail(self, error: Exception) -> None:
        """End the request, unless it has ended. Its reader gets `error`."""
        if not self.ended:
            # A traceback would put the callers' frames, with their bodies, in a reference cycle.
            self.error = copy.copy(error)
            self._end(reusable=False)

    def close(self) -> None:
        if not self.ended:
            self.fail(ProxyError(502, "worker_lost", f"the call to {self.server} was given up"))

    def on_message_begin(self) -> None:
        if self.complete:
            raise httptools.HttpParserError("a second answer")

    def on_header(self, name: bytes, value: bytes) -> None:
        lower = name.lower()
        if lower not in _OWN_HEADERS:
            self._lines += (name, b": ", value, b"\r\n")
            if lower == b"content-type":
                self.streams = value.lower().startswith(b"text/event-stream")
        elif lower == b"content-length":
            self.framed, self._declared_nbytes = True, int(value)
        elif lower == b"transfer-encoding":
            self.framed = True

    def on_headers_complete(self) -> None:
        assert self._parser
        self.status, self._keep_alive = self._parser.get_status_code(), self._parser.should_keep_alive()
        self.streams &= self.status == 200
        self.headers, self._lines = b"".join(self._lines), []

    def on_body(self, piece: bytes) -> None:
        self._unread.append(piece)
        self._unread_nbytes += len(piece)
        self._head_nbytes = 0

    def on_message_complete(self) -> None:
        self.complete = self.status >= 200

    def _attach(self, connection: _Connection) -> None:
        self._connection, connection.request = connection, self
        if self.error or connection.transport.is_closing():
            self._connection_lost(cleanly=False)
            connection.transport.abort()
            assert self.error
            raise copy.copy(self.error)

    def _feed(self, data: bytes) -> None:
        assert self._parser and self._connection
        self._last_heard = time.monotonic()
        self._head_nbytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._keep_alive = False
            if not self.complete:
                return self.fail(bad_answer(self.server, "something that is not HTTP"))
        if self._head_nbytes > _MAX_HEAD_NBYTES:
            self._refuse(f"more than {_MAX_HEAD_NBYTES:,} bytes of headers")
        elif self._unread_nbytes > _MAX_WHOLE_NBYTES or (
            self._declared_nbytes > _MAX_WHOLE_NBYTES and self.status and not self.streams
        ):
            self._refuse(f"more than {_MAX_WHOLE_NBYTES:,} bytes at once")
        elif self.complete:
            self._resume_reading()
            self._end(reusable=self._keep_alive and not self._half_closed)
        elif self._sink and self._unread:
            try:
                self._from_sink = self._sink(self._take())
            except Exception as error:
                self._from_sink = error
            if self._from_sink:  # The reader is woken only if it has something to wait for, or to raise.
                self._sink = None
                self._wake()
        elif self.streams and self._unread:
            if self.paced and self._unread_nbytes > _MAX_UNREAD_NBYTES:
                self._paused = True
                self._connection.transport.pause_reading()
            self._wake()

    def _refuse(self, excess: str) -> None:
        self._unread.clear()  # Freed now, since the client's request may go on to another try.
        self.complete = False
        self.fail(bad_answer(self.server, excess))

    def _connection_lost(self, *, cleanly: bool) -> None:
        self.complete = cleanly and self.status >= 200 and not self.framed
        self.fail(cut_short(self.server))

    def _resume_reading(self) -> None:
        if self._paused and self._connection:
            self._paused, self._last_heard = False, time.monotonic()
            self._connection.transport.resume_reading()

    def _end(self, *, reusable: bool) -> None:
        server, connection = self.server, self._connection
        self._parser = self._connection = None
        self.ended = True
        server.requests.remove(self)
        if connection:
            connection.request = None
            # A server may answer before it has read the whole request.
            if reusable and not connection.transport.get_write_buffer_size():
                server._idle[connection] = self._last_heard
            else:
                connection.transport.abort()
        self._wake()

    def _wait_for_data(self) -> asyncio.Future[None]:
        if self.error:
            raise copy.copy(self.error)
        self._reader = asyncio.get_running_loop().create_future()
        return self._reader

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
