"""Pairs the ranks' calls into rounds, with no I/O or clock."""

from dataclasses import dataclass, field

import msgpack

from ..errors import DeadlineError, InvalidArgumentError, ProtocolError
from .messages import ALL_GATHER, BROADCAST, START, Outcome, failure, no_memory_for

_MAX_RANKS_NAMED = 16


@dataclass(slots=True)
class _Round:
    collective: str
    root: int
    values: dict[int, bytes] = field(default_factory=dict)  # By rank, in order of arrival.
    abandoned: bool = False


class Rounds:
    """Each round ends once, with one outcome for all ranks. What arrives for it afterwards is dropped."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._open: dict[int, _Round] = {}
        self._full: list[int] = []
        self._count = 0
        self._array_header: bytes = msgpack.Packer().pack_array_header(size)

    def arrive(self, rank: int, number: int, collective: str, root: int, value: bytes) -> None:
        """Raises InvalidArgumentError if another rank made a different call in this round."""
        if number > self._count or not 0 <= root < self._size:
            raise ProtocolError("a call is out of range")
        if number == self._count:
            self._open[number] = _Round(collective, root)
            self._count += 1
        if (current := self._open.get(number)) is None:
            return
        if collective != current.collective or root != current.root:
            raise InvalidArgumentError(
                f"rank {rank} called {_as_called(collective, root)} where rank {next(iter(current.values))} "
                f"called {_as_called(current.collective, current.root)}; "
                "every rank must make the same calls in the same order"
            )
        current.values[rank] = value
        if len(current.values) == self._size:
            self._full.append(number)

    def completed(self) -> list[Outcome]:
        """End the rounds that every rank has reached and none has abandoned."""
        outcomes: list[Outcome] = []
        for number in self._full:
            if (current := self._open.get(number)) and not current.abandoned:
                del self._open[number]
                try:
                    outcomes.append(Outcome(number, self._result(current)))
                except MemoryError:
                    outcomes.append(no_memory_for(number))
        self._full.clear()
        return outcomes

    def abandon(self, number: int) -> None:
        """Keep a round from succeeding. It records arrivals until `fail`, which names the late ranks."""
        if current := self._open.get(number):
            current.abandoned = True

    def fail(self, number: int, gave_up: int, how: str) -> Outcome | None:
        if (current := self._open.pop(number, None)) is None:
            return None
        if late := [rank for rank in range(self._size) if rank not in current.values]:
            verb = "joined" if current.collective == START else "arrived"
            text = f"{_named(late)} had not {verb} when the call {how} on rank {gave_up}"
        else:
            text = f"the call {how} on rank {gave_up} before rank 0 had heard from every rank"
        return Outcome(number, failure(DeadlineError, text, late[0] if late else 0))

    def _result(self, current: _Round) -> bytes:
        if current.collective == ALL_GATHER:
            return b"".join([self._array_header, *(current.values[rank] for rank in range(self._size))])
        return current.values[current.root]


def _as_called(collective: str, root: int) -> str:
    return f"{collective}(root={root})" if collective == BROADCAST else f"{collective}()"


def _named(ranks: list[int]) -> str:
    named = ", ".join(f"rank {rank}" for rank in ranks[:_MAX_RANKS_NAMED])
    return f"{named} and {len(ranks) - _MAX_RANKS_NAMED} more" if len(ranks) > _MAX_RANKS_NAMED else named
