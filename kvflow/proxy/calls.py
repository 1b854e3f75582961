"""A call to a worker on a client's behalf."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from .answers import Answer, answer_of, error_in
from .exchange import Exchange
from .failures import Failure, WorkerError, turned_away
from .fleet.workers import Rank
from .http.upstream import UpstreamRequest
from .protocols import may_have_error
from .request import Request

if TYPE_CHECKING:
    from opentelemetry.trace import Span


class Call(UpstreamRequest):
    """It adds to its rank's load until it ends. `rank` is the one that the worker is told to use, if any."""

    __slots__ = (
        *("_exchange", "_load", "_place", "_sent", "_span", "_when_ended", "answered", "prefills", "rank"),
        *("worker",),
    )

    def __init__(self, exchange: Exchange, place: Rank, load: int, rank: int | None) -> None:
        super().__init__(place.worker)
        self.worker, self.rank = place.worker, rank
        self._exchange, self._place, self._load = exchange, place, load
        self.prefills = self.answered = False
        self._sent = 0.0
        self._span: Span | None = None
        self._when_ended: tuple[Callable[[], object], ...] = ()
        place.add_load(load)

    def ask(self, request: Request, body: bytes) -> None:
        exchange, headers, self._sent = self._exchange, request.headers, time.monotonic()
        exchange.record.calling(self.worker, self._sent)
        if self.rank is not None:
            headers += b"X-data-parallel-rank: %d\r\n" % self.rank
        if exchange.record.span and exchange.observers.spans and not self.ended:
            self._span, parent = exchange.observers.spans.of_call(
                exchange.record.span, self.worker.role, self.worker.name
            )
            headers += parent
        self.send(request.method, request.target, headers, body)

    async def answer(self) -> Answer:
        answer = await answer_of(self, self._exchange.protocol, self._exchange.keep_alive)
        self.check_taken(answer.body)
        self.answered = True
        if self._exchange.protocol.prompt:
            self._exchange.record.has_token(self.worker)
        return answer

    def check_taken(self, start: bytes) -> None:
        """Raise if an answer that begins so is only the worker's way of refusing the request."""
        if self._was_turned_away(start):
            raise turned_away(self.worker)

    def _was_turned_away(self, start: bytes) -> bool:
        return self._exchange.protocol.was_turned_away(start) and not self._exchange.aborted

    @property
    def succeeded(self) -> bool:
        return self.complete and self.status == 200

    def failure(self) -> Exception | None:
        """Why a call that nobody has read from has failed, once it has ended."""
        if not self.complete:
            return self.error
        if self.status >= 300:
            return WorkerError(self.worker, self.status, self.headers, self.body)
        if self.prefills and self._was_turned_away(self.body):
            return turned_away(self.worker)
        if self.streams and may_have_error(self.body):
            return error_in(self.body, self, self._exchange.protocol)
        return None

    def when_ended(self, callback: Callable[[], object]) -> None:
        if self.ended:
            callback()
        else:
            self._when_ended += (callback,)

    async def until_ended(self, timeout: float | None = None) -> None:
        """Any number of tasks may wait so, beside its reader."""
        if not self.ended:
            ended = asyncio.Event()
            self.when_ended(ended.set)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), timeout)

    def _end(self, *, reusable: bool) -> None:
        super()._end(reusable=reusable)
        self._place.add_load(-self._load)
        if self.prefills and self.succeeded:
            self._exchange.record.prefilled(self.worker, time.monotonic() - self._sent)
        if self._span and (spans := self._exchange.observers.spans):
            failure = self.failure()
            spans.end(self._span, self.status, failure.cause if isinstance(failure, Failure) else None)
        callbacks, self._when_ended = self._when_ended, ()
        for callback in callbacks:
            callback()
