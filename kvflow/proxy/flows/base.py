"""What the flows share."""

import abc
import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self

from aiohttp import web

from ..._util.tasks import Tasks
from ...control.address import Address
from ...metrics import MetricSet
from ..answers import Answer, answer_of
from ..attempt import Attempt
from ..fleet import Fleet
from ..routing import Worker
from ..settings import Settings
from ..upstream import UpstreamRequest
from ..urls import Role, Url
from .dialling import DialTarget

# How long a request to a worker may go on after the client's request has ended.
LINGER = 5.0


class Flow(abc.ABC):
    routes: tuple[str, ...] = ("/v1/completions", "/v1/chat/completions")
    is_vllm = True  # Its workers' streams take `return_token_ids`, and may omit a preemption.

    def __init__(self, fleet: Fleet, settings: Settings, metric_set: MetricSet) -> None:
        self._fleet = fleet
        self._settings = settings
        self._metric_set = metric_set
        self._tasks = Tasks("kvflow-proxy")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.wait()

    @abc.abstractmethod
    async def begin(self, attempt: Attempt) -> Answer:
        """Make one hand-off, and return when the decode worker begins to answer. Raises Failure."""

    def callbacks(self) -> dict[str, Callable[[web.Request], Awaitable[web.StreamResponse]]]:
        """The routes that workers post to."""
        return {}

    async def check_addresses(self, listen: Address, given: dict[Role, list[Url]]) -> None:  # noqa: B027
        """Raise if the flow cannot work on that address, with those workers."""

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

    async def _open_both(
        self, attempt: Attempt, prefiller: Worker
    ) -> tuple[UpstreamRequest, UpstreamRequest]:
        """Connect to both before sending to either, so that neither waits for one that is down."""
        prefill = await prefiller.open(attempt.request.weight)
        try:
            decoder = self._fleet.decode.pick(attempt.request, attempt.failed)
            decode = await attempt.open(decoder)
            self._bootstrap_server(prefiller.url).check(decoder)
        except BaseException:
            prefill.close()
            raise
        return prefill, decode


async def finish_and_close(upstream: UpstreamRequest) -> None:
    with contextlib.closing(upstream):
        await upstream.finish()
