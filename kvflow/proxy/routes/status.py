"""The routes that say how the proxy and its fleet are."""

import asyncio
from urllib.parse import unquote

from ..answers import Answer
from ..context import Context
from ..events import Event, object_of, objects_at
from ..exchange import Exchange
from ..failures import Failure, ProxyError, no_worker
from ..fleet.fleet import Pool
from ..fleet.workers import Worker
from ..processes.team import LEADER
from ..urls import ROLES


class Status:
    def __init__(self, context: Context) -> None:
        self._context, self._fleet, self._admission = context, context.fleet, context.admission

    async def healthcheck(self, exchange: Exchange) -> None:
        """The proxy is alive."""
        counts = {f"{role}_instances": len(self._fleet.ready(role)) for role in ROLES}
        status, code = ("draining", 503) if self._admission.draining else ("ok", 200)
        await exchange.send_json({"status": status, **counts, "request_num": self._admission.in_flight}, code)

    async def health(self, exchange: Exchange) -> None:
        """The proxy can serve a request, for some model."""
        pool = Pool(each for each in self._fleet.workers.values() if each.ready and not each.failing)
        if not self._context.settings.prefill_optional and not pool.paired["decode"]:
            raise pool.unpaired()
        if not pool.workers["decode"]:
            raise pool.lacking("decode")
        await self.healthcheck(exchange)

    async def metrics(self, exchange: Exchange) -> None:
        self._context.auth.check_client(exchange.client)
        accept = exchange.client.headers.get(b"accept", b"").decode("latin-1")
        content_type, page = await self._context.team.call(LEADER, "metrics", accept)
        await exchange.send(Answer(200, f"Content-Type: {content_type}\r\n".encode(), page))

    async def models(self, exchange: Exchange) -> None:
        await exchange.send_json({"object": "list", "data": await self._cards(exchange)})

    async def model(self, exchange: Exchange) -> None:
        name = unquote(exchange.client.path.removeprefix("/v1/models/"))
        for card in await self._cards(exchange):
            if card.get("id") == name:
                return await exchange.send_json(card)
        raise ProxyError(404, "model_not_found", f"no worker serves the model {name!r:.200}")

    async def _cards(self, exchange: Exchange) -> list[Event]:
        """They are asked for again, since it is for the workers to say whether this client may see them."""
        authorization = self._context.auth.authorize_client(exchange.client)
        alike: dict[frozenset[str], list[Worker]] = {}
        for worker in sorted(
            self._fleet.ready("decode") + self._fleet.ready("prefill"), key=lambda each: each.failing
        ):
            alike.setdefault(worker.state.description.models, []).append(worker)
        results = await asyncio.gather(*(self._listing(workers, authorization) for workers in alike.values()))
        cards: dict[str, Event] = {}
        for card in (card for result in results if isinstance(result, list) for card in result):
            cards.setdefault(str(card.get("id")), card)
        if not any(isinstance(result, list) for result in results):
            raise next(
                (each for each in results if isinstance(each, Failure)), no_worker("no worker is healthy")
            )
        return list(cards.values())

    async def _listing(self, workers: list[Worker], authorization: bytes) -> list[Event] | Failure:
        """That of the first worker that answers."""
        timeout = self._context.settings.health_timeout
        for worker in workers:
            try:
                return objects_at(
                    object_of((await worker.ask("GET", "/v1/models", authorization, timeout=timeout)).body),
                    "data",
                )
            except Failure as error:
                failure, error.blamed = error, True
        return failure
