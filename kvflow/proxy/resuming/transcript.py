"""What a client has been sent of a stream."""

import asyncio
import itertools
import zlib
from collections import defaultdict
from typing import Any

from ..events import Event, EventParser, object_at
from .events import FieldPath, choice_of, fragments_of, prompt_ids_of

_PAGE_NBYTES = 16 << 10
_MAX_KEPT_NBYTES = 2 << 20


class Transcript:
    """The stream's bytes, compressed. They are parsed only after a preemption, which is rare."""

    def __init__(self, first: bytes) -> None:
        self._first = first  # It has the prompt's token ids, which are slow to compress.
        self._pages: list[bytes] = []
        self._last_page = bytearray()
        self._nbytes = 0

    @property
    def whole(self) -> bool:
        return self._nbytes <= _MAX_KEPT_NBYTES

    def add(self, chunk: bytes) -> None:
        self._last_page += chunk
        if len(self._last_page) >= _PAGE_NBYTES:
            if self.whole:
                self._pages.append(zlib.compress(self._last_page, 1))
                self._nbytes += len(self._pages[-1])
            else:
                self._pages.clear()
            self._last_page.clear()

    async def read(self) -> "SentAnswer":
        sent, parser, pages = SentAnswer(), EventParser(), (zlib.decompress(page) for page in self._pages)
        for chunk in itertools.chain([self._first], pages, [bytes(self._last_page)]):
            for event in parser.feed(chunk):
                sent.add(event)
            await asyncio.sleep(0)  # There may be megabytes of them, and other streams are waiting.
        return sent


class SentAnswer:
    """The answer so far, whichever way it was divided into events."""

    def __init__(self) -> None:
        self.prompt_ids: list[Any] = []
        self.items: defaultdict[FieldPath, list[Any]] = defaultdict(list)
        self._identity: Event = {}

    @property
    def answer_ids(self) -> list[Any]:
        return self.items.get(("token_ids",), [])

    def add(self, event: Event) -> None:
        self._identity = self._identity or {key: event[key] for key in ("id", "created") if key in event}
        self.prompt_ids = self.prompt_ids or prompt_ids_of(event)
        for path, holder, key in fragments_of(choice_of(event)):
            self.items[path] += comparable(holder[key])

    def relabel(self, event: Event) -> None:
        """Give a later hand-off's event this answer's id, and drop the fields that are sent only once."""
        choice = choice_of(event)
        event |= self._identity
        object_at(choice, "delta").pop("role", None)
        for holder in (event, choice):
            holder.pop("prompt_token_ids", None)
            holder.pop("prompt_text", None)


def comparable(fragment: str | list[Any]) -> list[Any]:
    """Its characters or tokens. Log-probabilities are left out, since they vary with the batch."""
    if isinstance(fragment, str):
        return list(fragment)
    tokens = (item.get("token") if isinstance(item, dict) else item for item in fragment)
    return [token if isinstance(token, str | int) else None for token in tokens]
