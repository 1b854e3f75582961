"""The proxy as an aiohttp application."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, cast

from aiohttp import web

from .bodies import bad_encoding
from .downstream import Downstream, limit_pause_in_reading
from .server import Handler


def application(handler: Handler) -> web.Application:
    async def handle(request: web.Request) -> web.StreamResponse:
        if sock := request.get_extra_info("socket"):
            with contextlib.suppress(OSError):  # It is not TCP, or has just closed.
                limit_pause_in_reading(sock)
        client = _Request(request)
        await handler(client)
        return client.response

    app = web.Application()
    app.router.add_route("*", "/{route:.*}", handle)
    return app


class _Request(Downstream):
    def __init__(self, request: web.Request) -> None:
        resource = request.match_info.route.resource
        assert resource
        self.prefix = resource.canonical.removesuffix("/{route}")
        self.method, self.connection = request.method, request.task
        self.path, self.query = (
            request.rel_url.raw_path.removeprefix(self.prefix),
            request.rel_url.raw_query_string,
        )
        self.lines = [(name.lower(), value) for name, value in request.raw_headers]
        self.headers = dict(self.lines)
        self.declared_nbytes, self.sent_nbytes = request.content_length or 0, 0
        self.response = web.StreamResponse()
        self._request = request
        self._handler = cast(asyncio.Task[None], asyncio.current_task())
        self._piece = b""
        self._last_write: asyncio.Future[None] | None = None

    def extra_info(self, name: str) -> Any:
        return self._request.get_extra_info(name)

    def take(self) -> bytes | None:
        piece, self._piece = self._piece, b""
        return piece if piece or not self._request.content.at_eof() else None

    async def more(self) -> None:
        try:
            self._piece = await self._request.content.readany()
        except web.RequestPayloadError:
            self.response.force_close()
            raise bad_encoding() from None
        except ConnectionError:  # The client has left, and aiohttp was not told to cancel for that.
            raise asyncio.CancelledError from None

    def close_afterwards(self) -> None:
        self.response.force_close()

    def respond(self, status: int, headers: bytes, body: bytes) -> asyncio.Future[None]:
        self.response.set_status(status)
        self.response.content_length = self.sent_nbytes = len(body)
        self._add(headers)
        return self._in_turn(self.response.write_eof, b"" if self.method == "HEAD" else body)

    def begin(self, headers: bytes, chunk: bytes) -> asyncio.Future[None]:
        self._add(headers)
        return self.write(chunk)

    def _add(self, headers: bytes) -> None:
        self.sent_nbytes += len(headers)
        for line in headers.splitlines():
            name, _, value = line.decode(errors="replace").partition(": ")
            self.response.headers.add(name, value)

    def write(self, chunk: bytes) -> asyncio.Future[None]:
        self.sent_nbytes += len(chunk)
        return self._in_turn(self.response.write, chunk)

    def end(self) -> asyncio.Future[None]:
        return self._in_turn(self.response.write_eof, b"")

    def _in_turn(self, write: Callable[[bytes], Awaitable[None]], data: bytes) -> asyncio.Future[None]:
        """A sink may be called again before its last future is done, but aiohttp takes one at a time."""

        async def after(earlier: asyncio.Future[None] | None) -> None:
            if earlier:
                await asyncio.wait([earlier])
            try:
                await self.response.prepare(self._request)
                await write(data)
            except ConnectionError:  # As aiohttp does itself, with handler_cancellation.
                self._handler.cancel()

        self._last_write = asyncio.create_task(after(self._last_write), name="kvflow-proxy")
        return self._last_write
