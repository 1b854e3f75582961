"""Prefill and decode at once, joined by an id: vLLM's Mooncake connector."""

import asyncio
import itertools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from .. import encoding
from ..answers import Answer
from ..attempt import Attempt
from ..context import Context
from ..failures import Failure, ProxyError
from ..request import new_id
from ..routing import Worker
from ..upstream import UpstreamServer
from ..urls import Url
from .base import BootstrappedFlow, finish_and_close


class _RankInfo(msgspec.Struct):
    engine_id: str


class _Ranks(NamedTuple):
    """A prefill worker's data-parallel ranks, which are used round robin."""

    round_robin: Iterator[tuple[int, _RankInfo]]
    failed_checks: int  # The worker's count at the query. If it grows, a restart may have changed the ids.


class TransferId(BootstrappedFlow):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._ranks: weakref.WeakKeyDictionary[Worker, _Ranks] = weakref.WeakKeyDictionary()

    async def begin(self, attempt: Attempt) -> Answer:
        request, prefiller = attempt.request, self._fleet.prefill.pick(attempt.request, attempt.failed)
        ranks = self._ranks.get(prefiller)
        if not ranks or ranks.failed_checks != prefiller.failed_checks:
            ranks = self._ranks[prefiller] = await self._query(prefiller)
        rank, engine = next(ranks.round_robin)
        transfer = {"transfer_id": f"xfer-{new_id()}"}
        to_prefill = {"do_remote_decode": True, "do_remote_prefill": False, **transfer}
        to_decode = {"do_remote_decode": False, "do_remote_prefill": True, **transfer}
        to_decode["remote_engine_id"] = engine.engine_id
        to_decode["remote_bootstrap_addr"] = f"http://{self._bootstrap_server(prefiller.url).address}"
        bodies = request.prefill_body(to_prefill), request.body(kv_transfer_params=to_decode)
        header = b"X-data-parallel-rank: %d\r\n" % rank
        try:
            prefill, decode = await self._send_to_both(attempt, prefiller, *bodies, header)
            return await self._answer_during(attempt, decode, finish_and_close(prefill))
        except Failure as failure:
            if failure.status >= 500:
                self._ranks.pop(prefiller, None)
            raise

    async def _query(self, worker: Worker) -> _Ranks:
        server = UpstreamServer(Url(self._bootstrap_server(worker.url).address), "bootstrap server")
        try:
            async with asyncio.timeout(self._settings.health_timeout):
                upstream = await server.ask("GET", "/query", b"")
            if engines := encoding.decode(upstream.body, dict[int, _RankInfo]):
                return _Ranks(itertools.cycle(sorted(engines.items())), worker.failed_checks)
            cause = f"{server} lists none"
        except (Failure, TimeoutError, ValueError) as error:
            cause = str(error) or "timed out"
        finally:
            server.close_idle(older_than=0)
        raise ProxyError(
            502, "worker_unreachable", f"cannot find the ranks of {worker}: {cause}", culprit=worker
        )
