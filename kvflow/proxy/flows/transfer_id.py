"""Prefill and decode at once, joined by an id: vLLM's Mooncake connector."""

import itertools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from .. import encoding
from ..answers import Answer
from ..attempt import Attempt
from ..context import Context
from ..exchange import new_id
from ..failures import Failure, ProxyError, bad_request
from ..fleet.workers import Worker
from ..http.upstream import UpstreamServer
from ..urls import Url
from .base import BootstrappedFlow


class _RankInfo(msgspec.Struct):
    engine_id: str


class _Ranks(NamedTuple):
    """A prefill worker's data-parallel ranks."""

    engines: dict[int, _RankInfo]
    round_robin: Iterator[int]  # For a worker whose ranks the routing does not know.
    failed_checks: int  # The worker's count at the query. If it grows, a restart may have changed the ids.


class TransferId(BootstrappedFlow):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._ranks: weakref.WeakKeyDictionary[Worker, _Ranks] = weakref.WeakKeyDictionary()

    async def hand_over(self, attempt: Attempt) -> Answer:
        request = attempt.request
        prefill, decode = await self._reach_both(attempt)
        prefiller = prefill.worker
        ranks = self._ranks.get(prefiller)
        if not ranks or ranks.failed_checks != prefiller.state.failed_checks:
            ranks = self._ranks[prefiller] = await self._query(prefiller)
        if prefill.rank is None or prefill.rank not in ranks.engines:
            if prefill.rank is not None and prefill.rank == request.rank:
                raise bad_request(f"{prefiller} has no data-parallel rank {request.rank}")
            prefill.rank = next(ranks.round_robin)
        transfer = {"transfer_id": f"xfer-{new_id()}"}
        to_prefill = {"do_remote_decode": True, "do_remote_prefill": False, **transfer}
        to_decode = {"do_remote_decode": False, "do_remote_prefill": True, **transfer}
        to_decode["remote_engine_id"] = ranks.engines[prefill.rank].engine_id
        to_decode["remote_bootstrap_addr"] = f"http://{self._bootstrap_server(prefiller.url).address}"
        bodies = request.prefill_body(to_prefill), request.body(kv_transfer_params=to_decode)
        for call, body in zip((prefill, decode), bodies, strict=True):
            call.ask(request, body)
        try:
            return await decode.answer()
        except Failure as failure:
            if failure.status >= 500:
                self._ranks.pop(prefiller, None)
            raise

    async def _query(self, worker: Worker) -> _Ranks:
        server = UpstreamServer(Url(self._bootstrap_server(worker.url).address), "bootstrap server")
        try:
            upstream = await server.ask("GET", "/query", b"", timeout=self._settings.health_timeout)
            if engines := encoding.decode(upstream.body, dict[int, _RankInfo]):
                return _Ranks(engines, itertools.cycle(sorted(engines)), worker.state.failed_checks)
            cause = f"{server} lists none"
        except (Failure, ValueError) as error:
            cause = str(error)
        finally:
            server.close_idle(older_than=0)
        raise ProxyError(
            502, "worker_unreachable", f"cannot find the ranks of {worker}: {cause}", culprit=worker
        )
