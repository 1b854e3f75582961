"""Hand-offs for one sequence, until a decode worker has given all of its answer."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable

from ..._util.log import log
from ...metrics import MetricSet
from ..answers import Answer, chunks_of, event, events_in, events_of, rewritten
from ..attempt import Attempt
from ..dispatch import Dispatcher
from ..failures import JSON, RETRY_SOON, Failure, ProxyError, WorkerError, cut_short
from ..job import Job
from ..settings import Settings
from .continuation import can_continue, continued, continuing_job
from .early_cuts import with_early_cut
from .events import BARE_CUT, STOP_REASON, Event, is_cut, prompt_ids_of, split_at_cut, without_token_ids
from .replay import replayed
from .transcript import Sent, Transcript

_MAX_RESUMES = 8


class Resumer:
    def __init__(
        self, dispatcher: Dispatcher, settings: Settings, metric_set: MetricSet, *, is_vllm: bool
    ) -> None:
        self.dispatcher = dispatcher
        self.settings = settings
        self.metric_set = metric_set
        self.is_vllm = is_vllm
        self.seen_preemption = False

    async def begin(self, attempt: Attempt) -> Answer:
        """Like `Dispatcher.begin`, but the answer is never one that was cut."""
        return await _Sequence(self, attempt).begin()


class _Sequence:
    def __init__(self, resumer: Resumer, attempt: Attempt) -> None:
        self._resumer = resumer
        self._hides_ids = resumer.is_vllm and _lacks_ids(attempt.job)
        self._job = attempt.job.changed(return_token_ids=True) if self._hides_ids else attempt.job
        self._attempt = Attempt(self._job)  # The caller's lasts through all of the hand-offs.
        attempt.at_end(self._attempt.end)
        self._resumes = 0
        self._transcript: Transcript
        self._rest: Callable[[], Awaitable[bytes]]
        self._cut = b""  # The events from a cut on, until it has been resumed.

    async def begin(self) -> Answer:
        """While the client has been sent nothing, starting again is exact for any request."""
        answer = await self._hand_off(self._job)
        while is_cut(answer.body) and self._was_preempted(answer.body):
            self._use_a_resume()
            self._count("restart")
            answer = await self._hand_off(self._job)
        if not answer.rest:
            return answer
        self._transcript, self._rest = Transcript(answer.body), answer.rest
        return answer._replace(body=self._for_client(answer.body) or await self._read(), rest=self._read)

    async def _read(self) -> bytes:
        while True:
            if self._cut:
                await self._resume()
            chunk = await self._rest()
            if not chunk:
                return chunk
            if is_cut(chunk) and self._was_preempted(chunk):
                chunk, self._cut = split_at_cut(chunk)
            self._transcript.add(chunk)
            if chunk := self._for_client(chunk):
                return chunk

    def _for_client(self, chunk: bytes) -> bytes:
        return without_token_ids(chunk) if self._hides_ids else chunk

    def _was_preempted(self, cut: bytes) -> bool:
        """A request that meets the stop string "recomputed" ends with the same fields as a preempted one."""
        stop = self._job.value("stop")
        if STOP_REASON in (stop if isinstance(stop, list) else [stop]) and BARE_CUT not in cut:
            if self._resumer.seen_preemption:
                raise self._failure(f"it may instead have met its stop string {STOP_REASON!r}")
            return False
        self._resumer.seen_preemption = True
        self._attempt.failed.add(self._attempt.decoder)  # It is out of blocks, so the others come first.
        return True

    def _use_a_resume(self) -> None:
        if self._resumes == _MAX_RESUMES:
            raise self._failure(f"it has been resumed {_MAX_RESUMES} times already")
        self._resumes += 1

    async def _resume(self) -> None:
        self._use_a_resume()
        if not self._transcript.whole:
            raise self._failure("its answer is too long for the proxy to have kept")
        cut, self._cut = await anext(events_in([self._cut]), None), b""
        if not cut:
            raise cut_short(self._attempt.decoder)
        sent = await self._transcript.read()
        try:
            if sent.begun:
                chunks = await self._continue(sent, cut) or await self._replay()
            else:
                chunks = await self._restart()
        except WorkerError as error:  # Its body may be nothing that an event can carry.
            raise self._failure(str(error)) from None
        self._rest = lambda: anext(chunks, b"")

    async def _restart(self) -> AsyncGenerator[bytes, None]:
        self._count("restart")
        return chunks_of(await self._stream(self._job))

    async def _continue(self, sent: Sent, cut: Event) -> AsyncGenerator[bytes, None] | None:
        job, worker = None, self._attempt.decoder
        assert worker
        sent.add(cut)
        with contextlib.suppress(Failure, TimeoutError):  # A replay needs no /detokenize.
            async with asyncio.timeout(self._resumer.settings.health_timeout):
                job = await continuing_job(self._job, sent, worker)
        if not job:
            return None
        with contextlib.suppress(WorkerError):
            parts = _events(await self._stream(job))
            first: Event = await anext(parts, {})
            # A worker that cannot take a chat as token ids ignores them, and answers from the start.
            if prompt_ids_of(first) == sent.prompt_ids + sent.answer_ids or event(first) == BARE_CUT:
                self._count("continue")
                return continued(_chain(first, parts), sent, cut)
        return None

    async def _replay(self) -> AsyncGenerator[bytes, None]:
        sent = await self._transcript.read()
        diverged = self._failure("it gave another answer when it was run again")
        self._count("replay")
        return replayed(_events(await self._stream(self._job)), sent, diverged)

    async def _stream(self, job: Job) -> Answer:
        if not (answer := await self._hand_off(job)).rest:
            raise self._failure("the next answer was not a stream")
        return answer

    async def _hand_off(self, job: Job) -> Answer:
        self._attempt.end()
        self._attempt.job = job
        answer = await self._resumer.dispatcher.begin(self._attempt)
        return with_early_cut(answer) if self._resumer.is_vllm else answer

    def _count(self, method: str) -> None:
        log.info("request %s was preempted, and is resumed by %s", self._job.id, method)
        self._resumer.metric_set.count("proxy_resumes", method)

    def _failure(self, why: str) -> ProxyError:
        worker = self._attempt.decoder
        message = f"{worker} preempted the request, which cannot be resumed: {why}; send it again"
        return ProxyError(503, "preempted", message, culprit=worker, headers=RETRY_SOON)


def _lacks_ids(job: Job) -> bool:
    return bool(job.value("stream")) and not job.value("return_token_ids") and can_continue(job)


async def _events(answer: Answer) -> AsyncGenerator[Event, None]:
    async for part in events_of(answer):
        if part.get("error"):
            raise WorkerError("a resumed stream had an error", 502, JSON, rewritten(part), None)
        yield part


async def _chain(first: Event, parts: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
    yield first
    async for part in parts:
        yield part
