"""Follows each save until all workers have ended it, so that only what the store has is published."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class Saved(NamedTuple):
    request: Any
    blocks: int  # How many of its leading ones.


class Saves:
    def __init__(self) -> None:
        self._running: dict[str, Saved] = {}
        self._ended: list[Saved] = []

    def add(self, request: Any, blocks: int) -> None:
        self._running[request.request_id] = Saved(request, blocks)

    def update(self, released: Iterable[str], short: Mapping[str, int]) -> None:
        """`short` has a count of leading blocks for each save that fell short on some worker."""
        for name, blocks in short.items():
            if (save := self._running.get(name)) and blocks < save.blocks:
                self._running[name] = save._replace(blocks=blocks)
        self._ended += (self._running.pop(name) for name in released if name in self._running)

    def take_ended(self) -> list[Saved]:
        ended, self._ended = self._ended, []
        return ended
