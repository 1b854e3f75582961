"""Decode reserves blocks and calls back, then prefill pushes: vllm-ascend's layer-wise connector."""

import asyncio
import contextlib
import dataclasses
import logging
import weakref
from collections.abc import Awaitable, Callable

from aiohttp import web

from ..._util.log import Throttle
from ...control.address import Address
from ...errors import InvalidArgumentError
from ...metrics import MetricSet
from ..answers import Answer
from ..attempt import Attempt
from ..bodies import Budget, Share, read_body
from ..failures import ProxyError
from ..fleet import Fleet
from ..guard import local_address
from ..job import Fields, Job, new_id, parse_object, value_of
from ..routing import Worker
from ..settings import Settings
from ..urls import Role, Url
from .base import Flow, finish_and_close
from .dialling import Destination

_ROUTE = "/v1/metaserver"
_MAX_CALLBACK_NBYTES = 16 << 20
_CALLBACK_DUE = 5.0
_REMEDY = "listen on one address that the decode workers can reach, or give one as advertise"


class _Meeting:
    """Where a request and decode's callbacks for it meet. Callbacks can repeat, and the first one counts."""

    def __init__(self) -> None:
        self.handoff: asyncio.Future[Fields] = asyncio.get_running_loop().create_future()
        self.over = asyncio.Event()
        self.prefilled = False


class Layerwise(Flow):
    def __init__(self, fleet: Fleet, settings: Settings, metric_set: MetricSet) -> None:
        super().__init__(fleet, settings, metric_set)
        self._meetings: dict[str, _Meeting] = {}
        self._have_called: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._warnings = Throttle(logging.WARNING)
        # Their own, since the requests that fill the other cannot end without them.
        self._callbacks_budget = Budget(settings.max_body_nbytes)

    def callbacks(self) -> dict[str, Callable[[web.Request], Awaitable[web.StreamResponse]]]:
        return {_ROUTE: self._called_back}

    async def check_addresses(self, listen: Address, given: dict[Role, list[Url]]) -> None:
        address = self._settings.advertise.address if self._settings.advertise else listen
        if address.wildcard:
            raise InvalidArgumentError(f"decode workers cannot call back to {address.host}; {_REMEDY}")
        await Destination(address, "the proxy", _REMEDY).check_at_start(given["decode"])

    async def begin(self, attempt: Attempt) -> Answer:
        # The id is a callback's only proof, so the client neither chooses it nor sees it in time.
        job = dataclasses.replace(attempt.job, id=new_id())
        name = f"cmpl-{job.id}-0" if job.route == "/v1/completions" else f"chatcmpl-{job.id}"
        own, decoder = self._own_url(job), self._fleet.decode.pick(job, attempt.failed)
        handoff = {"do_remote_decode": False, "do_remote_prefill": True, "metaserver": f"{own}{_ROUTE}"}
        decode = await attempt.open(decoder)
        Destination(own.address, "the proxy", _REMEDY).check(decoder)
        meeting = self._meetings[name] = _Meeting()
        overdue = asyncio.get_running_loop().call_later(_CALLBACK_DUE, self._warn_if_silent, decoder, own)
        meeting.handoff.add_done_callback(lambda _: overdue.cancel())
        try:
            decode.send("POST", job.target, job.headers, job.body(kv_transfer_params=handoff))
            return await self._beside(attempt, decode, self._prefill(job, attempt, decoder, meeting))
        finally:
            del self._meetings[name]
            meeting.handoff.cancel()

    def _own_url(self, job: Job) -> Url:
        prefix = job.request.rel_url.raw_path.removesuffix(job.route)
        return self._settings.advertise or Url(local_address(job.request), path=prefix)

    def _warn_if_silent(self, decoder: Worker, own: Url) -> None:
        """One that cannot reach the proxy keeps its requests waiting, and tells only its own log."""
        if decoder not in self._have_called:
            self._warnings.log("%s has never called back to %s; unless it is busy, %s", decoder, own, _REMEDY)

    async def _prefill(self, job: Job, attempt: Attempt, decoder: Worker, meeting: _Meeting) -> None:
        try:
            body = job.prefill_body(await meeting.handoff)
            self._have_called.add(decoder)
            call = await self._fleet.prefill.pick(job, attempt.failed).open(job.weight)
            call.send("POST", job.target, job.headers, body)
            await finish_and_close(call)
            meeting.prefilled = True
        finally:
            meeting.over.set()

    async def _called_back(self, request: web.Request) -> web.Response:
        with contextlib.closing(Share(self._callbacks_budget)) as share:
            return await self._meet(parse_object(await read_body(request, _MAX_CALLBACK_NBYTES, share)))

    async def _meet(self, handoff: Fields) -> web.Response:
        name = value_of(handoff, "request_id")
        if not (meeting := self._meetings.get(name) if isinstance(name, str) else None):
            raise ProxyError(404, "unknown_request", "no request with that request_id awaits a callback")
        if not meeting.handoff.done():
            meeting.handoff.set_result(handoff)
        await meeting.over.wait()
        if not meeting.prefilled:
            raise ProxyError(502, "prefill_failed", "the request's prefill failed, or was given up")
        return web.json_response({"status": "ok"})
