"""Prefill answers with a ticket, and decode pulls by it: kvflow, NIXL, and vllm-ascend's Mooncake."""

import asyncio
import contextlib

import msgspec

from ..._util.log import log
from ...engine.engine import Engine
from ...errors import KVFlowError
from .. import encoding
from ..answers import Answer, answer_of
from ..attempt import Attempt
from ..failures import Failure, WorkerError, bad_answer
from ..request import CompletionRequest, Fields
from ..restarts import find_restart, restart_error
from ..routing import Worker
from ..upstream import UpstreamRequest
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
    async def start(self, stack: contextlib.AsyncExitStack) -> None:
        self._engine = Engine(secret=self._settings.secret or None, timeout=LINGER)
        await stack.enter_async_context(self._engine)
        await super().start(stack)

    async def begin(self, attempt: Attempt) -> Answer:
        request = attempt.request
        prefiller = self._fleet.prefill.pick(request, attempt.failed)
        handoff = await self._prefill(request, prefiller)
        decode: UpstreamRequest | None = None
        served = False

        def release_unless_taken() -> None:
            if handoff and not (served and decode and decode.complete):
                self._tasks.start(self._release(request, handoff, told_decode=_reached_engine(decode)))

        attempt.add_cleanup(release_unless_taken)
        decode = await attempt.open(self._fleet.decode.pick(request, attempt.failed))
        body = request.body(kv_transfer_params=handoff) if handoff else request.body()
        decode.send("POST", request.target, request.headers, body)
        # A stream has its status before the engine sees the request, so a refusal is its first event.
        try:
            answer = await answer_of(decode)
            found = find_restart(answer.body)
        except WorkerError as error:
            if not (found := find_restart(error.body)):
                raise
        if found:
            attempt.failed.add(prefiller)  # Decode may be unable to reach it.
            raise restart_error(found, decode.server)
        served = bool(answer.body) and b'"error"' not in answer.body[:24]
        return answer

    async def _prefill(self, request: CompletionRequest, worker: Worker) -> msgspec.Raw | None:
        body = request.prefill_body(_TO_PREFILL)
        upstream = await worker.open(request.weight)
        upstream.send("POST", request.target, request.headers, body)
        try:
            await upstream.finish()
        except asyncio.CancelledError:
            upstream.half_close()
            self._tasks.start(self._release_if_answered(request, upstream))
            raise
        return _handoff_of(upstream)

    async def _release_if_answered(self, request: CompletionRequest, upstream: UpstreamRequest) -> None:
        """Prefill may have answered before it saw the half-close, and only that answer has the ticket."""
        with contextlib.suppress(Failure, TimeoutError), contextlib.closing(upstream):
            await asyncio.wait_for(upstream.finish(), LINGER)
            if handoff := _handoff_of(upstream):
                await self._release(request, handoff, told_decode=False)

    async def _release(self, request: CompletionRequest, handoff: msgspec.Raw, *, told_decode: bool) -> None:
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

    async def _release_by_refusal(self, request: CompletionRequest, handoff: msgspec.Raw) -> None:
        """Send another connector's hand-off to decode in a bad request: vLLM releases what it refuses."""
        fields = {"model": "kvflow-release", "prompt": "-", "max_tokens": 1, "kv_transfer_params": handoff}
        worker = min(self._fleet.decode.require(), key=lambda each: (each.consecutive_failures, each.load))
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
