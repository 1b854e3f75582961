"""What the flows share: when to hand over at all, and waiting for two workers at once."""

import abc
import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from ..._util.tasks import Tasks
from ...control.address import Address
from ..answers import Answer
from ..attempt import Attempt
from ..calls import Call
from ..context import Context
from ..engines import VLLM
from ..exchange import Exchange
from ..fleet.workers import NBYTES_PER_TOKEN
from ..joining import wants_prompt_logprobs, with_cached_tokens, with_prompt_logprobs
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

    async def start(self, stack: contextlib.AsyncExitStack) -> None:
        """Closing `stack` waits for the work that requests have left behind."""
        stack.push_async_callback(self._tasks.wait)

    async def begin(self, attempt: Attempt) -> Answer:
        """Make one try, and return when the decode worker begins to answer. Raises Failure."""
        protocol, with_logprobs = attempt.request.protocol, wants_prompt_logprobs(attempt.request)
        # For the prompt's log-probabilities, vLLM's decode computes the whole prompt anyway.
        if attempt.only or (self.engine is VLLM and (with_logprobs or self._skips_prefill(attempt))):
            return await attempt.ask_alone("decode")
        answer = await self.hand_over(attempt)
        if attempt.prefill and protocol.prompt_usage and (answer.rest or b'"cache' in answer.body):
            answer = await with_cached_tokens(answer, attempt.first_prefill or attempt.prefill, protocol)
        if attempt.prefill and with_logprobs:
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

    def _skips_prefill(self, attempt: Attempt) -> bool:
        request, least = attempt.request, self._settings.min_prefill_tokens
        return bool(
            (not self.serves_background and request.value("background"))
            or (least and len(request.prompt) < least * NBYTES_PER_TOKEN)
            or (
                self._settings.prefill_optional
                and all(each.failing for each in attempt.pool.paired["prefill"])
            )
        )


def run_beside(attempt: Attempt, prefill: Call, decode: Call) -> None:
    """Prefill's failure is decode's too, which would wait for blocks that never come, unless it has a token."""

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
