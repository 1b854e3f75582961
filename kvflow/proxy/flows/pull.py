"""Prefill answers with a ticket, and decode pulls by it: kvflow, NIXL, and vllm-ascend's Mooncake."""

import asyncio
import contextlib

import msgspec

from ..._util.log import log
from ...engine.engine import Engine
from ...errors import KVFlowError
from .. import encoding
from ..answers import Answer
from ..attempt import Attempt
from ..calls import Call
from ..failures import Failure, bad_answer
from ..http.upstream import UpstreamRequest
from ..request import Fields, Request
from .base import LINGER, Flow

_TO_PREFILL = msgspec.Raw(
    encoding.encode(
        {"do_remote_decode": True, "do_remote_prefill": False}
        | dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
    )
)


class _Tickets(msgspec.Struct):
    kvflow_tickets: list[str] | None = None


class Pull(Flow):
    serves_background = True

    async def start(self, stack: contextlib.AsyncExitStack) -> None:
        self._engine = Engine(secret=self._settings.secret, encrypt=self._settings.encrypt, timeout=LINGER)
        await stack.enter_async_context(self._engine)
        await super().start(stack)

    async def hand_over(self, attempt: Attempt) -> Answer:
        request = attempt.request
        handoff = await self._prefill(request, attempt.call_prefill())
        decode: Call | None = None
        served = False

        def release_unless_taken() -> None:
            if handoff and not (served and decode and decode.complete):
                self._tasks.start(self._release(request, handoff, told_decode=_reached_engine(decode)))

        attempt.add_cleanup(release_unless_taken)
        call = attempt.call_decode()
        await call.connect()
        decode = call
        decode.ask(request, request.body(kv_transfer_params=handoff) if handoff else request.body())
        answer = await decode.answer()
        served = bool(answer.body)
        return answer

    async def _prefill(self, request: Request, call: Call) -> msgspec.Raw | None:
        try:
            await call.connect()
            call.ask(request, request.prefill_body(_TO_PREFILL))
        except BaseException:
            call.close()
            raise
        try:
            await call.finish()
        except asyncio.CancelledError:
            call.half_close()
            self._tasks.start(self._release_if_answered(request, call))
            raise
        call.check_taken(call.body)
        return _handoff_of(call)

    async def _release_if_answered(self, request: Request, upstream: UpstreamRequest) -> None:
        """Prefill may have answered before it saw the half-close, and only that answer has the ticket."""
        with contextlib.suppress(Failure, TimeoutError), contextlib.closing(upstream):
            await asyncio.wait_for(upstream.finish(), LINGER)
            if handoff := _handoff_of(upstream):
                await self._release(request, handoff, told_decode=False)

    async def _release(self, request: Request, handoff: msgspec.Raw, *, told_decode: bool) -> None:
        try:
            if tickets := encoding.decode(handoff, _Tickets).kvflow_tickets:
                await self._engine.decline(tickets)
            elif told_decode:
                self.context.metric_set.count("proxy_releases", "left to decode")
                return  # Its connector does it. A second release could free blocks under a running read.
            else:
                await asyncio.wait_for(self._release_by_refusal(request, handoff), LINGER)
        except (KVFlowError, Failure, TimeoutError, ValueError) as error:
            log.warning(
                "request %s holds its blocks until they expire: %s", request.id, str(error) or "timed out"
            )
            self.context.metric_set.count("proxy_releases", "failed")
        else:
            self.context.metric_set.count("proxy_releases", "released")

    async def _release_by_refusal(self, request: Request, handoff: msgspec.Raw) -> None:
        """Send another connector's hand-off to decode in a bad request: vLLM releases what it refuses."""
        fields = {"model": "kvflow-release", "prompt": "-", "max_tokens": 1, "kv_transfer_params": handoff}
        pool = self.context.fleet.pool(request.model)
        if not pool.workers["decode"]:
            raise pool.lacking("decode")
        worker = min(pool.workers["decode"], key=lambda each: (each.failing, each.load))
        try:
            await worker.ask("POST", "/v1/completions", request.headers, encoding.encode(fields))
        except Failure as failure:
            if failure.status != 404:
                raise


def _reached_engine(decode: UpstreamRequest | None) -> bool:
    """Whether the request may have reached decode's engine. These refusals come from its HTTP layer."""
    return decode is not None and decode.status not in (401, 403, 413, 422)


def _handoff_of(upstream: UpstreamRequest) -> msgspec.Raw | None:
    try:
        handoff: msgspec.Raw | None = encoding.decode(upstream.body, Fields).get("kv_transfer_params")
    except ValueError:
        raise bad_answer(upstream.server, "something that is not a JSON object") from None
    return handoff.copy() if handoff and bytes(handoff) not in (b"null", b"{}") else None
