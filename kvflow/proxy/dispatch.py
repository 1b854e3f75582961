"""Tries at one hand-off, until a decode worker begins to answer."""

import asyncio

from .._util.log import log
from ..metrics import MetricSet
from .answers import Answer
from .attempt import Attempt
from .failures import Failure, WorkerError
from .fleet import Fleet
from .flows import Flow
from .routing import Worker
from .settings import Settings

_MAX_RETRY_DELAY = 5.0
_CLIENTS_FAULTS = (400, 413, 422)


class Dispatcher:
    def __init__(self, flow: Flow, fleet: Fleet, settings: Settings, metric_set: MetricSet) -> None:
        self._flow = flow
        self._fleet = fleet
        self._settings = settings
        self._metric_set = metric_set
        metric_set.count("proxy_retries", by=0)

    async def begin(self, attempt: Attempt) -> Answer:
        """Every try starts from a new prefill. The caller ends the last one."""
        retries, delay = self._settings.max_retries, self._settings.retry_delay
        while True:
            self._fleet.prefill.require()
            self._fleet.decode.require()
            try:
                return await self._flow.begin(attempt)
            except Failure as failure:
                attempt.end()
                attempt.failed.add(failure.culprit)
                if isinstance(failure.culprit, Worker) and failure.status not in _CLIENTS_FAULTS:
                    failure.culprit.errors += 1
                if not (retries and self._may_help(failure, attempt)):
                    raise
                log.info("trying request %s again: %s", attempt.request.id, failure)
            self._metric_set.count("proxy_retries")
            await asyncio.sleep(delay)
            retries, delay = retries - 1, min(2 * delay, _MAX_RETRY_DELAY)

    def _may_help(self, failure: Failure, attempt: Attempt) -> bool:
        worker = failure.culprit
        if not isinstance(worker, Worker) or (failure.status < 500 and failure.status != 429):
            return False
        ready = self._fleet.by_role[worker.role].ready()
        if isinstance(failure, WorkerError) or failure.status == 504:  # That worker would fail again.
            return any(other not in attempt.failed for other in ready)
        return bool(ready)
