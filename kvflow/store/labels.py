"""What a node keeps beside the values of a `Catalogue`. Other values cost nothing here."""

import math
import time
from collections.abc import Iterable

_SHARDS = 256
_PAGE_LABELS = 4096


class Labels:
    def __init__(self) -> None:
        # By the key's first byte. A listing resumes at a shard's number, which stays valid as keys change.
        self._shards: list[dict[bytes, bytes]] = [{} for _ in range(_SHARDS)]
        self._asked: dict[bytes, float] = {}  # When each was last asked for.

    def every_key(self) -> list[bytes]:
        return list(self._asked)

    def add(self, key: bytes, label: bytes) -> None:
        self._shards[key[0]][key], self._asked[key] = label, -math.inf

    def discard(self, key: bytes) -> None:
        if key in self._asked:
            del self._shards[key[0]][key], self._asked[key]

    def asked_for(self, keys: Iterable[bytes]) -> None:
        if self._asked:
            self._asked.update(dict.fromkeys(filter(self._asked.__contains__, keys), time.monotonic()))

    def asked_within(self, keys: Iterable[bytes], seconds: float) -> set[bytes]:
        since = time.monotonic() - seconds
        return {key for key in keys if self._asked.get(key, since) > since}

    def page(self, prefix: bytes, start: int) -> tuple[list[bytes], int]:
        """The rest of some labels with that prefix, and where the next page starts: 0 after the last."""
        found: list[bytes] = []
        seen = 0
        for number, shard in enumerate(self._shards[start:], start):
            if seen >= _PAGE_LABELS:
                return found, number
            seen += len(shard)
            found += [label[len(prefix) :] for label in shard.values() if label.startswith(prefix)]
        return found, 0
