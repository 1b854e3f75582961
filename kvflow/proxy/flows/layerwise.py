"""Decode reserves blocks and calls back, then prefill pushes: vllm-ascend's layer-wise connector."""

import asyncio
import contextlib
import dataclasses
import re
import weakref
from collections.abc import Awaitable, Callable

from ...control.address import Address
from ...errors import InvalidArgumentError
from ..answers import Answer
from ..attempt import Attempt
from ..auth import local_address
from ..calls import Call
from ..context import Context
from ..exchange import Exchange, new_id
from ..failures import Failure, ProxyError
from ..fleet.workers import Worker
from ..http.bodies import Budget, Charge, read_body
from ..processes.shared import CALLBACK_NBYTES
from ..protocols import RESPONSES
from ..request import Request, parse_object, value_of
from ..urls import Url
from .base import Flow, run_beside
from .dialling import DialTarget

_ROUTE = "/v1/metaserver"
_MAX_CALLBACK_NBYTES = 16 << 20
_CALLBACK_DUE = 5.0
_REMEDY = "listen on one address that the decode workers can reach, or give one as advertise"
# In the id that decode gives a request: the process that has it, and the token that it is known by there.
_TOKEN = re.compile(r".*kvflow([0-9a-f]{2})([0-9a-f]{32})", re.S)


@dataclasses.dataclass
class _Pending:
    """A request that awaits decode's callback. Callbacks can repeat, and only the first one counts."""

    attempt: Attempt
    request: Request
    decode: Call
    prefill: Call | None = None


class Layerwise(Flow):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pending: dict[str, _Pending] = {}
        self._have_called: weakref.WeakSet[Worker] = weakref.WeakSet()
        # Separate, since requests that have filled the main budget need their callbacks in order to end.
        self._budget = Budget(context.settings.max_body_nbytes, context.team.shared.counters, CALLBACK_NBYTES)
        context.team.procedures["prefill"] = self._prefill

    def callbacks(self) -> dict[str, Callable[[Exchange], Awaitable[None]]]:
        return {_ROUTE: self._called_back}

    async def check_addresses(self, listen: Address) -> None:
        address = self._settings.advertise.address if self._settings.advertise else listen
        if address.wildcard:
            raise InvalidArgumentError(f"decode workers cannot call back to {address.host}; {_REMEDY}")
        await DialTarget(address, "the proxy", _REMEDY).check_at_start(self._given("decode"))

    async def hand_over(self, attempt: Attempt) -> Answer:
        # The token is all that authenticates a callback, so the client must not know it beforehand.
        token, client = new_id(), attempt.exchange.client
        mark = f"kvflow{self.context.team.index:02x}{token}"
        request = dataclasses.replace(attempt.request, id=f"{attempt.request.id}-{mark}")
        if request.protocol is RESPONSES:  # There, vLLM takes a request's id from its body.
            request = request.changed(request_id=f"resp_{mark}")
        own = self._settings.advertise or Url(local_address(client), path=client.prefix)
        handoff = {"do_remote_decode": False, "do_remote_prefill": True, "metaserver": f"{own}{_ROUTE}"}
        decode = attempt.call_decode()
        await decode.connect()
        DialTarget(own.address, "the proxy", _REMEDY).check(decode.worker)
        self._pending[token] = _Pending(attempt, request, decode)
        overdue = asyncio.get_running_loop().call_later(
            _CALLBACK_DUE, self._warn_if_silent, decode.worker, own
        )
        try:
            decode.ask(request, request.body(kv_transfer_params=handoff))
            return await decode.answer()
        finally:
            del self._pending[token]
            overdue.cancel()

    def _warn_if_silent(self, decoder: Worker, own: Url) -> None:
        """A worker that cannot reach the proxy leaves its requests waiting, and reports no error."""
        if decoder not in self._have_called:
            self._warnings.log("%s has never called back to %s; unless it is busy, %s", decoder, own, _REMEDY)

    async def _called_back(self, exchange: Exchange) -> None:
        team = self.context.team
        with contextlib.closing(Charge(self._budget)) as charge:
            handoff = await read_body(exchange.client, _MAX_CALLBACK_NBYTES, charge)
            name = value_of(parse_object(handoff), "request_id")
            found = _TOKEN.match(name) if isinstance(name, str) else None
            if not found or int(found[1], 16) >= team.size:
                raise _unknown_request()
            await team.call(int(found[1], 16), "prefill", found[2], handoff)
        await exchange.send_json({"status": "ok"})

    async def _prefill(self, token: str, handoff: bytes) -> None:
        pending = self._pending.get(token)
        if not pending or pending.decode.ended:
            raise _unknown_request()
        self._have_called.add(pending.decode.worker)
        if not pending.prefill:
            try:
                pending.prefill = pending.attempt.call_prefill()
            except Failure as failure:
                pending.decode.fail(failure)
                raise _prefill_failed() from None
            run_beside(pending.attempt, pending.prefill, pending.decode)
            # In a task, since it goes on even if decode gives up waiting for this answer.
            self._tasks.start(_ask(pending.prefill, pending.request, handoff))
        await pending.prefill.until_ended()
        if pending.prefill.failure():
            raise _prefill_failed()


async def _ask(prefill: Call, request: Request, handoff: bytes) -> None:
    try:
        await prefill.connect()
        prefill.ask(request, request.prefill_body(parse_object(handoff)))
    except Exception as error:  # Of any kind, or decode would wait for blocks that never come.
        prefill.fail(error)


def _unknown_request() -> ProxyError:
    return ProxyError(404, "unknown_request", "no request with that request_id awaits a callback")


def _prefill_failed() -> ProxyError:
    return ProxyError(502, "prefill_failed", "the request's prefill failed, or was given up")
