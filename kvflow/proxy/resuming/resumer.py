"""Hand-offs for one sequence, until a decode worker has given all of its answer."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable

from ..._log import log
from ...metrics import Sheet
from ..answers import Answer, events_in, events_of, rewritten
from ..attempt import Attempt
from ..dispatch import Dispatcher
from ..failures import JSON, RETRY_SOON, Failure, ProxyError, WorkerError, cut_short
from ..job import Job
from ..settings import Settings
from .continuation import can_continue, continued, continuing_job
from .events import STOP_REASON, Event, is_cut, prompt_ids_of, split_at_cut, without_token_ids
from .replay import replayed
from .transcript import Transcript

_MOST_RESUMES = 8


class Resumer:
    def __init__(self, dispatcher: Dispatcher, settings: Settings, sheet: Sheet) -> None:
        self.dispatcher = dispatcher
        self.settings = settings
        self.sheet = sheet
        # Token ids cost a worker time on every event, so they are asked for only in a fleet that preempts.
        self.fleet_preempts = False

    async def begin(self, attempt: Attempt) -> Answer:
        """Like `Dispatcher.begin`, but the answer is never one that was cut."""
        return await _Sequence(self, attempt).begin()


class _Sequence:
    def __init__(self, resumer: Resumer, attempt: Attempt) -> None:
        self._resumer = resumer
        self._job = attempt.job
        self._attempt = Attempt(attempt.job)  # The caller's lasts through all of the hand-offs.
        attempt.at_end(self._attempt.end)
        self._resumes = 0
        self._hides_ids = False
        self._transcript = Transcript()
        self._rest: Callable[[], Awaitable[bytes]]
        self._cut = b""  # The events from a cut on, until it has been resumed.

    async def begin(self) -> Answer:
        """While the client has been sent nothing, starting again is exact for any request."""
        while True:
            if self._resumer.fleet_preempts and _lacks_ids(self._job):
                self._job, self._hides_ids = self._job.changed(return_token_ids=True), True
            answer = await self._hand_off(self._job)
            if not (is_cut(answer.body) and self._was_preempted()):
                break
            self._use_a_resume()
            self._count("restart")
        if not answer.rest:
            return answer
        self._rest = answer.rest
        return Answer(answer.status, answer.headers, self._passed_on(answer.body), self._read)

    async def _read(self) -> bytes:
        while True:
            if self._cut:
                await self._resume()
            chunk = await self._rest()
            if is_cut(chunk) and self._was_preempted():
                chunk, self._cut = split_at_cut(chunk)
            if chunk or not self._cut:
                return self._passed_on(chunk)

    def _passed_on(self, chunk: bytes) -> bytes:
        self._transcript.add(chunk)
        return without_token_ids(chunk) if self._hides_ids else chunk

    def _was_preempted(self) -> bool:
        """A request that has the stop reason as a stop string gets the same words when it is whole."""
        stop = self._job.value("stop")
        if STOP_REASON in (stop if isinstance(stop, list) else [stop]):
            if self._resumer.fleet_preempts:
                raise self._failure(f"it may instead have met its stop string {STOP_REASON!r}")
            return False
        self._resumer.fleet_preempts = True
        self._attempt.failed.add(self._attempt.decoder)  # It is out of blocks, so the others come first.
        return True

    def _use_a_resume(self) -> None:
        if self._resumes == _MOST_RESUMES:
            raise self._failure(f"it has been resumed {_MOST_RESUMES} times already")
        self._resumes += 1

    async def _resume(self) -> None:
        self._use_a_resume()
        if not self._transcript.whole:
            raise self._failure("its answer is too long for the proxy to have kept")
        cut, self._cut = await anext(events_in([self._cut]), None), b""
        if not cut:
            raise cut_short(self._attempt.decoder)
        chunks = await self._continue(cut) or await self._replay()
        self._rest = lambda: anext(chunks, b"")

    async def _continue(self, cut: Event) -> AsyncGenerator[bytes, None] | None:
        sent, job, worker = await self._transcript.read(), None, self._attempt.decoder
        sent.add(cut)
        assert worker
        with contextlib.suppress(Failure, TimeoutError):  # A replay asks less of the worker.
            async with asyncio.timeout(self._resumer.settings.health_timeout):
                job = await continuing_job(self._job, sent, worker)
        if not job:
            return None
        with contextlib.suppress(WorkerError):
            parts = await self._events(job)
            # A worker that cannot take a chat as token ids ignores them, and answers from the start.
            first: Event = await anext(parts, {})
            if prompt_ids_of(first) == sent.prompt_ids + sent.answer_ids:
                self._count("continue")
                return continued(_chain(first, parts), sent, cut)
        return None

    async def _replay(self) -> AsyncGenerator[bytes, None]:
        sent = await self._transcript.read()
        diverged = self._failure("it gave another answer when it was run again")
        self._count("replay")
        try:
            return replayed(await self._events(self._job), sent, diverged)
        except WorkerError as error:  # Its body may be nothing that an event can carry.
            raise self._failure(str(error)) from None

    async def _events(self, job: Job) -> AsyncGenerator[Event, None]:
        if not (answer := await self._hand_off(job)).rest:
            raise self._failure("the next answer was not a stream")
        return _until_error(events_of(answer))

    async def _hand_off(self, job: Job) -> Answer:
        self._attempt.end()
        self._attempt.job = job
        return await self._resumer.dispatcher.begin(self._attempt)

    def _count(self, method: str) -> None:
        log.info("request %s was preempted, and is resumed by %s", self._job.id, method)
        self._resumer.sheet.count("proxy_resumes", method)

    def _failure(self, why: str) -> ProxyError:
        worker = self._attempt.decoder
        message = f"{worker} preempted the request, which cannot be resumed: {why}; send it again"
        return ProxyError(503, "preempted", message, culprit=worker, headers=RETRY_SOON)


def _lacks_ids(job: Job) -> bool:
    return bool(job.value("stream")) and not job.value("return_token_ids") and can_continue(job)


async def _until_error(parts: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
    async for part in parts:
        if part.get("error"):
            raise WorkerError("a resumed stream had an error", 502, JSON, rewritten(part), None)
        yield part


async def _chain(first: Event, parts: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
    yield first
    async for part in parts:
        yield part
