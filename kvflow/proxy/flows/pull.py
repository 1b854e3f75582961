"""Prefill answers with a ticket, and decode pulls by it: kvflow, NIXL, and vllm-ascend's Mooncake."""

import asyncio
import contextlib
from typing import Self

import msgspec

from ..._util.log import log
from ...engine.engine import Engine
from ...errors import KVFlowError
from .. import encoding
from ..answers import Answer, answer_of
from ..attempt import Attempt
from ..failures import Failure, bad_answer
from ..job import Fields, Job
from ..upstream import Call
from .base import LINGER, Flow

_TO_PREFILL = msgspec.Raw(
    encoding.encode(
        {"do_remote_decode": True, "do_remote_prefill": False}
        | dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
    )
)


class _Held(msgspec.Struct):
    kvflow_tickets: list[str] | None = None


class Pull(Flow):
    async def __aenter__(self) -> Self:
        self._engine = await Engine(secret=self._settings.secret or None, timeout=LINGER).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await super().__aexit__()
        finally:
            await self._engine.close()

    async def begin(self, attempt: Attempt) -> Answer:
        job, handoff = attempt.job, await self._prefill(attempt)
        decode: Call | None = None
        served = False

        def release_unless_taken() -> None:
            if handoff and not (served and decode and decode.complete):
                self._tasks.start(self._release(job, handoff, told_decode=_took(decode)))

        attempt.at_end(release_unless_taken)
        decode = await attempt.open(self._fleet.decode.pick(job, attempt.failed))
        body = job.body(kv_transfer_params=handoff) if handoff else job.body()
        decode.send("POST", job.target, job.headers, body)
        answer = await answer_of(decode)
        # A stream has its status before the engine sees the request, so a refusal is its first event.
        served = bool(answer.body) and b'"error"' not in answer.body[:24]
        return answer

    async def _prefill(self, attempt: Attempt) -> msgspec.Raw | None:
        job = attempt.job
        body = job.prefill_body(_TO_PREFILL)
        call = await self._fleet.prefill.pick(job, attempt.failed).open(job.weight)
        call.send("POST", job.target, job.headers, body)
        try:
            await call.finish()
        except asyncio.CancelledError:
            call.hang_up()
            self._tasks.start(self._release_if_answered(job, call))
            raise
        return _handoff_of(call)

    async def _release_if_answered(self, job: Job, call: Call) -> None:
        """The answer may have crossed the hang-up, and nothing else knows its ticket."""
        with contextlib.suppress(Failure, TimeoutError), contextlib.closing(call):
            await asyncio.wait_for(call.finish(), LINGER)
            if handoff := _handoff_of(call):
                await self._release(job, handoff, told_decode=False)

    async def _release(self, job: Job, handoff: msgspec.Raw, *, told_decode: bool) -> None:
        try:
            if tickets := encoding.decode(handoff, _Held).kvflow_tickets:
                await self._engine.decline(tickets)
            elif told_decode:
                self._metric_set.count("proxy_releases", "left to decode")
                return  # Its connector does it. A second release could free blocks under a running read.
            else:
                await asyncio.wait_for(self._have_refused(job, handoff), LINGER)
        except (KVFlowError, Failure, TimeoutError, ValueError) as error:
            log.warning(
                "request %s holds its blocks until they expire: %s", job.id, str(error) or "timed out"
            )
            self._metric_set.count("proxy_releases", "failed")
        else:
            self._metric_set.count("proxy_releases", "released")

    async def _have_refused(self, job: Job, handoff: msgspec.Raw) -> None:
        """Only a decode worker speaks another connector's protocol, and vLLM releases what it refuses."""
        request = {"model": "kvflow-release", "prompt": "-", "max_tokens": 1, "kv_transfer_params": handoff}
        worker = min(self._fleet.decode.require(), key=lambda worker: (worker.strikes, worker.load))
        try:
            await worker.ask("POST", "/v1/completions", job.headers, encoding.encode(request))
        except Failure as failure:
            if failure.status != 404:
                raise


def _took(decode: Call | None) -> bool:
    """Whether the request may have reached decode's engine. These refusals come from its HTTP layer."""
    return decode is not None and decode.status not in (401, 403, 413, 422)


def _handoff_of(call: Call) -> msgspec.Raw | None:
    try:
        handoff: msgspec.Raw | None = encoding.decode(call.body, Fields).get("kv_transfer_params")
    except ValueError:
        raise bad_answer(call.server, "something that is not a JSON object") from None
    return handoff.copy() if handoff and bytes(handoff) not in (b"null", b"{}") else None
