"""Reading requests' bodies, within a limit for each and one for all."""

import asyncio

from ..._native import SharedCounters
from ..failures import ProxyError, bad_request, too_large, too_many
from .downstream import Downstream

_MAX_PAUSE_IN_BODY = 60.0
# A budget is the greater of these.
_MIN_NBYTES = 2 << 30
_LARGEST_BODIES = 32


class Budget:
    """A limit on all bodies together, since `max_in_flight` times `max_body` is more than a host has."""

    def __init__(self, max_body_nbytes: int, counters: SharedCounters, counter: int) -> None:
        self.max_nbytes = max(_MIN_NBYTES, _LARGEST_BODIES * max_body_nbytes)
        self.counters, self.counter = counters, counter


class Charge:
    """The bytes that one request has taken from a budget."""

    __slots__ = ("_budget", "_nbytes")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._nbytes = 0

    def grow_to(self, nbytes: int) -> None:
        if (growth := nbytes - self._nbytes) > 0:
            budget, self._nbytes = self._budget, nbytes
            if budget.counters.add(budget.counter, growth) > budget.max_nbytes:
                raise too_many(f"the proxy holds {budget.max_nbytes:,} bytes of bodies at once")

    def close(self) -> None:
        self._budget.counters.add(self._budget.counter, -self._nbytes)
        self._nbytes = 0


async def read_body(client: Downstream, max_nbytes: int, charge: Charge | None = None) -> bytes:
    """Only bytes that have arrived are charged, so a Content-Length alone cannot use up the budget."""
    nbytes = 0
    pieces: list[bytes] = []
    try:
        while nbytes <= max_nbytes >= client.declared_nbytes:
            if charge:
                charge.grow_to(nbytes)
            if (piece := client.take()) is None:
                return b"".join(pieces)
            if piece:
                pieces.append(piece)
                nbytes += len(piece)
            else:
                async with asyncio.timeout(_MAX_PAUSE_IN_BODY):
                    await client.more()
    except TimeoutError:
        raise ProxyError(408, "request_timeout", "the rest of the body did not arrive") from None
    finally:
        pieces.clear()  # An error's traceback would keep these.
    raise too_large("the body", max_nbytes)


def bad_encoding() -> ProxyError:
    return bad_request("the body cannot be decoded by its Content-Encoding; send gzip, or none")
