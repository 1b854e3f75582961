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

from ..control.address import Address
from .failures import Failure, ProxyError, WorkerError, bad_answer, cut_short
from .urls import Url

_CONNECT_TIMEOUT = 5.0
# Below uvicorn's 5 s, so that a connection is not reused just as the server closes it.
_MAX_IDLE = 3.0
_MAX_UNREAD_NBYTES = 64 << 10
_MAX_WHOLE_NBYTES = 256 << 20
_MAX_HEAD_NBYTES = 1 << 20

# These describe one connection or one message's framing, so they do not cross the proxy.
HOP_HEADERS = frozenset(
    {"connection", "content-length", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
    | {"date", "expect", "host", "proxy-authenticate", "proxy-authorization", "proxy-connection", "server"}
)

# Making one reads the system's certificates, which takes tens of milliseconds.
_tls_context = functools.cache(ssl.create_default_context)


class UpstreamServer:
    def __init__(self, url: Url, title: str) -> None:
        self.url = url
        self.requests: set[UpstreamRequest] = set()
        self.load = 0.0
        self.consecutive_failures = 0  # Failed connects and health checks since the last good check.
        self.on_another_host = False  # As of the last connection.
        self._title = title
        self._idle: dict[_Connection, float] = {}
        self._host = f"Host: {url.address}\r\n".encode()

    def __str__(self) -> str:
        return f"{self._title} {self.url.name}"

    async def open(self, weight: float = 0) -> "UpstreamRequest":
        """Connect for a request that is not sent yet. It adds `weight` to the load until it ends."""
        request = UpstreamRequest(self, weight)
        try:
            request._attach(self._reuse() or await self._connect())
        except BaseException:
            request.close()
            raise
        return request

    async def ask(self, method: str, target: str, headers: bytes, body: bytes = b"") -> "UpstreamRequest":
        """Send a request, and read all of its answer. Raises Failure unless it succeeds."""
        with contextlib.closing(await self.open()) as request:
            request.send(method, target, headers, body)
            await request.finish()
            return request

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
        tls = _tls_context() if self.url.tls else None
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                loop = asyncio.get_running_loop()
                await loop.create_connection(lambda: connection, host, port, ssl=tls)
        except OSError as error:
            self.consecutive_failures += 1
            cause = os.strerror(error.errno) if isinstance(error, ConnectionError) and error.errno else error
            message = f"cannot reach {self}: {str(cause) or 'timed out'}"
            raise ProxyError(502, "worker_unreachable", message, culprit=self) from error
        near, far = map(connection.transport.get_extra_info, ("sockname", "peername"))
        if near and far:  # A connection to one of this host's addresses comes from that address, or loopback.
            self.on_another_host = near[0] != far[0] and not Address(far[0], 0).loopback
        return connection


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport
    request: "UpstreamRequest | None" = None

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
    """One request and its answer. It has one reader at a time."""

    def __init__(self, server: UpstreamServer, weight: float) -> None:
        self.server = server
        self.status = 0
        self.headers: list[tuple[str, str]] = []
        self.streams = False  # The answer is a successful event stream.
        self.framed = False  # It has a length or chunks. Otherwise it ends when the connection does.
        self.complete = False
        self._weight = weight
        self._connection: _Connection | None = None
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._unread: list[bytes] = []
        self._unread_nbytes = 0
        self._declared_nbytes = 0
        self._head_nbytes = 0  # All that has come since the last piece of the body, so trailers too.
        self._error: Exception | None = None
        self._reader: asyncio.Future[None] | None = None
        self._last_heard = time.monotonic()
        self._paused = self._half_closed = self._keep_alive = False
        server.requests.add(self)
        server.load += weight

    @property
    def body(self) -> bytes:
        """What has arrived and was not taken by `chunk`."""
        body = b"".join(self._unread)
        if len(self._unread) > 1:
            self._unread = [body]  # Frees the pieces.
        return body

    def send(self, method: str, target: str, headers: bytes, body: bytes) -> None:
        """If the connection has broken meanwhile, the error is raised by the next read."""
        if self._connection and not self._connection.transport.is_closing():
            line = f"{method} {self.server.url.path}{target} HTTP/1.1\r\nContent-Length: {len(body)}\r\n"
            head = line.encode(errors="surrogateescape") + self.server._host + headers + b"\r\n"
            self._connection.transport.writelines((head, body))

    async def begin(self) -> None:
        """Wait for the first bytes of a stream, or for all of any other answer. Raises Failure."""
        while not (self.complete or (self.streams and self._unread)):
            await self._wait_for_data()
        if self.status >= 300:
            message = f"{self.server} answered {self.status}"
            raise WorkerError(message, self.status, self.headers, self.body, self.server)

    async def finish(self) -> None:
        """Wait for all of the answer, which stays in `body`. Raises Failure."""
        await self.begin()
        while not self.complete:
            self._resume_reading()
            await self._wait_for_data()

    async def chunk(self) -> bytes:
        """Take what has arrived, waiting if there is nothing. Empty at the end. Raises Failure."""
        while not (self._unread or self.complete):
            await self._wait_for_data()
        chunk = b"".join(self._unread)
        self._unread.clear()
        self._unread_nbytes = 0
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
        if self._parser:
            # A traceback would put the callers' frames, with their bodies, in a reference cycle.
            self._error = copy.copy(error)
            self._end(reusable=False)

    def close(self) -> None:
        if self._parser:
            self.fail(ProxyError(502, "worker_lost", f"the call to {self.server} was given up"))

    def on_message_begin(self) -> None:
        if self.complete:
            raise httptools.HttpParserError("a second answer")

    def on_header(self, raw_name: bytes, raw_value: bytes) -> None:
        name, value = raw_name.decode("latin-1"), raw_value.decode(errors="replace")
        lower = name.lower()
        if lower not in HOP_HEADERS:
            self.headers.append((name, value))
            self.streams |= lower == "content-type" and value.lower().startswith("text/event-stream")
        elif lower in ("content-length", "transfer-encoding"):
            self.framed = True
            if lower == "content-length" and value.strip().isdecimal():
                self._declared_nbytes = int(value)

    def on_headers_complete(self) -> None:
        assert self._parser
        self.status, self._keep_alive = self._parser.get_status_code(), self._parser.should_keep_alive()
        self.streams &= self.status == 200

    def on_body(self, piece: bytes) -> None:
        self._unread.append(piece)
        self._unread_nbytes += len(piece)
        self._head_nbytes = 0

    def on_message_complete(self) -> None:
        self.complete = self.status >= 200

    def _attach(self, connection: _Connection) -> None:
        self._connection, connection.request = connection, self
        if self._error or connection.transport.is_closing():
            self._connection_lost(cleanly=False)
            connection.transport.abort()
            assert self._error
            raise copy.copy(self._error)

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
        if excess := self._excess():
            self._unread.clear()  # Freed now, since the client's request may go on to another try.
            self.complete = False
            self.fail(bad_answer(self.server, excess))
        elif self.complete:
            self._resume_reading()
            self._end(reusable=self._keep_alive and not self._half_closed)
        elif self.streams and self._unread:
            if self._unread_nbytes > _MAX_UNREAD_NBYTES:
                self._paused = True
                self._connection.transport.pause_reading()
            self._wake()

    def _excess(self) -> str | None:
        declared = self._declared_nbytes if self.status and not self.streams else 0
        if max(self._unread_nbytes, declared) > _MAX_WHOLE_NBYTES:
            return f"more than {_MAX_WHOLE_NBYTES:,} bytes at once"
        if self._head_nbytes > _MAX_HEAD_NBYTES:
            return f"more than {_MAX_HEAD_NBYTES:,} bytes of headers"
        return None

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
        server.requests.remove(self)
        server.load = server.load - self._weight if server.requests else 0.0
        if connection:
            connection.request = None
            # A server may answer before it has read the whole request.
            if reusable and not connection.transport.get_write_buffer_size():
                server._idle[connection] = self._last_heard
            else:
                connection.transport.abort()
        self._wake()

    def _wait_for_data(self) -> asyncio.Future[None]:
        if self._error:
            raise copy.copy(self._error)
        self._reader = asyncio.get_running_loop().create_future()
        return self._reader

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
