"""The routes that go to workers: admission, dispatch, and the answer's relay."""

from collections.abc import Awaitable, Callable

from .. import fanout
from ..answers import Answer
from ..attempt import Attempt
from ..exchange import Exchange
from ..flows import Flow
from ..http.bodies import Budget, Charge, read_body
from ..processes.shared import BODY_NBYTES
from ..request import nbytes_in, parse_request
from ..resuming import answer_for
from .stored import StoredResponses


class Completions:
    def __init__(self, flow: Flow) -> None:
        self.running: dict[Exchange, list[Attempt]] = {}
        self._flow, self._context = flow, flow.context
        self._budget = Budget(
            flow.context.settings.max_body_nbytes, flow.context.team.shared.counters, BODY_NBYTES
        )
        self._stored = StoredResponses(flow.context)

    def generate(self, exchange: Exchange) -> Awaitable[None]:
        return self._serve(exchange, self._generate)

    def pass_on(self, exchange: Exchange) -> Awaitable[None]:
        return self._serve(exchange, self._pass_on)

    def pass_to_holder(self, exchange: Exchange) -> Awaitable[None]:
        return self._serve(exchange, self._pass_to_holder, has_body=False)

    async def _serve(
        self,
        exchange: Exchange,
        begin: Callable[[list[Attempt], Charge], Awaitable[Answer]],
        has_body: bool = True,
    ) -> None:
        """`begin` is given one attempt, and may put several in its place."""
        context, client = self._context, exchange.client
        authorization = context.auth.authorize_client(client)
        context.admission.enter()
        attempts = self.running[exchange] = []
        charge = Charge(self._budget)
        try:
            body = None
            if has_body and client.method == "POST":
                body = await read_body(client, context.settings.max_body_nbytes, charge)
                context.metric_set.count("proxy_bytes", "in", by=len(body))
            request = parse_request(client, exchange.protocol, exchange.id, body, authorization)
            exchange.record.model = request.model
            attempts.append(Attempt(context, exchange, request))
            await exchange.send(await begin(attempts, charge))
        finally:
            del self.running[exchange]
            for attempt in attempts:
                attempt.end()
            context.admission.leave(len(attempts) or 1)
            charge.close()

    async def _generate(self, attempts: list[Attempt], charge: Charge) -> Answer:
        [attempt], context = attempts, self._context
        request, protocol = attempt.request, attempt.request.protocol
        if protocol.follows:
            return await self._respond(attempt)
        choices, n = fanout.split(request, context.settings.max_body_nbytes)
        if len(choices) == 1:
            return await answer_for(attempt, self._flow)
        parts = [Attempt(context, attempt.exchange, choice) for choice in choices]
        context.admission.add_choices(len(choices) - 1)
        attempts[:] = parts
        charge.grow_to(sum(nbytes_in(choice.fields) for choice in choices))
        return await fanout.join(attempts, n, self._flow)

    async def _respond(self, attempt: Attempt) -> Answer:
        """Only the decode worker that stored a response can make the prompt that goes on from it."""
        if (previous := attempt.request.value(attempt.request.protocol.follows)) is not None:
            attempt.only = await self._stored.holder(previous, attempt.request)
        answer = await answer_for(attempt, self._flow)
        assert attempt.decode
        self._stored.remember(answer, attempt.decode.worker)
        return answer

    async def _pass_on(self, attempts: list[Attempt], _: Charge) -> Answer:
        [attempt] = attempts
        return await attempt.run(_ask_any)

    async def _pass_to_holder(self, attempts: list[Attempt], _: Charge) -> Answer:
        [attempt] = attempts
        attempt.only = await self._stored.holder(attempt.exchange.client.path.split("/")[3], attempt.request)
        return await attempt.run(_ask_any)


def _ask_any(attempt: Attempt) -> Awaitable[Answer]:
    """Prefill is preferred, where such work delays no stream."""
    prefills, decodes = attempt.pool.workers.values()
    usable = any(not (each.failing or each in attempt.failed) for each in prefills)
    return attempt.ask_alone("prefill" if usable or not decodes else "decode")
