"""What a client has been sent of a stream."""

import itertools
import zlib
from collections import defaultdict
from typing import Any

from ..answers import events_in
from .events import Event, Path, choice_of, object_at, pieces_of, prompt_ids_of

_PAGE_NBYTES = 16 << 10
_MAX_KEPT_NBYTES = 2 << 20


class Transcript:
    """Few streams are ever cut, so it stays unparsed. Events are much alike, and compress well."""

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

    async def read(self) -> "Sent":
        sent, pages = Sent(), (zlib.decompress(page) for page in self._pages)
        async for part in events_in(itertools.chain([self._first], pages, [bytes(self._last_page)])):
            sent.add(part)
        return sent


class Sent:
    """The answer so far, whichever way it was divided into events."""

    def __init__(self) -> None:
        self.begun = False  # Keep-alive comments do not count.
        self.prompt_ids: list[Any] = []
        self.items: defaultdict[Path, list[Any]] = defaultdict(list)
        self._identity: Event = {}

    @property
    def answer_ids(self) -> list[Any]:
        return self.items.get(("token_ids",), [])

    def add(self, part: Event) -> None:
        self.begun = True
        self._identity = self._identity or {key: part[key] for key in ("id", "created") if key in part}
        self.prompt_ids = self.prompt_ids or prompt_ids_of(part)
        for path, holder, key in pieces_of(choice_of(part)):
            self.items[path] += comparable(holder[key])

    def adopt(self, part: Event) -> None:
        """Make an event of a later hand-off one of this answer's, without what is said only once."""
        choice = choice_of(part)
        part |= self._identity
        object_at(choice, "delta").pop("role", None)
        for holder in (part, choice):
            holder.pop("prompt_token_ids", None)
            holder.pop("prompt_text", None)


def comparable(piece: str | list[Any]) -> list[Any]:
    """Its characters or tokens. Log-probabilities are left out, since they vary with the batch."""
    if isinstance(piece, str):
        return list(piece)
    tokens = (item.get("token") if isinstance(item, dict) else item for item in piece)
    return [token if isinstance(token, str | int) else None for token in tokens]
