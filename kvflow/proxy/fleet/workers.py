"""A worker and its data-parallel ranks. Their counts are those of all the proxy's processes."""

from typing import NamedTuple

from ..._native import PREFIX_BLOCK_NBYTES, SharedCounters
from ...metrics import MetricSet
from ..engines import Size
from ..http.upstream import UpstreamServer
from ..processes.shared import SLOT_SIZE
from ..urls import Role, Url

# The proxy has no tokenizer.
NBYTES_PER_TOKEN = 4

# The counters in a worker's slot: its own, and then each rank's.
_ERRORS, _FAILURES, _FIRST_RANK = range(3)
_LOAD, _COMPUTED, _RANK_SIZE = range(3)
_MAX_RANKS = (SLOT_SIZE - _FIRST_RANK) // _RANK_SIZE
_NO_LIMIT = (1 << 31) - 1


class Description(NamedTuple):
    """What a worker has said of itself. Anything that it has not said is empty."""

    models: frozenset[str] = frozenset()
    path: str = ""  # Of its weights.
    version: str = ""
    size: Size = Size()


class State(NamedTuple):
    """What the leader tells the other processes of a worker."""

    role: Role
    url: Url
    slot: int
    cache_id: int  # It changes when the worker's prefix cache has been lost or flushed.
    healthy: bool
    described: bool = False  # It has passed a check.
    draining: bool = False
    busy: bool = False  # It is alive, but its health check waits behind its work.
    frozen: bool = False  # It is ejected and silent, so its requests would hang.
    failed_checks: int = 0  # Never reset. When it changes, the worker may have restarted.
    description: Description = Description()


class Worker(UpstreamServer):
    def __init__(self, state: State, counters: SharedCounters) -> None:
        super().__init__(state.url, f"{state.role} worker")
        self.role, self.name = state.role, state.url.name
        self.metric_set = MetricSet(self.role, self.name)
        self.counters, self.first_counter = counters, state.slot * SLOT_SIZE
        self.update(state)

    def update(self, state: State) -> None:
        self.state, self.url = state, state.url
        size = state.description.size
        # Decode's own balancer knows more of its ranks than the proxy does.
        split = self.role == "prefill" and 1 < size.ranks <= _MAX_RANKS
        self.ranks = [Rank(self, number) for number in range(size.ranks)] if split else [Rank(self, None)]

    @property
    def ready(self) -> bool:
        return self.state.healthy and not self.state.draining

    @property
    def load(self) -> int:
        return sum(rank.load for rank in self.ranks)

    @property
    def errors(self) -> int:
        """Recent ones. They fade with each health check."""
        return max(self.counters.total(self.first_counter + _ERRORS), 0)

    def add_error(self) -> None:
        self.counters.add(self.first_counter + _ERRORS, 1)

    def scale_errors(self, factor: float) -> None:
        self._set(_ERRORS, int(self.errors * factor))

    @property
    def failing(self) -> bool:
        """A connection or a check has failed since the last good check."""
        return self.counters.total(self.first_counter + _FAILURES) > 0

    def could_not_connect(self) -> None:
        self.counters.add(self.first_counter + _FAILURES, 1)

    def set_failing(self, failing: bool) -> None:
        self._set(_FAILURES, failing)

    def _set(self, offset: int, value: int) -> None:
        """This also mends a total that is negative, since a process has died and its part was taken away."""
        counter = self.first_counter + offset
        self.counters.add(counter, value - self.counters.total(counter))

    def serves(self, model: str) -> bool:
        models = self.state.description.models
        return model in models or not models

    def has_rank(self, number: int) -> bool:
        ranks = self.state.description.size.ranks
        return number < ranks or not ranks

    def has_weights_of(self, other: "Worker") -> bool:
        """Unless both have said something that tells them apart. A given name counts for more than a path."""
        ours, theirs = self.state.description, other.state.description
        if ours.models and theirs.models and ours.models.isdisjoint(theirs.models):
            return False
        named = self.url.weights and other.url.weights
        names = (self.url.weights, other.url.weights) if named else (ours.path, theirs.path)
        return all(a == b or not (a and b) for a, b in (names, (ours.version, theirs.version)))


class Rank:
    """A queue with a prefix cache of its own. With no `number`, it is all of its worker."""

    __slots__ = ("_blocks", "_cache_id", "_counters", "_first", "number", "worker")

    def __init__(self, worker: Worker, number: int | None) -> None:
        self.worker, self.number = worker, number
        self._counters = worker.counters
        self._first = worker.first_counter + _FIRST_RANK + (number or 0) * _RANK_SIZE
        self._cache_id = worker.state.cache_id + (number or 0)
        size = worker.state.description.size
        tokens = size.cache_tokens * (size.ranks or 1 if number is None else 1)
        self._blocks = (
            min(tokens * NBYTES_PER_TOKEN // PREFIX_BLOCK_NBYTES, _NO_LIMIT) if tokens > 0 else _NO_LIMIT
        )

    @property
    def load(self) -> int:
        """In tokens."""
        return self._counters.total(self._first + _LOAD)

    def add_load(self, tokens: int) -> None:
        self._counters.add(self._first + _LOAD, tokens)

    @property
    def computed(self) -> int:
        """The blocks that have gone into its cache."""
        return self._counters.total(self._first + _COMPUTED)

    def add_computed(self, blocks: int) -> None:
        self._counters.add(self._first + _COMPUTED, blocks)

    @property
    def cache(self) -> tuple[int, int, int]:
        """As `Prefixes` takes it."""
        return self._cache_id, self.computed, self._blocks
