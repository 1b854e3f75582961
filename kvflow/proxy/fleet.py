"""The workers as they come and go, and their health."""

import asyncio
import errno

from .._util.log import log
from .._util.tasks import Tasks
from ..control.connection import REACH_ADVICE
from .failures import Failure, ProxyError, shutting_down
from .routing import Worker, WorkerSet
from .settings import Settings
from .urls import Role, Url

_CHECKS_TO_EJECT = 3
_ADDRESS_ADVICE = f"once it has started, {REACH_ADVICE}"


class Fleet:
    def __init__(self, settings: Settings) -> None:
        self.prefill, self.decode = WorkerSet("prefill"), WorkerSet("decode")
        self.by_role: dict[Role, WorkerSet] = {"prefill": self.prefill, "decode": self.decode}
        self._settings = settings
        self._monitors = Tasks("kvflow-proxy")

    @property
    def workers(self) -> list[Worker]:
        return [*self.decode.workers.values(), *self.prefill.workers.values()]

    def add(self, role: Role, url: Url, *, max_checks: int | None = None, trusted: bool = False) -> Worker:
        """Unless `trusted`, it is used once it passes a check, or dropped after `max_checks` failures."""
        workers = self.by_role[role].workers
        if worker := workers.get(url.name):
            worker.draining = False
            worker.url = url if url.bootstrap_port else worker.url
        else:
            worker = workers[url.name] = Worker(role, url, healthy=trusted)
            self._monitors.start(self._monitor(worker, max_checks))
        return worker

    def remove(self, role: Role, url: Url) -> Worker | None:
        """It gets no new request, and is dropped once its current ones have ended."""
        if worker := self.by_role[role].workers.get(url.name):
            worker.draining = True
        return worker

    def abort_requests(self) -> None:
        for worker in self.workers:
            worker.abort_requests(shutting_down())

    async def close(self) -> None:
        self._monitors.cancel()
        await self._monitors.wait()
        self.abort_requests()
        for worker in self.workers:
            self._forget(worker)

    async def check(self, worker: Worker) -> str | None:
        """Mark the worker healthy if it passes a health check. Otherwise say why it failed."""
        try:
            async with asyncio.timeout(self._settings.health_timeout):
                await self._get_health(worker)
        except (Failure, TimeoutError) as error:
            if not worker.healthy and _is_silence(error):  # Frozen or cut off: its requests would hang.
                self._abort_silent_requests(worker, self._settings.health_timeout)
            return str(error) or "it did not answer in time"
        if not worker.healthy:
            log.info("%s is healthy", worker)
        worker.healthy, worker.consecutive_failures = True, 0
        return None

    async def _get_health(self, worker: Worker) -> None:
        try:
            await worker.ask("GET", "/health", self._settings.worker_authorization)
        except Failure as failure:
            if failure.status not in (404, 405):
                raise
            await worker.ask("GET", "/v1/models", self._settings.worker_authorization)

    async def _monitor(self, worker: Worker, max_checks: int | None) -> None:
        in_a_row, new = 0, not worker.healthy
        while worker.requests or not worker.draining:
            if problem := await self.check(worker):
                in_a_row += 1
                worker.consecutive_failures += 1
                worker.failed_checks += 1
            else:
                in_a_row, max_checks, new = 0, None, False
            if new and in_a_row == 1:
                log.warning("%s gets no requests yet: %s; %s", worker, problem, _ADDRESS_ADVICE)
            if worker.healthy and in_a_row >= _CHECKS_TO_EJECT:
                log.warning("%s gets no requests until it is healthy: %s", worker, problem)
                worker.healthy = False
            if in_a_row == max_checks and not worker.healthy:
                log.warning("%s never became healthy, and is given up: %s", worker, problem)
                break
            self._abort_silent_requests(worker, self._settings.worker_timeout)
            worker.close_idle()
            worker.errors = worker.errors * 3 // 4
            await asyncio.sleep(self._settings.health_interval)
        self._forget(worker)

    def _abort_silent_requests(self, worker: Worker, limit: float) -> None:
        error = ProxyError(504, "worker_timeout", f"{worker} was silent for {limit:g} s", culprit=worker)
        worker.abort_requests(error, silent_for=limit)

    def _forget(self, worker: Worker) -> None:
        del self.by_role[worker.role].workers[worker.url.name]
        worker.close_idle(older_than=0)


def _is_silence(error: Exception) -> bool:
    """A timeout, or no route. A refused connection is not: a stopping server still finishes its requests."""
    cause = error.__cause__ if isinstance(error, Failure) else error
    no_route = isinstance(cause, OSError) and cause.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH)
    return no_route or isinstance(cause, TimeoutError)
