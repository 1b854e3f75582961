"""The server for clients. Its writes are plain calls, so a stream's chunk needs no task to be woken."""

import asyncio
import contextlib
import http
import socket
import time
import zlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, cast

import httptools

from ..encoding import encode
from ..failures import JSON, Failure, bad_request
from ..protocols import PLAIN
from .bodies import bad_encoding
from .downstream import Downstream

Handler = Callable[[Downstream], Coroutine[None, None, None]]

BACKLOG = 4096

_MAX_HEAD_NBYTES = 64 << 10
_MAX_UNREAD_NBYTES = 1 << 20
_MAX_SENT_AHEAD = 4
# Above load balancers' own, so that it is they who close a connection, and no request is lost on it.
_MAX_IDLE = 3600.0
# How long a client may go on sending after its answer. Closing at once could take the answer from it.
_LINGER = 10.0
# How long requests that a drain has aborted get to send their errors.
_SHUTDOWN_TIMEOUT = 1.0

# A smaller body is copied, so that it goes in one write with its head.
_MAX_COPIED_NBYTES = 64 << 10

_CHUNK = b"%x\r\n%b\r\n"
_PHRASES = {status.value: status.phrase.encode() for status in http.HTTPStatus}
_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}


@contextlib.asynccontextmanager
async def serving(handler: Handler, listeners: list[socket.socket]) -> AsyncIterator[None]:
    """`handler` answers each request, and is cancelled if its client leaves. It must not raise."""
    loop = asyncio.get_running_loop()
    connections: set[_Connection] = set()

    async def close_idle() -> None:
        while True:
            await asyncio.sleep(_MAX_IDLE / 60)
            since = time.monotonic() - _MAX_IDLE
            for connection in [each for each in connections if each.idle_since < since]:
                connection.transport.abort()

    sweep, servers = asyncio.create_task(close_idle(), name="kvflow-proxy"), []
    try:
        for sock in listeners:
            made = loop.create_server(lambda: _Connection(handler, connections), sock=sock, backlog=BACKLOG)
            servers.append(await made)
        yield
    finally:
        sweep.cancel()
        for server in servers:
            server.close()
        try:
            if tasks := [each.task for each in connections if each.task]:
                await asyncio.wait(tasks, timeout=_SHUTDOWN_TIMEOUT)
        finally:
            tasks = [each.task for each in connections if each.task]
            for connection in list(connections):
                connection.shut()
        await asyncio.wait([sweep, *tasks])


