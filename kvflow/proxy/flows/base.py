"""What the flows share: when to hand over at all, and waiting for two workers at once."""

import abc
import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from ..._util.log import Throttle
from ..._util.tasks import Tasks
from ...control.address import Address
from ..answers import Answer
from ..attempt import Attempt
from ..calls import Call
from ..context import Context
from ..engines import VLLM
from ..exchange import Exchange
from ..fleet.workers import NBYTES_PER_TOKEN
from ..joining import has_cached_tokens, wants_prompt_logprobs, with_cached_tokens, with_prompt_logprobs
from ..urls import Role, Url
from .dialling import DialTarget

# How long a request to a worker may go on after the client's request has ended.
LINGER = 5.0


class Flow(abc.ABC):
    engine = VLLM
    serves_background = False  # A hand-off still works if decode answers before it has taken the blocks.

    def __init__(self, context: Context) -> None:
        self.context = context
        self._settings = context.settings
        self._tasks = Tasks("kvflow-proxy")
        self._warnings = Throttle(logging.WARNING)

    async def start(self, stack: contextlib.AsyncExitStack) -> None:
        """Closing `stack` waits for the work that requests have left behind."""
        stack.push_async_callback(self._tasks.wait)

    async def begin(self, attempt: Attempt) -> Answer:
        """Make one try, and return when the decode worker begins to answer. Raises Failure."""
        protocol = attempt.request.protocol
        if cause := self._why_decode_alone(attempt):
            answer = await attempt.ask_alone("decode")
            self.context.metric_set.count("proxy_skipped_prefills", cause)
            return answer
        answer = await self.hand_over(attempt)
        if attempt.prefill and protocol.prompt_usage and (answer.rest or has_cached_tokens(answer.body)):
            answer = await with_cached_tokens(answer, attempt.first_prefill or attempt.prefill, protocol)
        if attempt.prefill and wants_prompt_logprobs(attempt.request):
            answer = await with_prompt_logprobs(answer, attempt.prefill, protocol)
        return answer

    @abc.abstractmethod
    async def hand_over(self, attempt: Attempt) -> Answer:
        """Like `begin`, with a prefill worker."""

    def callbacks(self) -> dict[str, Callable[[Exchange], Awaitable[None]]]:
        """The routes that workers post to."""
        return {}

    async def check_addresses(self, listen: Address) -> None:  # noqa: B027
        """Raise if the flow cannot work on that address, with the workers that were given."""

    def _given(self, role: Role) -> list[Url]:
        return [url for its_role, url in self._settings.given if its_role == role]

    def _why_decode_alone(self, attempt: Attempt) -> str | None:
        request, settings = attempt.request, self._settings
        if attempt.only:
            return "stored_response"
        if self.engine is not VLLM:
            return None
        if wants_prompt_logprobs(request):  # For those, decode computes the whole prompt anyway.
            return "prompt_logprobs"
        if not self.serves_background and request.value("background"):
            return "background"
        if (least := settings.min_prefill_tokens) and sum(
            map(len, request.prompt)
        ) < least * NBYTES_PER_TOKEN:
            return "short_prompt"
        if settings.prefill_optional and all(each.failing for each in attempt.pool.paired["prefill"]):
            self._warnings.log("no prefill worker is up for request %s, so decode does without", request.id)
            return "no_prefill_worker"
        return None


def run_beside(attempt: Attempt, prefill: Call, decode: Call) -> None:
    """Until decode has a token, it fails if prefill does. Or it would wait for blocks that never come."""

    def pass_on_failure() -> None:
        if not decode.answered and (failure := prefill.failure()):
            decode.fail(failure)

    def end() -> None:
        if decode.answered and decode.complete and not prefill.ended:
            # Prefill's answer is about to arrive, and reading it keeps the connection.
            prefill.when_ended(asyncio.get_running_loop().call_later(LINGER, prefill.close).cancel)
        else:
            prefill.close()

    prefill.when_ended(pass_on_failure)
    attempt.add_cleanup(end)


class BootstrappedFlow(Flow):
    """Both workers are asked at once, and decode finds prefill through prefill's bootstrap server."""

    async def check_addresses(self, listen: Address) -> None:
        for url in self._given("prefill"):
            await self._bootstrap_server(url).check_at_start(self._given("decode"))

    def _bootstrap_server(self, prefill: Url) -> DialTarget:
        address = Address(prefill.address.host, prefill.bootstrap_port or self._settings.bootstrap_port)
        remedy = "give the prefill worker by an address that faces the decode workers"
        return DialTarget(address, "the bootstrap server", remedy)

    async def _reach_both(self, attempt: Attempt) -> tuple[Call, Call]:
        """Neither is asked before both are reached, so that neither waits for one that is down."""
        prefill = attempt.call_prefill()
        try:
            decode = attempt.call_decode()
        except BaseException:
            prefill.close()
            raise
        run_beside(attempt, prefill, decode)
        await prefill.connect()
        await decode.connect()
        if decode.worker.on_another_host:
            self._bootstrap_server(prefill.worker.url).check(decode.worker)
        return prefill, decode
