"""What the flows share: retries, and waiting for two workers at once."""

import abc
import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

from aiohttp import web

from ..._util.log import log
from ..._util.tasks import Tasks
from ...control.address import Address
from ..answers import Answer, answer_of
from ..attempt import Attempt
from ..context import Context
from ..failures import Failure, WorkerError
from ..restarts import find_restart
from ..routing import Worker
from ..upstream import UpstreamRequest
from ..urls import Role, Url
from .dialling import DialTarget

# How long a request to a worker may go on after the client's request has ended.
LINGER = 5.0
_MAX_RETRY_DELAY = 5.0
_CLIENTS_FAULTS = (400, 413, 422)


class Flow(abc.ABC):
    routes: tuple[str, ...] = ("/v1/completions", "/v1/chat/completions")
    is_vllm = True  # Its workers' streams take `return_token_ids`, and may omit a preemption.

    def __init__(self, context: Context) -> None:
        self.context = context
        self._fleet, self._settings = context.fleet, context.settings
        self._tasks = Tasks("kvflow-proxy")

    async def start(self, stack: contextlib.AsyncExitStack) -> None:
        """Closing `stack` waits for the work that requests have left behind."""
        stack.push_async_callback(self._tasks.wait)

    async def dispatch(self, attempt: Attempt) -> Answer:
        """Retry `begin`, from a new prefill, until a decode worker answers. The caller ends the last try."""
        retries, delay = self._settings.max_retries, self._settings.retry_delay
        while True:
            self._fleet.prefill.require()
            self._fleet.decode.require()
            try:
                return await self.begin(attempt)
            except Failure as failure:
                attempt.end()
                attempt.failed.add(failure.culprit)
                if isinstance(failure.culprit, Worker) and failure.status not in _CLIENTS_FAULTS:
                    failure.culprit.errors += 1
                if not (retries and self._retry_may_help(failure, attempt)):
                    raise
                log.info("trying request %s again: %s", attempt.request.id, failure)
            self.context.metric_set.count("proxy_retries")
            await asyncio.sleep(delay)
            retries, delay = retries - 1, min(2 * delay, _MAX_RETRY_DELAY)

    @abc.abstractmethod
    async def begin(self, attempt: Attempt) -> Answer:
        """Make one hand-off, and return when the decode worker begins to answer. Raises Failure."""

    def callbacks(self) -> list[web.RouteDef]:
        """The routes that workers post to."""
        return []

    async def check_addresses(self, listen: Address, given: dict[Role, list[Url]]) -> None:  # noqa: B027
        """Raise if the flow cannot work on that address, with those workers."""

    def _retry_may_help(self, failure: Failure, attempt: Attempt) -> bool:
        worker = failure.culprit
        if not isinstance(worker, Worker) or (failure.status < 500 and failure.status != 429):
            return False
        ready = self._fleet.by_role[worker.role].ready()
        if find_restart(failure.body):
            return bool(ready)
        if isinstance(failure, WorkerError) or failure.status == 504:  # That worker would fail again.
            return any(other not in attempt.failed for other in ready)
        return bool(ready)

    async def _answer_during(
        self, attempt: Attempt, decode: UpstreamRequest, prefilling: Coroutine[Any, Any, None]
    ) -> Answer:
        """Wait for decode's answer while prefill runs. Until decode begins, prefill's error fails it too."""
        begun = False

        async def run() -> None:
            try:
                await prefilling
            except Exception as error:  # Of any kind, or decode would wait for blocks that never come.
                if not begun:
                    decode.fail(error)

        def end() -> None:
            loop = asyncio.get_running_loop()
            if not task.done():
                # After a success, prefill's answer is about to arrive, and reading it keeps the connection.
                # Always by a timer, since a task that is cancelled before it starts cleans nothing up.
                timer = loop.call_later(LINGER if begun and decode.complete else 0, task.cancel)
                task.add_done_callback(lambda _: timer.cancel())

        task = self._tasks.start(run())
        attempt.add_cleanup(end)
        answer = await answer_of(decode)
        begun = True
        return answer


class BootstrappedFlow(Flow):
    """Both workers are asked at once, and decode finds prefill through prefill's bootstrap server."""

    async def check_addresses(self, listen: Address, given: dict[Role, list[Url]]) -> None:
        for url in given["prefill"]:
            await self._bootstrap_server(url).check_at_start(given["decode"])

    def _bootstrap_server(self, prefill: Url) -> DialTarget:
        address = Address(prefill.address.host, prefill.bootstrap_port or self._settings.bootstrap_port)
        remedy = "give the prefill worker by an address that faces the decode workers"
        return DialTarget(address, "the bootstrap server", remedy)

    async def _send_to_both(
        self, attempt: Attempt, prefiller: Worker, to_prefill: bytes, to_decode: bytes, header: bytes = b""
    ) -> tuple[UpstreamRequest, UpstreamRequest]:
        """Connects to both first, so that neither waits for one that is down. `header` is for prefill."""
        request = attempt.request
        prefill = await prefiller.open(request.weight)
        try:
            decoder = self._fleet.decode.pick(request, attempt.failed)
            decode = await attempt.open(decoder)
            self._bootstrap_server(prefiller.url).check(decoder)
        except BaseException:
            prefill.close()
            raise
        prefill.send("POST", request.target, request.headers + header, to_prefill)
        decode.send("POST", request.target, request.headers, to_decode)
        return prefill, decode


async def finish_and_close(upstream: UpstreamRequest) -> None:
    with contextlib.closing(upstream):
        await upstream.finish()
