"""aiohttp's server, which here also refuses in JSON what its parser cannot read."""

import asyncio
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import ContentEncodingError, HttpProcessingError

from .failures import bad_request


class Runner(web.AppRunner):
    async def _make_server(self) -> web.Server:
        plain = await super()._make_server()
        return _Server(
            plain.request_handler, request_factory=plain.request_factory, handler_cancellation=True
        )


class _Server(web.Server):
    def __call__(self) -> web.RequestHandler:
        no_log: Any = None  # aiohttp documents None here, but its annotation leaves it out.
        return _Connection(self, loop=asyncio.get_running_loop(), access_log=no_log)


class _Connection(web.RequestHandler):
    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if status != 400 or not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        # Not logged, as aiohttp would: its message quotes the line at fault, which may hold a key.
        if isinstance(exc, ContentEncodingError):
            message = "the proxy cannot decode that Content-Encoding; send gzip, or none"
        response = bad_request(f"the request cannot be read: {message!s:.200}").response()
        response.force_close()
        return response
