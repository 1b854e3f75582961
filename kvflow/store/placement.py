"""Which nodes a key goes to, and where it may be found: weighted rendezvous hashing. Pure."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple

import numpy
from msgspec import Meta
from numpy.typing import NDArray

from .._util.schema import Count, Schema
from ..control.address import parse_address
from ..errors import KVFlowError

Mask = NDArray[numpy.bool_]


class Member(NamedTuple):
    joined: Count  # Orders the members: it is above that of every member that was there when it joined.
    name: Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,16}\Z")]
    incarnation: str
    address: str | None
    capacity: Count


_MEMBER = Schema("a member's entry", Member)


def members_among(entries: Iterable[object]) -> Iterator[Member]:
    """Other programs may write to the same etcd, and one entry of theirs must not stop the store."""
    for entry in entries:
        with contextlib.suppress(KVFlowError):
            member = _MEMBER.check(entry)
            if member.address is None or parse_address(member.address):
                yield member


class Ranking:
    """Some keys' scores on each member."""

    def __init__(self, members: Sequence[Member], keys: Sequence[bytes]) -> None:
        """`members` are sorted."""
        self.members = members
        self._tried: Mask = numpy.zeros((len(keys), len(members)), bool)
        seeds = numpy.array([int(member.name, 16) for member in members], numpy.uint64)
        # The last steps of splitmix64.
        mixed = numpy.frombuffer(b"".join(keys), "<u8")[::2, None] ^ seeds
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ mixed >> numpy.uint64(shift)) * numpy.uint64(factor)
        uniform = ((mixed >> numpy.uint64(12)) + 0.5) / 2.0**52
        self._scores = numpy.array([member.capacity for member in members], float) / -numpy.log(uniform)

    def exclude(self, member: int) -> None:
        self._scores[:, member] = 0

    def next_homes(self, rows: Iterable[int]) -> dict[int, list[int]]:
        """For a put: by member, the rows for which it is the best that has not been asked."""
        return self._best(rows, numpy.True_)

    def next_places(self, rows: Iterable[int]) -> dict[int, list[int]]:
        """For a look-up: the same, among those that ranked first when they joined. No other has the key."""
        earlier = numpy.searchsorted(joined := [member.joined for member in self.members], joined)
        records = numpy.maximum.accumulate(self._scores, axis=1)
        return self._best(rows, (self._scores > records[:, earlier - 1]) | (earlier == 0))

    def _best(self, rows: Iterable[int], eligible: Mask | numpy.bool_) -> dict[int, list[int]]:
        chosen = numpy.fromiter(rows, int)
        scores = (self._scores * (eligible & ~self._tried))[chosen]
        best = scores.argmax(axis=1)
        best, chosen = best[open_ := scores.any(axis=1)], chosen[open_]
        self._tried[chosen, best] = True
        return {member: chosen[best == member].tolist() for member in set(best.tolist())}


class _OnlyOne(Ranking):
    """Scoring costs more than the rest of a small call, and here decides nothing."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members
        self._asked = False

    def exclude(self, member: int) -> None:
        pass

    def next_homes(self, rows: Iterable[int]) -> dict[int, list[int]]:
        asked, self._asked = self._asked, True
        return {} if asked else {0: list(rows)}

    next_places = next_homes


def ranking_of(members: Sequence[Member], keys: Sequence[bytes]) -> Ranking:
    return _OnlyOne(members) if len(members) == 1 else Ranking(members, keys)
