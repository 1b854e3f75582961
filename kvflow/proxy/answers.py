"""Workers' answers, whole or as server-sent events, on their way to the client."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from .encoding import decode, encode
from .failures import Headers, bad_answer, cut_short
from .upstream import UpstreamRequest

_T = TypeVar("_T")

DONE = b"data: [DONE]\n\n"

_MAX_HELD_NBYTES = 4 << 20
_MAX_EVENT_NBYTES = 64 << 20
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")
_EVENT_END = re.compile(rb"\r?\n\r?\n")
_UNFINISHED = re.compile(rb'"finish_reason"\s*:\s*null')
_ENDING = re.compile(rb'\ndata:\s*(\[DONE\]|\{\s*"error")')
# The blank line that ends an event may begin in the last bytes of the previous read.
_OVERLAP = 3


class Answer(NamedTuple):
    """A whole body, or with `rest` the start of a stream. `rest` gives nothing at the end, or raises."""

    status: int
    headers: Headers
    body: bytes
    rest: Callable[[], Awaitable[bytes]] | None = None


async def answer_of(upstream: UpstreamRequest) -> Answer:
    """Wait until the worker has something to pass on."""
    await upstream.begin()
    if not upstream.streams:
        return Answer(upstream.status, upstream.headers, upstream.body)
    stream = _WholeEvents(upstream)
    if not (first := await stream.read()):
        raise cut_short(upstream.server)
    return Answer(upstream.status, upstream.headers, first, stream.read)


class _WholeEvents:
    """Holds back an unfinished event, so that an error event can follow whatever has been sent."""

    def __init__(self, upstream: UpstreamRequest) -> None:
        self._upstream = upstream
        self._held = b""
        self._last = b""  # The last read that had more than comments.

    async def read(self) -> bytes:
        while True:
            chunk = await self._upstream.chunk()
            start = max(len(self._held) - _OVERLAP, 0)
            data, self._held = self._held + chunk, b""
            if data and not (chunk or self._upstream.framed):
                raise cut_short(self._upstream.server)
            if not chunk and _ends_mid_answer(self._last + data):
                raise cut_short(self._upstream.server)
            if chunk and not data.endswith(_EVENT_ENDS) and len(data) <= _MAX_HELD_NBYTES:
                cut = start_of_event(data, len(data), start)
                data, self._held = data[:cut], data[cut:]
            if b"data:" in data:
                self._last = data
            if data or not chunk:
                return data


def _ends_mid_answer(data: bytes) -> bool:
    """A gateway may end a stream cleanly when its worker has died, and few clients check for [DONE]."""
    if not data:  # It had only keep-alive comments.
        return True
    last = data.rfind(b'"finish_reason"')
    return last >= 0 and bool(_UNFINISHED.match(data, last)) and not _ENDING.search(data, last)


def start_of_event(data: bytes, position: int, search_from: int = 0) -> int:
    """The offset of the event that contains `position`."""
    ends = (at + len(end) for end in _EVENT_ENDS if (at := data.rfind(end, search_from, position)) >= 0)
    return max(ends, default=0)


async def chunks_of(answer: Answer) -> AsyncGenerator[bytes, None]:
    assert answer.rest
    chunk = answer.body
    while chunk:
        yield chunk
        chunk = await answer.rest()


async def events_of(answer: Answer) -> AsyncGenerator[dict[str, Any], None]:
    """The JSON events of a stream, for the few cases in which the proxy has to edit them.

    Raises Failure if it ends without [DONE], since the proxy's own [DONE] would hide that from the client.
    """
    parser = _EventParser()
    async for chunk in chunks_of(answer):
        for event in parser.feed(chunk):
            yield event
    if not parser.done:
        raise cut_short("a worker")


async def events_in(chunks: Iterable[bytes]) -> AsyncGenerator[dict[str, Any], None]:
    """The JSON events in chunks that have already been read."""
    parser = _EventParser()
    for chunk in chunks:
        for event in parser.feed(chunk):
            yield event
        await asyncio.sleep(0)  # There may be megabytes of them, and other streams are waiting.


class _EventParser:
    def __init__(self) -> None:
        self.done = False
        self._held = b""

    def feed(self, chunk: bytes) -> Iterator[dict[str, Any]]:
        pieces = _EVENT_END.split(self._held[-_OVERLAP:] + chunk)
        pieces[0] = self._held[:-_OVERLAP] + pieces[0]
        *events, self._held = pieces
        if len(pieces[0]) > _MAX_EVENT_NBYTES + (0 if events else _OVERLAP):
            raise bad_answer("a worker", f"an event of more than {_MAX_EVENT_NBYTES:,} bytes")
        for lines in events:
            data = b"\n".join(line[5:] for line in lines.splitlines() if line.startswith(b"data:")).strip()
            if data == b"[DONE]":
                self.done = True
            elif data:
                yield object_of(data)


def object_of(data: bytes) -> dict[str, Any]:
    return parsed(data, dict[str, Any])


def objects_at(holder: dict[str, Any], key: str) -> list[dict[str, Any]]:
    values = holder.get(key) or []
    if not (isinstance(values, list) and all(isinstance(value, dict) for value in values)):
        raise bad_answer("a worker", f"{key} that are not a list of objects")
    return values


def parsed(data: bytes, schema: type[_T]) -> _T:
    try:
        value: _T = decode(data, schema)
    except ValueError as error:
        raise bad_answer("a worker", f"JSON that cannot be used: {error}") from None
    return value


def rewritten(value: object) -> bytes:
    """A worker's JSON after an edit. Nesting that could be decoded may be too deep to encode from here."""
    try:
        return encode(value)
    except RecursionError:
        raise bad_answer("a worker", "JSON that is nested too deeply") from None


def encode_event(value: object) -> bytes:
    return b"data: %b\n\n" % rewritten(value)
