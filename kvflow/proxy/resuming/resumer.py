"""Hand-offs for one sequence, until a decode worker has given all of its answer."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable

from ..._util.log import log
from ..answers import Answer, chunks_of, encode_event, events_in, events_of, rewritten
from ..attempt import Attempt
from ..failures import JSON, RETRY_SOON, Failure, ProxyError, WorkerError, cut_short
from ..flows import Flow
from ..request import CompletionRequest
from .continuation import can_continue, continued, continuing_request
from .empty_streams import with_dropped_preemption
from .events import (
    PREEMPTED,
    STOP_REASON,
    Event,
    has_preemption,
    prompt_ids_of,
    split_at_preemption,
    without_token_ids,
)
from .given_back import with_restart_as_preemption
from .replay import replayed
from .transcript import SentAnswer, Transcript

_MAX_RESUMES = 8


class ResumableAnswer:
    def __init__(self, flow: Flow, attempt: Attempt) -> None:
        self._flow, self._context = flow, flow.context
        self._hides_ids = flow.is_vllm and _lacks_ids(attempt.request)
        self._request = attempt.request.changed(return_token_ids=True) if self._hides_ids else attempt.request
        self._attempt = Attempt(self._request)  # Ended at each hand-off, unlike the caller's.
        attempt.add_cleanup(self._attempt.end)
        self._resumes = 0
        self._transcript: Transcript
        self._rest: Callable[[], Awaitable[bytes]]
        self._preemption = b""  # The events from a preemption on, until the stream is resumed.

    async def begin(self) -> Answer:
        """Like `Flow.dispatch`, but a preempted answer is resumed."""
        answer = await self._hand_off(self._request)
        # While the client has been sent nothing, starting again is exact for any request.
        while has_preemption(answer.body) and self._was_preempted(answer.body):
            self._spend_resume()
            self._count("restart")
            answer = await self._hand_off(self._request)
        if not answer.rest:
            return answer
        self._transcript, self._rest = Transcript(answer.body), answer.rest
        return answer._replace(body=self._for_client(answer.body) or await self._read(), rest=self._read)

    async def _read(self) -> bytes:
        while True:
            if self._preemption:
                await self._resume()
            chunk = await self._rest()
            if not chunk:
                return chunk
            if has_preemption(chunk) and self._was_preempted(chunk):
                chunk, self._preemption = split_at_preemption(chunk)
            self._transcript.add(chunk)
            if chunk := self._for_client(chunk):
                return chunk

    def _for_client(self, chunk: bytes) -> bytes:
        return without_token_ids(chunk) if self._hides_ids else chunk

    def _was_preempted(self, preemption: bytes) -> bool:
        """A request that meets the stop string "recomputed" ends with the same fields as a preempted one."""
        stop = self._request.value("stop")
        if STOP_REASON in (stop if isinstance(stop, list) else [stop]) and PREEMPTED not in preemption:
            if self._context.seen_preemption:
                raise self._failure(f"it may instead have met its stop string {STOP_REASON!r}")
            return False
        self._context.seen_preemption = True
        self._attempt.failed.add(self._attempt.decoder)  # It is out of blocks, so the others come first.
        return True

    def _spend_resume(self) -> None:
        if self._resumes == _MAX_RESUMES:
            raise self._failure(f"it has been resumed {_MAX_RESUMES} times already")
        self._resumes += 1

    async def _resume(self) -> None:
        self._spend_resume()
        if not self._transcript.whole:
            raise self._failure("its answer is too long for the proxy to have kept")
        preemption, self._preemption = await anext(events_in([self._preemption]), None), b""
        if not preemption:
            raise cut_short(self._attempt.decoder)
        sent = await self._transcript.read()
        try:
            if sent.begun:
                chunks = await self._continue(sent, preemption) or await self._replay()
            else:
                self._count("restart")
                chunks = chunks_of(await self._stream(self._request))
        except WorkerError as error:  # Its body may not be JSON, so it cannot be sent as an event.
            raise self._failure(str(error)) from None
        self._rest = lambda: anext(chunks, b"")

    async def _continue(self, sent: SentAnswer, preemption: Event) -> AsyncGenerator[bytes, None] | None:
        request, worker = None, self._attempt.decoder
        assert worker
        sent.add(preemption)
        with contextlib.suppress(Failure, TimeoutError):  # A replay needs no /detokenize.
            async with asyncio.timeout(self._context.settings.health_timeout):
                request = await continuing_request(self._request, sent, worker)
        if not request:
            return None
        with contextlib.suppress(WorkerError):
            events = _events(await self._stream(request))
            first: Event = await anext(events, {})
            # A worker that cannot take a chat as token ids ignores them, and answers from the start.
            if prompt_ids_of(first) == sent.prompt_ids + sent.answer_ids or encode_event(first) == PREEMPTED:
                self._count("continue")
                return continued(_chain(first, events), sent, preemption)
        return None

    async def _replay(self) -> AsyncGenerator[bytes, None]:
        sent = await self._transcript.read()
        diverged = self._failure("it gave another answer when it was run again")
        self._count("replay")
        return replayed(_events(await self._stream(self._request)), sent, diverged)

    async def _stream(self, request: CompletionRequest) -> Answer:
        if not (answer := await self._hand_off(request)).rest:
            raise self._failure("the next answer was not a stream")
        return answer

    async def _hand_off(self, request: CompletionRequest) -> Answer:
        self._attempt.end()
        self._attempt.request = request
        answer = await self._flow.dispatch(self._attempt)
        return with_dropped_preemption(with_restart_as_preemption(answer)) if self._flow.is_vllm else answer

    def _count(self, method: str) -> None:
        log.info("request %s was preempted, and is resumed by %s", self._request.id, method)
        self._context.metric_set.count("proxy_resumes", method)

    def _failure(self, why: str) -> ProxyError:
        worker = self._attempt.decoder
        message = f"{worker} preempted the request, which cannot be resumed: {why}; send it again"
        return ProxyError(503, "preempted", message, culprit=worker, headers=RETRY_SOON)


def _lacks_ids(request: CompletionRequest) -> bool:
    return bool(request.value("stream")) and not request.value("return_token_ids") and can_continue(request)


async def _events(answer: Answer) -> AsyncGenerator[Event, None]:
    async for event in events_of(answer):
        if event.get("error"):
            raise WorkerError("a resumed stream had an error", 502, JSON, rewritten(event), None)
        yield event


async def _chain(first: Event, events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
    yield first
    async for event in events:
        yield event
