"""Hand-offs for one sequence, until a decode worker has given all of its answer."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable

from ..._util.log import log
from ..answers import Answer, play
from ..attempt import Attempt
from ..engines import VLLM
from ..events import Event, edited, events_in
from ..failures import RETRY_SOON, Failure, ProxyError, WorkerError, cut_short
from ..fleet.workers import Worker
from ..flows import Flow
from ..http.downstream import Sink
from ..request import Request
from .continuation import can_continue, continued, continuing_request
from .empty_streams import is_empty_stream
from .events import (
    PREEMPTED,
    STOP_REASON,
    has_preemption,
    prompt_ids_of,
    split_at_preemption,
    without_token_ids,
)
from .replay import Replay
from .transcript import SentAnswer, Transcript

_MAX_RESUMES = 8


class _Preempted(Exception):
    """Its argument is a stream's events from the preemption on."""


def answer_for(attempt: Attempt, flow: Flow) -> Awaitable[Answer]:
    """Like `Flow.begin`, but with retries, and an answer that vLLM preempts is resumed."""
    if flow.engine is VLLM and attempt.request.protocol.has_choices:
        return _ResumableAnswer(flow, attempt).begin()
    return attempt.run(flow.begin)


class _ResumableAnswer:
    __slots__ = ("_attempt", "_flow", "_hides_ids", "_request", "_resumes", "_transcript")
    _transcript: Transcript

    def __init__(self, flow: Flow, attempt: Attempt) -> None:
        self._flow, self._attempt = flow, attempt
        self._hides_ids = _lacks_ids(attempt.request)
        self._request = attempt.request.changed(return_token_ids=True) if self._hides_ids else attempt.request
        self._resumes = 0

    async def begin(self) -> Answer:
        answer = await self._hand_off(self._request)
        # While the client has been sent nothing, starting again is exact for any request.
        while has_preemption(answer.body) and self._was_preempted(answer.body):
            self._spend_resume()
            self._count("restart")
            answer = await self._hand_off(self._request)
        if not answer.rest:
            return answer
        self._transcript = Transcript(answer.body)
        body = without_token_ids(answer.body) if self._hides_ids else answer.body
        return answer._replace(body=body, rest=functools.partial(self._relay, answer._replace(body=b"")))

    async def _relay(self, answer: Answer, sink: Sink) -> None:
        def pass_on(chunk: bytes) -> asyncio.Future[None] | None:
            if has_preemption(chunk) and self._was_preempted(chunk):
                chunk, preemption = split_at_preemption(chunk)
                pass_on(chunk)
                raise _Preempted(preemption)
            self._transcript.add(chunk)
            if self._hides_ids:
                chunk = without_token_ids(chunk)
            return sink(chunk) if chunk else None

        while True:
            try:
                return await play(answer, pass_on)
            except _Preempted as preempted:
                [preemption] = preempted.args
            except WorkerError as error:
                if not (error.given_back and self._was_preempted(PREEMPTED)):
                    raise
                preemption = PREEMPTED
            answer = await self._resume(preemption)

    def _was_preempted(self, preemption: bytes) -> bool:
        """A request that meets the stop string "recomputed" ends with the same fields as a preempted one."""
        stop, context = self._request.value("stop"), self._flow.context
        if STOP_REASON in (stop if isinstance(stop, list) else [stop]) and PREEMPTED not in preemption:
            if context.seen_preemption:
                raise self._failure(f"it may instead have met its stop string {STOP_REASON!r}")
            return False
        context.seen_preemption = True
        self._attempt.failed.add(self._decoder)  # It is out of blocks, so the others come first.
        return True

    def _spend_resume(self) -> None:
        if self._resumes == _MAX_RESUMES:
            raise self._failure(f"it has been resumed {_MAX_RESUMES} times already")
        self._resumes += 1

    async def _resume(self, events: bytes) -> Answer:
        self._spend_resume()
        if not self._transcript.whole:
            raise self._failure("its answer is too long for the proxy to have kept")
        if not (preemption := next(events_in(events), None)):
            raise cut_short(self._decoder)
        try:
            return await self._continue(await self._transcript.read(), preemption) or await self._replay()
        except WorkerError as error:
            if error.events:
                raise
            raise self._failure(str(error)) from None

    async def _continue(self, sent: SentAnswer, preemption: Event) -> Answer | None:
        request, worker = None, self._decoder
        assert worker
        sent.add(preemption)
        with contextlib.suppress(Failure, TimeoutError):  # A replay needs no /detokenize.
            async with asyncio.timeout(self._flow.context.settings.health_timeout):
                request = await continuing_request(self._request, sent, worker)
        if not request:
            return None
        with contextlib.suppress(WorkerError):
            answer = await self._stream(request)
            first = next(events_in(answer.body), {})
            # A worker that cannot take a chat as token ids ignores them, and answers from the start.
            if prompt_ids_of(first) == sent.prompt_ids + sent.answer_ids or answer.body.startswith(PREEMPTED):
                self._count("continue")
                return continued(answer, sent, preemption)
        return None

    async def _replay(self) -> Answer:
        replay = Replay(
            await self._transcript.read(), self._failure("it gave another answer when it was run again")
        )
        self._count("replay")
        return edited(await self._stream(self._request), replay.edit, replay.end)

    async def _stream(self, request: Request) -> Answer:
        if not (answer := await self._hand_off(request)).rest:
            raise self._failure("the next answer was not a stream")
        return answer

    async def _hand_off(self, request: Request) -> Answer:
        self._attempt.end()
        self._attempt.request = request
        try:
            answer = await self._attempt.run(self._flow.begin)
        except WorkerError as error:
            error.opening = without_token_ids(error.opening) if self._hides_ids else error.opening
            raise
        if answer.rest and is_empty_stream(answer.body, request.protocol):
            return answer._replace(body=PREEMPTED)
        return answer

    @property
    def _decoder(self) -> Worker | None:
        return self._attempt.decode.worker if self._attempt.decode else None

    def _count(self, method: str) -> None:
        log.info("request %s was preempted, and is resumed by %s", self._request.id, method)
        self._flow.context.metric_set.count("proxy_resumes", method)

    def _failure(self, why: str) -> ProxyError:
        worker = self._decoder
        message = f"{worker or 'a worker'} preempted the request, which cannot be resumed: {why}"
        return ProxyError(503, "preempted", f"{message}; send it again", culprit=worker, headers=RETRY_SOON)


def _lacks_ids(request: Request) -> bool:
    return bool(request.value("stream")) and not request.value("return_token_ids") and can_continue(request)
