"""One client's request from its arrival to its end, and what the client is sent."""

import asyncio
import os
import re
from typing import cast

from .answers import Answer, play
from .encoding import encode
from .failures import JSON, Failure, WorkerError, bad_answer
from .fleet.workers import Worker
from .http.downstream import Downstream
from .observers import Observers
from .protocols import Protocol
from .record import Record

_PLAIN_ID = re.compile(rb"[!-~]{1,200}")
_ANSWERS_ID = re.compile(rb'"id": ?"([^"\\]{1,300})"')
_CLIENTS_FAULTS = (400, 413, 422)


def new_id() -> str:
    return os.urandom(16).hex()


def id_in(answer: bytes) -> str | None:
    return found[1].decode(errors="replace") if (found := _ANSWERS_ID.search(answer)) else None


class Exchange:
    __slots__ = (
        *("_begun", "_finished", "_first", "_last", "_stream_headers", "aborted", "client", "id"),
        *("observers", "protocol", "record", "task", "was_cut_off"),
    )

    def __init__(self, client: Downstream, route: str, protocol: Protocol, observers: Observers) -> None:
        self.client, self.protocol, self.observers = client, protocol, observers
        self.record, self.task = Record(route, observers), cast("asyncio.Task[None]", asyncio.current_task())
        given = client.headers.get(b"x-request-id")
        self.id = given.decode() if given and _PLAIN_ID.fullmatch(given) else new_id()
        self.aborted = self.was_cut_off = False  # By an operator.
        self._stream_headers = self._first = self._last = b""  # The last two are chunks.
        self._begun = self._finished = False

    async def send(self, answer: Answer) -> None:
        """A slow client holds up its worker, and the request is in flight until the client has it all."""
        if answer.rest:
            self._stream_headers = answer.headers
            try:
                await play(answer, self._write)
            except asyncio.CancelledError:
                if self.protocol.is_closed_by(self._last):  # Many clients hang up once they have that.
                    self.record.status = answer.status
                raise
            behind = self.client.end()
        elif self._begun:
            raise bad_answer("a worker", "a whole answer, after another had begun a stream")
        else:
            behind = self.client.respond(answer.status, self._with_id(answer.headers), answer.body)
        self._finished = True
        if behind:
            await behind
        self.record.status = answer.status

    async def send_json(self, value: object, status: int = 200) -> None:
        await self.send(Answer(status, JSON, encode(value)))

    def keep_alive(self, headers: bytes, comments: bytes) -> asyncio.Future[None] | None:
        self._stream_headers = headers
        return self.client.write(comments) if self._begun else self._begin(comments)

    async def fail(self, failure: Failure) -> None:
        """Tell the client, in its protocol's words. A worker's own error goes as it came."""
        self.blame(failure)
        self.record.status, self.record.cause = failure.status, failure.cause
        if (failure.culprit and failure.status >= 500) or failure.cause == "out_of_resources":
            what = "a stream broke off" if self._begun else "a request failed"
            self.observers.failures.log("%s: %s (request %s)", what, failure, self.id)
        if self._finished:
            return
        protocol, own = self.protocol, failure if isinstance(failure, WorkerError) else None
        if own and own.events and (self._begun or not own.given_back):
            self._stream_headers = own.headers
            events = own.events if self._first else own.opening + own.events
        elif self._begun:
            events = protocol.error_event(protocol.error_object(failure), self._last)
        else:
            headers = JSON if own and own.events else failure.headers
            body = own.body if own else encode(protocol.error_object(failure))
            if behind := self.client.respond(failure.status, self._with_id(headers), body):
                await behind
            return
        self._write(events if b"[DONE]" in events[-16:] else events + protocol.done)
        if behind := self.client.end():
            await behind

    def blame(self, failure: Failure) -> None:
        """Count it against its worker, once, unless any worker would have said the same."""
        worker, status = failure.culprit, failure.status
        if not isinstance(worker, Worker) or failure.blamed or self.aborted or status in _CLIENTS_FAULTS:
            return
        failure.blamed = True
        # A client may ask for a model, or for a kind of work, that no worker has.
        claimed = self.protocol.prompt and self.record.model in worker.state.description.models
        if claimed or status not in (404, 501):
            worker.add_error()
            worker.metric_set.count("proxy_worker_errors")

    @property
    def answers_id(self) -> str | None:
        """The id that a stream has shown its client."""
        return id_in(self._first)

    def cut_off(self) -> None:
        if not self.was_cut_off:
            self.was_cut_off = True
            self.task.cancel()

    def end(self) -> None:
        del self.task  # If it was cancelled, its traceback leads back here, and to the request's body.
        self.record.end()

    def _with_id(self, headers: bytes) -> bytes:
        return b"%bX-Request-Id: %b\r\n" % (headers, self.id.encode())

    def _begin(self, chunk: bytes) -> asyncio.Future[None] | None:
        """Not before there is something to send, so that until then a failure has its own status."""
        self._begun = True
        return self.client.begin(self._with_id(self._stream_headers), chunk)

    def _write(self, chunk: bytes) -> asyncio.Future[None] | None:
        self._last = chunk
        if not self._first:
            self._first = chunk[:1024]
            if not self._begun:
                return self._begin(chunk)
        return self.client.write(chunk)