class _Connection(asyncio.Protocol):
    __slots__ = (
        *("__weakref__", "_arriving", "_connections", "_handler", "_head_nbytes", "_lines", "_loop"),
        *("_parser", "_paused", "_url", "_waiting", "_writers", "idle_since", "task", "transport"),
    )
    transport: asyncio.Transport

    def __init__(self, handler: Handler, connections: set["_Connection"]) -> None:
        self.task: asyncio.Task[None] | None = None
        self.idle_since = time.monotonic()
        self._handler, self._connections = handler, connections
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._url = b""
        self._lines: list[tuple[bytes, bytes]] = []
        self._head_nbytes = 0  # All that has come since the last head or piece of a body, so trailers too.
        self._arriving: _Request | None = None
        self._waiting: list[_Request] = []
        self._writers: list[asyncio.Future[None]] | None = None  # While the client is behind.
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # So a request is in flight until the kernel has all of its answer, and a drain cuts off no tail.
        self.transport.set_write_buffer_limits(0)
        self._connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._parser = self._arriving = None
        self._waiting.clear()
        if self.task:
            self.task.cancel()
            self.task.add_done_callback(lambda _: self._connections.discard(self))
        else:
            self._connections.discard(self)

    def shut(self) -> None:
        (self.transport.abort if self.transport.get_write_buffer_size() else self.transport.close)()

    def data_received(self, data: bytes) -> None:
        while self._parser and data:
            room = _MAX_HEAD_NBYTES - self._head_nbytes
            if not room:
                return self._refuse(f"its headers are over the limit of {_MAX_HEAD_NBYTES:,} bytes")
            piece, data = data[:room], data[room:]
            self._head_nbytes += len(piece)
            try:
                self._parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + piece[upgrade.args[0] :] + data
            except httptools.HttpParserCallbackError:
                raise
            except httptools.HttpParserError as error:  # Its message quotes nothing, so it holds no key.
                self._refuse(str(error))

    def _without_upgrade(self) -> bytes:
        """Some clients offer HTTP/2 with each request, and the parser then skips the body. So start again."""
        assert self._parser
        method, self._parser = self._parser.get_method(), httptools.HttpRequestParser(self)
        lines = b"".join(b"%b: %b\r\n" % line for line in self._lines if line[0] != b"upgrade")
        if method == b"CONNECT":
            self._refuse("the proxy makes no tunnels")
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (method, self._url, lines)
        self._url, self._lines, self._head_nbytes = b"", [], 0
        return head

    def on_url(self, piece: bytes) -> None:
        self._url += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._arriving:  # Or it is a trailer.
            self._lines.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        assert self._parser
        if not self._parser.should_upgrade():
            self._arriving = _Request(self, self._parser, self._url, self._lines)
            self._url, self._lines, self._head_nbytes = b"", [], 0
            self._waiting.append(self._arriving)
            self._serve_next()

    def on_body(self, piece: bytes) -> None:
        assert self._arriving
        self._head_nbytes = 0
        self._arriving.feed(piece)

    def on_message_complete(self) -> None:
        if self._arriving:
            self._arriving.complete = True
            self._arriving.wake()
            self._arriving, self._head_nbytes = None, 0

    def _refuse(self, why: str) -> None:
        failure = bad_request(f"the request cannot be read: {why}")
        self._parser = None
        if self._arriving:
            self._arriving.fail(failure)
        elif not self.task:
            body = encode(PLAIN.error_object(failure))
            head = b"HTTP/1.1 400 Bad Request\r\n%bContent-Length: %d\r\n" % (JSON, len(body))
            self.send(head + b"Connection: close\r\n\r\n" + body)
            self._finish()

    def _serve_next(self) -> None:
        # No sooner, since a client's leaving is seen only by reading.
        if len(self._waiting) > _MAX_SENT_AHEAD:
            self.pause_reading()
        if not self.task:
            self.idle_since = float("inf")
            self.task = self._loop.create_task(self._serve(self._waiting.pop(0)), name="kvflow-proxy")

    async def _serve(self, request: "_Request") -> None:
        try:
            await self._handler(request)
        finally:
            self.task, self.idle_since = None, time.monotonic()
            if not (request.keeps_alive and request.answered and (self._parser or self._waiting)):
                self._finish()
            elif self._waiting:
                self._serve_next()
            self.resume_reading()

    def _finish(self) -> None:
        self._parser = self._arriving = None
        self._waiting.clear()
        if not self.transport.is_closing():
            self.transport.write_eof()
            self._loop.call_later(_LINGER, self.transport.close)

    def pause_reading(self) -> None:
        if not (self._paused or self.transport.is_closing()):
            self._paused = True
            self.transport.pause_reading()

    def resume_reading(self) -> None:
        if self._paused and not (self._waiting or self.transport.is_closing()):
            self._paused = False
            self.transport.resume_reading()

    def send(self, data: bytes) -> asyncio.Future[None] | None:
        if not self.transport.is_closing():
            self.transport.write(data)
        if self._writers is None:
            return None
        self._writers.append(self._loop.create_future())
        return self._writers[-1]

    def pause_writing(self) -> None:
        self._writers = []

    def resume_writing(self) -> None:
        writers, self._writers = self._writers, None
        for writer in writers or ():
            if not writer.done():
                writer.set_result(None)


