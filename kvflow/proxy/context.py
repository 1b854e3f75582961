"""The state that a process's routes and its flow share."""

import asyncio
import time

from ..metrics import MetricSet
from .auth import Authorizer
from .engines import ServingEngine
from .failures import bad_request, shutting_down, too_many
from .fleet.fleet import Fleet
from .observers import Observers
from .processes.shared import DRAINING, IN_FLIGHT
from .processes.team import Team
from .settings import Settings


class Context:
    def __init__(self, settings: Settings, engine: ServingEngine, team: Team) -> None:
        self.settings, self.engine, self.team = settings, engine, team
        self.auth = Authorizer(settings)
        self.fleet = Fleet(settings, team.shared.counters)
        self.admission = Admission(settings.max_in_flight, settings.drain_quiet, team)
        self.seen_preemption = False
        self.metric_set = MetricSet()
        self.observers = Observers(self.metric_set)


class Admission:
    """Counts requests in flight, and turns away those beyond the bound or during a drain.

    With a `quiet` time, a drain turns none away. A load balancer goes on sending requests until it has heard
    of the drain, and a client for as long as its connection stays open.
    """

    def __init__(self, limit: int, quiet: float, team: Team) -> None:
        self._limit, self._quiet, self._team, self._counters = limit, quiet, team, team.shared.counters
        self._own, self._last_left = 0, 0.0
        self._idle: asyncio.Event | None = None
        team.procedures["idle"] = self._until_idle

    @property
    def in_flight(self) -> int:
        return self._counters.total(IN_FLIGHT)

    @property
    def draining(self) -> bool:
        return bool(self._counters.total(DRAINING))

    def enter(self) -> None:
        if self.draining and not self._quiet:
            raise shutting_down()
        self._take(1)

    def add_choices(self, count: int) -> None:
        """Count `count` more choices for a request that has entered."""
        if count >= self._limit:
            raise bad_request(f"a request may ask for {self._limit:,} choices, not {count + 1:,}")
        self._take(count)

    def _take(self, count: int) -> None:
        self._own += count
        if self._counters.add(IN_FLIGHT, count) > self._limit:
            self.leave(count)
            raise too_many(f"the proxy takes {self._limit:,} requests at once, and counts each choice as one")

    def leave(self, count: int) -> None:
        self._counters.add(IN_FLIGHT, -count)
        self._own -= count
        if self._idle and not self._own:
            self._last_left = time.monotonic()
            self._idle.set()

    async def drain(self) -> None:
        self._counters.add(DRAINING, 1)
        began = time.monotonic()
        while True:
            idle_since = max(began, *await self._team.call_all("idle"))
            left = idle_since + self._quiet - time.monotonic()
            if left <= 0:
                return
            await asyncio.sleep(left)

    async def _until_idle(self) -> float:
        """Give when this process's last request of the drain ended. All processes have one clock."""
        self._idle = asyncio.Event()
        if self._own:
            await self._idle.wait()
        return self._last_left
