"""A rank's caches, and the part of each that a chunk or a request has."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import blocking
from ...engine.lowlevel import StreamEvents, device_of, record_events
from ...errors import InvalidArgumentError
from ...memory.handles import Cache
from ...memory.selection import Selection
from .pools import Pool
from .ranks import Rank

Indices = np.ndarray[Any, Any]
NONE: Indices = np.empty(0, np.int64)


def flat(payload: Any) -> Indices:
    return NONE if payload is None else np.asarray(payload, np.int64).reshape(-1)


class State(NamedTuple):
    """One of SGLang's state entries. `rows` reads the indices that it gives for a request."""

    name: str
    pools: list[Pool]
    rows: Callable[[Any], Indices] = flat
    window: bool = False  # Both sides' rows end at the last token, and decode may need fewer.


class Memory(NamedTuple):
    paged: list[Pool]  # The model's and the draft's KV, which share their page ids.
    aux: list[Pool]  # A row for each request, with its first token.
    states: list[State]


class Caches:
    def __init__(self, engine: blocking.Engine, memory: Memory, rank: Rank, identity: str) -> None:
        self._engine, self._rank, self.identity = engine, rank, identity
        self._states = memory.states
        # A group is selected by one list of indices.
        self._groups = [memory.paged, memory.aux, *(state.pools for state in memory.states)]
        self.layers = {pool.name: list(pool.layers) for group in self._groups for pool in group}
        self._caches: list[list[Cache]] = []
        self.register()

    def register(self) -> None:
        self._caches = self._caches or [
            [pool.register(self._engine, self._rank, self.identity) for pool in group]
            for group in self._groups
        ]
        self._devices = {device_of(cache): None for group in self._caches for cache in group}

    def unregister(self) -> None:
        caches, self._caches = self._caches, []
        for group in caches:
            for cache in group:
                self._engine.unregister(cache)

    def after_stream(self) -> StreamEvents:
        """Call it on the scheduler's thread, whose current stream counts."""
        return record_events(self._devices, None)

    def state_rows(
        self, payloads: Sequence[Any] | None, wanted: Mapping[str, int] | None = None
    ) -> dict[str, Indices]:
        """The rows of each state that this rank has, and with `wanted`, as many as decode has reserved."""
        found = {}
        for state, payload in zip(self._states, payloads or (), strict=True):
            if state.pools:
                rows = state.rows(payload)
                count = len(rows) if wanted is None else wanted.get(state.name, 0)
                if count > len(rows) or (count < len(rows) and not state.window):
                    raise InvalidArgumentError(
                        f"prefill has {len(rows)} rows of {state.name}, and decode wants {count}"
                    )
                found[state.name] = rows[len(rows) - count :]
        return found

    def select(
        self,
        pages: Indices,
        first_page: int = 0,
        aux: Indices = NONE,
        states: Mapping[str, Indices] | None = None,
    ) -> list[Selection]:
        """Pages count from the first that decode lacks."""
        if not self._caches:
            raise InvalidArgumentError("this server has released its memory")
        parts = [(pages, first_page), (aux, 0)]
        parts += [((states or {}).get(state.name, NONE), 0) for state in self._states]
        return [
            cache.select(indices, tokens=range(first, first + len(indices)))
            for group, (indices, first) in zip(self._caches, parts, strict=True)
            for cache in group
        ]


def nbytes_in(selections: Sequence[Selection]) -> int:
    return sum(len(each.tokens) * each.cache.block_nbytes for each in selections)
