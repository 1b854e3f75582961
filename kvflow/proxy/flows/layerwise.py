"""Decode reserves blocks and calls back, then prefill pushes: vllm-ascend's layer-wise connector."""

import asyncio
import contextlib
import dataclasses
import logging
import weakref

from aiohttp import web

from ..._util.log import Throttle
from ...control.address import Address
from ...errors import InvalidArgumentError
from ..answers import Answer
from ..attempt import Attempt
from ..auth import local_address
from ..bodies import Budget, Charge, read_body
from ..context import Context
from ..failures import ProxyError
from ..request import CompletionRequest, Fields, new_id, parse_object, value_of
from ..routing import Worker
from ..urls import Role, Url
from .base import Flow, finish_and_close
from .dialling import DialTarget

_ROUTE = "/v1/metaserver"
_MAX_CALLBACK_NBYTES = 16 << 20
_CALLBACK_DUE = 5.0
_REMEDY = "listen on one address that the decode workers can reach, or give one as advertise"


class _PendingCallback:
    """A request that awaits decode's callback. Callbacks can repeat, and only the first one counts."""

    def __init__(self) -> None:
        self.handoff: asyncio.Future[Fields] = asyncio.get_running_loop().create_future()
        self.done = asyncio.Event()
        self.prefilled = False


class Layerwise(Flow):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pending: dict[str, _PendingCallback] = {}
        self._have_called: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._warnings = Throttle(logging.WARNING)
        # Separate, since requests that have filled the main budget need their callbacks in order to end.
        self._callbacks_budget = Budget(context.settings.max_body_nbytes)

    def callbacks(self) -> list[web.RouteDef]:
        return [web.post(_ROUTE, self._called_back)]

    async def check_addresses(self, listen: Address, given: dict[Role, list[Url]]) -> None:
        address = self._settings.advertise.address if self._settings.advertise else listen
        if address.wildcard:
            raise InvalidArgumentError(f"decode workers cannot call back to {address.host}; {_REMEDY}")
        await DialTarget(address, "the proxy", _REMEDY).check_at_start(given["decode"])

    async def begin(self, attempt: Attempt) -> Answer:
        # The id is all that authenticates a callback, so the client must not know it beforehand.
        request = dataclasses.replace(attempt.request, id=new_id())
        name = f"cmpl-{request.id}-0" if request.route == "/v1/completions" else f"chatcmpl-{request.id}"
        own, decoder = self._own_url(request), self._fleet.decode.pick(request, attempt.failed)
        handoff = {"do_remote_decode": False, "do_remote_prefill": True, "metaserver": f"{own}{_ROUTE}"}
        decode = await attempt.open(decoder)
        DialTarget(own.address, "the proxy", _REMEDY).check(decoder)
        pending = self._pending[name] = _PendingCallback()
        overdue = asyncio.get_running_loop().call_later(_CALLBACK_DUE, self._warn_if_silent, decoder, own)
        pending.handoff.add_done_callback(lambda _: overdue.cancel())
        try:
            decode.send("POST", request.target, request.headers, request.body(kv_transfer_params=handoff))
            prefilling = self._prefill(request, attempt, decoder, pending)
            return await self._answer_during(attempt, decode, prefilling)
        finally:
            del self._pending[name]
            pending.handoff.cancel()

    def _own_url(self, request: CompletionRequest) -> Url:
        prefix = request.http.rel_url.raw_path.removesuffix(request.route)
        return self._settings.advertise or Url(local_address(request.http), path=prefix)

    def _warn_if_silent(self, decoder: Worker, own: Url) -> None:
        """A worker that cannot reach the proxy leaves its requests waiting, and reports no error."""
        if decoder not in self._have_called:
            self._warnings.log("%s has never called back to %s; unless it is busy, %s", decoder, own, _REMEDY)

    async def _prefill(
        self, request: CompletionRequest, attempt: Attempt, decoder: Worker, pending: _PendingCallback
    ) -> None:
        try:
            body = request.prefill_body(await pending.handoff)
            self._have_called.add(decoder)
            upstream = await self._fleet.prefill.pick(request, attempt.failed).open(request.weight)
            upstream.send("POST", request.target, request.headers, body)
            await finish_and_close(upstream)
            pending.prefilled = True
        finally:
            pending.done.set()

    async def _called_back(self, request: web.Request) -> web.Response:
        with contextlib.closing(Charge(self._callbacks_budget)) as charge:
            handoff = parse_object(await read_body(request, _MAX_CALLBACK_NBYTES, charge))
            return await self._wait_for_prefill(handoff)

    async def _wait_for_prefill(self, handoff: Fields) -> web.Response:
        name = value_of(handoff, "request_id")
        if not (pending := self._pending.get(name) if isinstance(name, str) else None):
            raise ProxyError(404, "unknown_request", "no request with that request_id awaits a callback")
        if not pending.handoff.done():
            pending.handoff.set_result(handoff)
        await pending.done.wait()
        if not pending.prefilled:
            raise ProxyError(502, "prefill_failed", "the request's prefill failed, or was given up")
        return web.json_response({"status": "ok"})
