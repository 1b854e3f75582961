"""Reading requests' bodies, within a limit for each and one for all."""

import asyncio

from aiohttp import web

from .failures import ProxyError, too_large, too_many

_MAX_PAUSE_IN_BODY = 60.0
# A budget is the greater of these.
_MIN_NBYTES = 2 << 30
_LARGEST_BODIES = 32


class Budget:
    """A limit on all bodies together, since `max_in_flight` times `max_body` is more than a host has."""

    def __init__(self, max_body_nbytes: int) -> None:
        self.max_nbytes = max(_MIN_NBYTES, _LARGEST_BODIES * max_body_nbytes)
        self.held_nbytes = 0


class Charge:
    """The bytes that one request has taken from a budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._nbytes = 0

    def grow_to(self, nbytes: int) -> None:
        budget, growth = self._budget, max(nbytes - self._nbytes, 0)
        if budget.held_nbytes + growth > budget.max_nbytes:
            raise too_many(f"the proxy holds {budget.max_nbytes:,} bytes of bodies at once")
        budget.held_nbytes += growth
        self._nbytes += growth

    def close(self) -> None:
        self._budget.held_nbytes -= self._nbytes
        self._nbytes = 0


async def read_body(request: web.Request, max_nbytes: int, charge: Charge | None = None) -> bytes:
    """Only bytes that have arrived are charged, so a Content-Length alone cannot use up the budget."""
    content, nbytes = request.content, 0
    pieces: list[bytes] = []
    try:
        while max(nbytes, request.content_length or 0) <= max_nbytes:
            if charge:
                charge.grow_to(nbytes)
            if content.at_eof():
                return b"".join(pieces)
            async with asyncio.timeout(None if content.is_eof() else _MAX_PAUSE_IN_BODY):
                pieces.append(await content.readany())
            nbytes += len(pieces[-1])
    except TimeoutError:
        raise ProxyError(408, "request_timeout", "the rest of the body did not arrive") from None
    except web.RequestPayloadError:
        # aiohttp will close the connection, so the client must not send its next request on it.
        message = "the body does not match its Content-Encoding or its framing"
        raise ProxyError(400, "invalid_request", message, headers=[("Connection", "close")]) from None
    finally:
        pieces.clear()  # aiohttp may keep the error, whose traceback would keep these.
    raise too_large("the body", max_nbytes)
