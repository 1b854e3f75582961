"""Renews and declines the tickets of decode's requests, without holding up its scheduler."""

import functools
import time
from collections import OrderedDict

from ...engine.engine import Engine
from .background import Background


class Tickets:
    """Errors do not count here: a ticket that could not be renewed fails its load, and the rest expire."""

    def __init__(self, engine: Engine, background: Background, ttl: float) -> None:
        self._engine, self._background, self._ttl = engine, background, ttl
        # By request, in the order they fall due.
        self._renewals = OrderedDict[str, tuple[float, list[str]]]()

    def keep(self, name: str, tickets: list[str]) -> None:
        """Renew them at the end of this step, and then every third of the `ttl`."""
        self._renewals[name] = 0, tickets
        self._renewals.move_to_end(name, last=False)

    def forget(self, name: str) -> None:
        self._renewals.pop(name, None)

    def decline(self, tickets: list[str]) -> None:
        self._background.add(functools.partial(self._engine.decline, tickets))
        self._background.start()  # No step may follow a request that was rejected.

    def renew_due(self) -> None:
        now, due = time.monotonic(), {}
        for name, (when, tickets) in self._renewals.items():
            if when > now:
                break
            due[name] = tickets
        for name, tickets in due.items():
            self._renewals[name] = now + self._ttl / 3, tickets
            self._renewals.move_to_end(name)
            # A call for each request, so that a prefill server that is silent holds up only its own.
            self._background.add(functools.partial(self._engine.renew, tickets, self._ttl))