class _Request(Downstream):
    __slots__ = (
        *("_chunked", "_failure", "_inflater", "_reader", "_unread", "_unread_nbytes", "answered"),
        *("complete", "keeps_alive"),
    )
    connection: _Connection

    def __init__(
        self,
        connection: _Connection,
        parser: httptools.HttpRequestParser,
        url: bytes,
        lines: list[tuple[bytes, bytes]],
    ) -> None:
        if not url.startswith(b"/"):  # It may begin with a scheme and a host.
            url = b"/" + url.partition(b"//")[2].partition(b"/")[2]
        self.connection = connection
        self.method = parser.get_method().decode()
        self.path, _, self.query = url.decode(errors="surrogateescape").partition("?")
        self.lines, self.headers = lines, dict(lines)
        self.declared_nbytes = int(self.headers.get(b"content-length", 0))
        self.sent_nbytes = 0
        self.complete = self.answered = False
        self._chunked = parser.get_http_version() == "1.1"
        self.keeps_alive = self._chunked and parser.should_keep_alive()
        self._unread: list[bytes] = []
        self._unread_nbytes = 0
        self._reader: asyncio.Future[None] | None = None
        self._failure: str | None = None
        self._inflater: Any = None

    def extra_info(self, name: str) -> Any:
        return self.connection.transport.get_extra_info(name)

    def feed(self, piece: bytes) -> None:
        self._unread.append(piece)
        self._unread_nbytes += len(piece)
        if self._unread_nbytes > _MAX_UNREAD_NBYTES:
            self.connection.pause_reading()
        self.wake()

    def fail(self, failure: Failure) -> None:
        self._failure = str(failure)
        self.wake()

    def wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def take(self) -> bytes | None:
        if self._failure:
            raise bad_request(self._failure)
        piece = b"".join(self._unread)
        self._unread.clear()
        self._unread_nbytes = 0
        self.connection.resume_reading()
        if b"content-encoding" in self.headers:
            piece = self._inflate(piece)
        return piece if piece or not self.complete else None

    def _inflate(self, piece: bytes) -> bytes:
        """A bounded amount at a time, since a small body can inflate to any size."""
        encoding = self.headers[b"content-encoding"].lower()
        if encoding in (b"identity", b""):
            return piece
        try:
            self._inflater = inflater = self._inflater or zlib.decompressobj(_WINDOW_BITS[encoding])
            piece = inflater.decompress(inflater.unconsumed_tail + piece, _MAX_UNREAD_NBYTES)
        except (KeyError, zlib.error):
            raise bad_encoding() from None
        if inflater.unused_data or (self.complete and not (piece or inflater.eof)):
            raise bad_encoding()
        return piece

    def more(self) -> asyncio.Future[None]:
        if self._chunked and self.headers.pop(b"expect", b"").lower() == b"100-continue":
            self.connection.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._reader = asyncio.get_running_loop().create_future()
        return self._reader

    def close_afterwards(self) -> None:
        self.keeps_alive = False

    def _head(self, status: int, headers: bytes) -> bytes:
        self.keeps_alive &= self.complete
        closing = b"" if self.keeps_alive else b"Connection: close\r\n"
        return b"HTTP/1.1 %d %b\r\n%b%b\r\n" % (status, _PHRASES.get(status, b""), headers, closing)

    def respond(self, status: int, headers: bytes, body: bytes) -> asyncio.Future[None] | None:
        head = self._head(status, b"%bContent-Length: %d\r\n" % (headers, len(body)))
        self.sent_nbytes, self.answered = len(head) + len(body), True
        if self.method == "HEAD":
            return self.connection.send(head)
        if len(body) > _MAX_COPIED_NBYTES:
            self.connection.send(head)
            return self.connection.send(body)
        return self.connection.send(head + body)

    def begin(self, headers: bytes, chunk: bytes) -> asyncio.Future[None] | None:
        head = self._head(200, headers + b"Transfer-Encoding: chunked\r\n" * self._chunked)
        self.sent_nbytes = len(head) + len(chunk)
        return self.connection.send(head + (_CHUNK % (len(chunk), chunk) if self._chunked else chunk))

    def write(self, chunk: bytes) -> asyncio.Future[None] | None:
        self.sent_nbytes += (nbytes := len(chunk))
        return self.connection.send(_CHUNK % (nbytes, chunk) if self._chunked else chunk)

    def end(self) -> asyncio.Future[None] | None:
        self.answered = True
        return self.connection.send(b"0\r\n\r\n" * self._chunked)
