"""Answers as JSON, for the few cases in which the proxy has to edit them."""

import asyncio
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .answers import OVERLAP, Answer, give, play
from .encoding import decode, encode
from .failures import bad_answer, cut_short
from .http.downstream import Sink
from .protocols import DONE

_T = TypeVar("_T")

Event = dict[str, Any]

_MAX_EVENT_NBYTES = 64 << 20
_EVENT_END = re.compile(rb"\r?\n\r?\n")


def edited(answer: Answer, edit: Callable[[Event], bytes], end: Callable[[], bytes] = lambda: DONE) -> Answer:
    """A stream with what `edit` makes of each event, and with what `end` gives in the place of [DONE].

    One that ends without [DONE] fails, since the proxy's own would hide that from the client.
    """

    async def rest(sink: Sink) -> None:
        def pass_on(chunk: bytes) -> asyncio.Future[None] | None:
            behind = None
            for event in parser.feed(chunk):
                if events := edit(event):
                    behind = sink(events)
            return behind

        parser = EventParser()
        await play(answer, pass_on)
        if not parser.done:
            raise cut_short(answer.worker)
        await give(sink, end())

    return answer._replace(body=b"", rest=rest)


def events_in(chunk: bytes) -> Iterator[Event]:
    return EventParser().feed(chunk)


class EventParser:
    def __init__(self) -> None:
        self.done = False
        self._held = b""

    def feed(self, chunk: bytes) -> Iterator[Event]:
        pieces = _EVENT_END.split(self._held[-OVERLAP:] + chunk)
        pieces[0] = self._held[:-OVERLAP] + pieces[0]
        *events, self._held = pieces
        if len(pieces[0]) > _MAX_EVENT_NBYTES + (0 if events else OVERLAP):
            raise bad_answer("a worker", f"an event of more than {_MAX_EVENT_NBYTES:,} bytes")
        for lines in events:
            data = b"\n".join(line[5:] for line in lines.splitlines() if line.startswith(b"data:")).strip()
            if data == b"[DONE]":
                self.done = True
            elif data:
                yield object_of(data)


def object_of(data: bytes) -> Event:
    return parsed(data, Event)


def object_at(holder: Event, key: str) -> Event:
    if not isinstance(value := holder.get(key) or {}, dict):
        raise bad_answer("a worker", f"{key} that is not an object")
    return value


def objects_at(holder: Event, key: str) -> list[Event]:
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
