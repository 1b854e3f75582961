"""Decode reserves blocks and calls back, then prefill pushes: vllm-ascend's layer-wise connector."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable

from aiohttp import web

from ...control.address import Address
from ...errors import InvalidArgumentError
from ...metrics import Sheet
from ..answers import Answer
from ..attempt import Attempt
from ..bodies import Budget, Share, read_body
from ..failures import ProxyError
from ..fleet import Fleet
from ..guard import local_address
from ..job import Fields, Job, new_id, parse_object, value_of
from ..settings import Settings
from .base import Flow, finish_and_close

_ROUTE = "/v1/metaserver"
_MOST_CALLBACK_NBYTES = 16 << 20


class _Meeting:
    """Where a request and decode's callbacks for it meet. Callbacks can repeat, and the first one counts."""

    def __init__(self) -> None:
        self.handoff: asyncio.Future[Fields] = asyncio.get_running_loop().create_future()
        self.over = asyncio.Event()
        self.prefilled = False


class Layerwise(Flow):
    def __init__(self, fleet: Fleet, settings: Settings, sheet: Sheet) -> None:
        super().__init__(fleet, settings, sheet)
        self._meetings: dict[str, _Meeting] = {}
        # Their own, since the requests that fill the other cannot end without them.
        self._callbacks_budget = Budget(settings.max_body_nbytes)

    def callbacks(self) -> dict[str, Callable[[web.Request], Awaitable[web.StreamResponse]]]:
        return {_ROUTE: self._called_back}

    def check_listener(self, address: Address) -> None:
        if address.wildcard and not self._settings.advertise:
            raise InvalidArgumentError(
                f"decode workers cannot call back to {address.host}; listen on one address, or set advertise"
            )

    async def begin(self, attempt: Attempt) -> Answer:
        # The id is a callback's only proof, so the client neither chooses it nor sees it in time.
        job = dataclasses.replace(attempt.job, id=new_id())
        name = f"cmpl-{job.id}-0" if job.route == "/v1/completions" else f"chatcmpl-{job.id}"
        handoff = {"do_remote_decode": False, "do_remote_prefill": True, "metaserver": self._own_url(job)}
        decode = await attempt.open(self._fleet.decode.pick(job, attempt.failed))
        meeting = self._meetings[name] = _Meeting()
        try:
            decode.send("POST", job.target, job.headers, job.body(kv_transfer_params=handoff))
            return await self._beside(attempt, decode, self._prefill(job, attempt, meeting))
        finally:
            del self._meetings[name]
            meeting.handoff.cancel()

    def _own_url(self, job: Job) -> str:
        prefix = job.request.rel_url.raw_path.removesuffix(job.route)
        return f"{self._settings.advertise or f'http://{local_address(job.request)}{prefix}'}{_ROUTE}"

    async def _prefill(self, job: Job, attempt: Attempt, meeting: _Meeting) -> None:
        try:
            body = job.prefill_body(await meeting.handoff)
            call = await self._fleet.prefill.pick(job, attempt.failed).open(job.weight)
            call.send("POST", job.target, job.headers, body)
            await finish_and_close(call)
            meeting.prefilled = True
        finally:
            meeting.over.set()

    async def _called_back(self, request: web.Request) -> web.Response:
        with contextlib.closing(Share(self._callbacks_budget)) as share:
            return await self._meet(parse_object(await read_body(request, _MOST_CALLBACK_NBYTES, share)))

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
