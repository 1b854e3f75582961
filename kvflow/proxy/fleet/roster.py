"""The leader's list of workers: who comes and goes, and what their health checks make of them."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterable
from typing import Any

from ..._util.log import log
from ..._util.tasks import Tasks
from ...control.connection import REACH_ADVICE
from ...errors import CapacityError
from ..engines import ServingEngine
from ..processes.shared import MAX_WORKERS
from ..processes.team import Team
from ..settings import Settings
from ..urls import Role, Url
from . import dns
from .fleet import Fleet, Key
from .health import Checker, Verdict
from .workers import State, Worker

_CHECKS_TO_EJECT = 3
_ADDRESS_ADVICE = f"once it has started, {REACH_ADVICE}"

# A worker stays for as long as any source lists it. The registry is a source, and so is each DNS name.
OPERATOR = "the operator"


class Roster:
    def __init__(self, fleet: Fleet, team: Team, engine: ServingEngine, settings: Settings) -> None:
        self._fleet, self._team, self._engine, self._settings = fleet, team, engine, settings
        self._sources: dict[Key, dict[object, Url]] = {}
        self._listed: dict[object, dict[Key, Url]] = {}
        self._names: dict[Key, asyncio.Task[None]] = {}
        self._checkers: dict[Worker, Checker] = {}
        self._first_looks: set[asyncio.Future[None]] = set()
        self._changed = asyncio.Event()
        self._tasks = Tasks("kvflow-proxy")

    def start(self) -> None:
        self._tasks.start(self._keep_publishing())
        for role, url in self._settings.given:
            self.add(role, url, trusted=True)

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()

    async def settled(self, timeout: float) -> None:
        """Wait until each name has been resolved and each worker checked once, but no longer than that."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._first_looks:
                    await asyncio.wait(self._first_looks)

    async def publish(self) -> None:
        """On return, every process has the list as it was at the call, or a later one."""
        await self._team.call_others("adopt", *self._fleet.snapshot())

    async def publish_to(self, index: int) -> None:
        await self._team.call(index, "adopt", *self._fleet.snapshot())

    def add(
        self,
        role: Role,
        url: Url,
        source: object = OPERATOR,
        *,
        max_checks: int | None = None,
        trusted: bool = False,
    ) -> None:
        """Unless `trusted`, it is used once it passes a check, or dropped after `max_checks` failures.

        Raises CapacityError.
        """
        key = role, url.name
        if url.many:
            if key not in self._names:
                self._names[key] = self._tasks.start(self._follow(role, url, self._first_look()))
        elif worker := self._fleet.workers.get(key):
            self.update(worker, draining=False)
        else:
            worker = self._fleet.set(State(role, url, self._free_slot(), new_cache_id(), healthy=trusted))
            worker.scale_errors(0)  # Its slot may have been another's.
            worker.set_failing(False)
            self._checkers[worker] = Checker(worker, self._engine, self._settings)
            self._tasks.start(self._monitor(worker, max_checks, self._first_look()))
            self._changed.set()
        sources = self._sources.setdefault(key, {})
        sources[source] = _merged([url, sources.get(source, url)]) if source == OPERATOR else url
        self._restate(key)

    def remove(self, role: Role, url: Url) -> bool:
        """It gets no new request, and is dropped once its current ones have ended. Says if it was known."""
        known = self._sources.pop(key := (role, url.name), None) is not None or key in self._fleet.workers
        if following := self._names.pop(key, None):
            following.cancel()
            self.replace(key, [])
        elif worker := self._fleet.workers.get(key):
            self.update(worker, draining=True)
        return known

    def replace(self, source: object, workers: Iterable[tuple[Role, Url]]) -> None:
        """These are now all that `source` lists."""
        before, now = self._listed.pop(source, {}), {(role, url.name): url for role, url in workers}
        for key in before.keys() - now.keys():
            self._sources.get(key, {}).pop(source, None)
            if self._sources.get(key):
                self._restate(key)
            else:
                self.remove(key[0], before[key])
        for key, url in now.items():
            if before.get(key) != url:
                try:
                    self.add(key[0], url, source)
                except CapacityError as error:
                    log.warning("%s worker %s is ignored: %s", *key, error)
        if now:
            self._listed[source] = now

    def check_room(self, more: int) -> None:
        if len(self._fleet.workers) + more > MAX_WORKERS:
            raise CapacityError(f"the proxy takes {MAX_WORKERS:,} workers")

    def update(self, worker: Worker, **changes: Any) -> None:
        state = worker.state._replace(**changes)
        if state != worker.state and self._fleet.workers.get((worker.role, worker.name)) is worker:
            self._fleet.set(state)
            self._changed.set()

    async def check(self, worker: Worker) -> Verdict:
        """Mark the worker healthy if it passes."""
        verdict = await self._checkers[worker].check()
        if verdict.problem and not verdict.problem.culprit:  # It is the proxy that could not ask.
            return Verdict(verdict.description)
        state, said = worker.state, verdict.description
        worker.set_failing(bool(verdict.problem))
        if verdict.problem:
            self.update(
                worker, failed_checks=state.failed_checks + 1, frozen=verdict.silent and not state.healthy
            )
            return verdict
        if not state.healthy:
            log.info("%s is healthy", worker)
        if verdict.busy and not state.busy:
            log.warning("%s is too busy to answer its health check, and comes last in line", worker)
        peers = [rank.computed for each in self._fleet.ready(worker.role) for rank in each.ranks]
        self.update(worker, healthy=True, described=True, frozen=False, busy=verdict.busy, description=said)
        before = state.description
        if not state.healthy or (said.path, said.version) != (before.path, before.version):
            self.update(worker, cache_id=new_cache_id())
            for rank in worker.ranks:  # Or it would win every tie until it had caught up with them.
                rank.add_computed(min(peers, default=0) - rank.computed)
        return verdict

    async def _monitor(self, worker: Worker, max_checks: int | None, looked: asyncio.Future[None]) -> None:
        in_a_row, new = 0, not worker.state.healthy
        while worker.load or not worker.state.draining:
            verdict = await self.check(worker)
            if problem := verdict.problem:
                in_a_row += 1
            elif worker.state.healthy:
                in_a_row, max_checks, new = 0, None, False
            looked.cancel()
            if new and in_a_row == 1:
                log.warning("%s gets no requests yet: %s; %s", worker, problem, _ADDRESS_ADVICE)
            if worker.state.healthy and (verdict.refused or in_a_row >= _CHECKS_TO_EJECT):
                log.warning("%s gets no requests until it is healthy: %s", worker, problem)
                self.update(worker, healthy=False)
            if in_a_row == max_checks and not worker.state.healthy:
                log.warning("%s never became healthy, and is given up: %s", worker, problem)
                break
            await asyncio.sleep(self._settings.health_interval)
            worker.scale_errors(0.75)
        looked.cancel()
        del self._checkers[worker]
        self._sources.pop((worker.role, worker.name), None)
        self._fleet.drop(worker)
        self._changed.set()

    async def _follow(self, role: Role, name: Url, looked: asyncio.Future[None]) -> None:
        try:
            async for urls in dns.follow(name, self._settings.health_interval):
                self.replace((role, name.name), [(role, url) for url in urls])
                looked.cancel()
        finally:
            looked.cancel()

    def _restate(self, key: Key) -> None:
        """What a source has said of a worker goes when that source no longer lists it."""
        if worker := self._fleet.workers.get(key):
            self.update(worker, url=_merged(list(self._sources[key].values())))

    def _first_look(self) -> asyncio.Future[None]:
        looked = asyncio.get_running_loop().create_future()
        self._first_looks.add(looked)
        looked.add_done_callback(self._first_looks.discard)
        return looked

    def _free_slot(self) -> int:
        self.check_room(1)
        taken = {worker.state.slot for worker in self._fleet.workers.values()}
        return next(slot for slot in range(1, MAX_WORKERS + 1) if slot not in taken)

    async def _keep_publishing(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            await self.publish()


def _merged(urls: list[Url]) -> Url:
    port = next((url.bootstrap_port for url in urls if url.bootstrap_port), None)
    return urls[0]._replace(
        bootstrap_port=port, weights=next((url.weights for url in urls if url.weights), "")
    )


def new_cache_id() -> int:
    return 1 + secrets.randbits(63)
