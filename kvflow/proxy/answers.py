"""Workers' answers, whole or as server-sent events, on their way to the client."""

import asyncio
import copy
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from .._native import contains
from .failures import WorkerError, cut_short
from .http.downstream import Sink
from .http.upstream import UpstreamRequest
from .protocols import Protocol, may_have_error, status_in

_MAX_HELD_NBYTES = 4 << 20
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")
_COMMENTS = re.compile(rb"(?:\s|:.*\n)*+")
_DATA = re.compile(rb"(?m)^data: ?(.*?)\r?$")
# The blank line that ends an event may begin in the last bytes of the previous read.
OVERLAP = 3


class Answer(NamedTuple):
    """A whole body, or with `rest` the start of a stream. `rest` gives its sink what follows, or raises."""

    status: int
    headers: bytes
    body: bytes
    rest: Callable[[Sink], Awaitable[None]] | None = None
    worker: object = "a worker"


async def play(answer: Answer, sink: Sink) -> None:
    """Give `sink` all of a stream."""
    assert answer.rest
    await give(sink, answer.body)
    await answer.rest(sink)


async def give(sink: Sink, chunk: bytes) -> None:
    if chunk and (behind := sink(chunk)):
        await behind


async def answer_of(
    upstream: UpstreamRequest,
    protocol: Protocol,
    keep_alive: Callable[[bytes, bytes], asyncio.Future[None] | None],
) -> Answer:
    """Wait for the first token. Until then the request can start again, and the client sees no trace of it.

    Comments that come meanwhile go to `keep_alive`, with the stream's headers.
    """
    await upstream.begin()
    if not upstream.streams:
        return Answer(upstream.status, upstream.headers, upstream.body)
    stream, opening = _Stream(upstream, protocol), b""
    while len(opening) < _MAX_HELD_NBYTES:
        try:
            events = await stream.read()
        except WorkerError as error:
            error.opening = opening
            raise
        if not _COMMENTS.fullmatch(events):
            opening += events
            if not protocol.opening.fullmatch(events):
                break
        elif behind := keep_alive(upstream.headers, events):
            await behind
    return Answer(upstream.status, upstream.headers, opening, stream.relay, upstream.server)


def error_in(events: bytes, upstream: UpstreamRequest, protocol: Protocol) -> WorkerError | None:
    """The first error among a stream's events, with all that follows it."""
    if not (found := protocol.error.search(events)):
        return None
    events = events[start_of_event(events, found.start()) :]
    body = data[1] if (data := _DATA.search(events)) else b""
    return WorkerError(upstream.server, status_in(body), upstream.headers, body, events)


def start_of_event(data: bytes, position: int, search_from: int = 0) -> int:
    """The offset of the event that contains `position`."""
    ends = (at + len(end) for end in _EVENT_ENDS if (at := data.rfind(end, search_from, position)) >= 0)
    return max(ends, default=0)


class _Stream:
    """Holds back an unfinished event, so that an error event can follow whatever has been sent.

    A worker's error event is raised, once the events before it have been passed on.
    """

    __slots__ = ("_error", "_held", "_last", "_protocol", "_sink", "_upstream")

    def __init__(self, upstream: UpstreamRequest, protocol: Protocol) -> None:
        self._upstream, self._protocol = upstream, protocol
        self._held = b""
        self._last = b""  # The last read that had more than comments.
        self._error: WorkerError | None = None

    async def read(self) -> bytes:
        """The next events, of which there must be some."""
        while True:
            self._raise_any_error()
            chunk = await self._upstream.chunk()
            if events := self._whole_events(chunk) if chunk else self._remainder():
                return events
            if not (chunk or self._error):
                raise cut_short(self._upstream.server)

    async def relay(self, sink: Sink) -> None:
        self._raise_any_error()
        self._sink = sink
        try:
            await self._upstream.relay(self._pass_on)
        finally:
            del self._sink
        await give(sink, self._remainder())
        self._raise_any_error()

    def _pass_on(self, chunk: bytes) -> asyncio.Future[None] | None:
        behind = self._sink(events) if (events := self._whole_events(chunk)) else None
        if self._error:
            raise copy.copy(self._error)
        return behind

    def _raise_any_error(self) -> None:
        if self._error:
            raise copy.copy(self._error)

    def _whole_events(self, data: bytes) -> bytes:
        if self._held or not data.endswith(_EVENT_ENDS):
            start = max(len(self._held) - OVERLAP, 0)
            data = self._held + data
            cut = start_of_event(data, len(data), start) if len(data) <= _MAX_HELD_NBYTES else len(data)
            data, self._held = data[:cut], data[cut:]
        if contains(data, b"data:"):
            self._last = data
        return self._up_to_any_error(data) if may_have_error(data) else data

    def _up_to_any_error(self, events: bytes) -> bytes:
        self._error = error_in(events, self._upstream, self._protocol)
        return events[: -len(self._error.events)] if self._error else events

    def _remainder(self) -> bytes:
        """A gateway may end a stream cleanly when its worker has died, and few clients check for its end."""
        held, self._held = self._held, b""
        if held and not self._upstream.framed:
            raise cut_short(self._upstream.server)
        remainder = self._up_to_any_error(held)
        self._last += held
        if not (self._error or self._protocol.has_ended(self._last)):
            raise cut_short(self._upstream.server)
        return remainder
