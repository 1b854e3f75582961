"""aiohttp's server, changed to answer malformed HTTP with the proxy's JSON error."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import ContentEncodingError, HttpProcessingError

from .failures import bad_request


@contextlib.asynccontextmanager
async def running(app: web.Application, shutdown_timeout: float) -> AsyncIterator[web.BaseRunner]:
    """Start the application, and give a runner for its sites."""
    async with contextlib.AsyncExitStack() as stack:
        # An AppRunner takes no server of ours, so it only starts and stops the application.
        lifetime = web.AppRunner(app)
        await lifetime.setup()
        stack.push_async_callback(lifetime.cleanup)
        plain = lifetime.server
        assert plain
        server = _Server(
            plain.request_handler, request_factory=plain.request_factory, handler_cancellation=True
        )
        runner = web.ServerRunner(server, shutdown_timeout=shutdown_timeout)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        yield runner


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
