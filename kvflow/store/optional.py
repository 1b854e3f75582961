"""A store for a server that can do without it."""

import contextlib
import logging
import math
from collections.abc import Sequence

from .._util.log import log
from ..control.address import parse_address
from ..errors import InvalidArgumentError
from ..registry import background
from ..registry.routes import route_to_registry
from .fleet import Fleet
from .store import Store


class OptionalStore(Store):
    """It starts while its registry is down, and joins when that is up. Until then it has no nodes.

    Any thread may read `has_nodes` and `outage`.
    """

    quiet = False  # Another process of the server logs the outages.
    has_nodes = False  # Whether a call is worth making. Only a call finds that a failing node is back.
    outage: str | None = None  # Why no node serves it now.
    _joining: contextlib.AsyncExitStack | None = None

    async def _join(self, fleet: Fleet, steps: Sequence[background.Step], timeout: float) -> None:
        async def follow() -> None:
            fleet.on_change = lambda: self._note(fleet)
            self._note(fleet)

        self._joining = contextlib.AsyncExitStack()
        steps = [self._check_address, *steps, follow]
        attempts = background.joining(steps, "the store cannot be used", background.START_TIMEOUT)
        if not await self._joining.enter_async_context(attempts):
            self._set_outage(f"{self._lowlevel.membership} has not been reached")

    async def _leave(self, drain_timeout: float) -> None:
        self.has_nodes = False
        if self._fleet and self._joining and not self._lowlevel.orphaned:
            self._fleet.on_change = None
            await self._joining.aclose()
        await super()._leave(drain_timeout)

    async def _check_address(self) -> None:
        """The engine could not, if the registry's name did not resolve when it began to listen."""
        address = self._lowlevel.engine.address
        if self._node and address and parse_address(address).loopback:
            route = await route_to_registry(self._lowlevel.registry, math.inf)
            if route.leaves_host:
                raise InvalidArgumentError(
                    f"the registry is on another host, and no other host can reach {address}, which is "
                    f"loopback; listen on {route.source}, the address that faces the registry"
                )

    def _note(self, fleet: Fleet) -> None:
        self.has_nodes = bool(fleet.members)
        if not fleet.members:
            self._set_outage(f"{self._lowlevel.membership} lists no node")
        else:
            self._set_outage("no node answers" if fleet.failing.issuperset(fleet.members) else None)

    def _set_outage(self, outage: str | None) -> None:
        if outage and not self.outage:
            level = logging.DEBUG if self.quiet else logging.WARNING
            log.log(level, "The store is out of reach, so nothing is loaded from it or saved: %s", outage)
        elif self.outage and not outage:
            log.log(logging.DEBUG if self.quiet else logging.INFO, "The store is in use again")
        self.outage = outage
