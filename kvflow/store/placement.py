"""Which nodes a key goes to: weighted rendezvous hashing, with replicas on different hosts. Pure."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple

import numpy
from msgspec import Meta

from .._util.schema import Count, Schema
from ..control.address import parse_address
from ..errors import KVFlowError
from .wire import Array

_Hex = Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,16}\Z")]

# Far more than any two scores differ by.
_NEIGHBOUR_PENALTY = 1000
# Far more than any penalties add up to.
_PREFERENCE = 1_000_000


class Member(NamedTuple):
    """A node's entry in the registry."""

    name: _Hex  # Of this run of it.
    seed: _Hex  # Decides its keys. A node with a disk has the same one after a restart.
    incarnation: str
    address: str | None
    machine: str  # Its kernel's boot id, which containers with addresses of their own still share.
    capacity: Count
    disk_capacity: Count

    @property
    def id(self) -> int:
        """Its name, as nodes know it."""
        return int(self.name, 16)


# Groups of members that a writer wants its values on, the best first. Within a group, the keys decide.
Preferred = Sequence[Sequence[Member]]

_MEMBER = Schema("a member's entry", Member)


def members_among(entries: Iterable[object]) -> Iterator[Member]:
    """Other programs may write to the same etcd, and one entry of theirs must not stop the store."""
    for entry in entries:
        with contextlib.suppress(KVFlowError):
            member = _MEMBER.check(entry)
            if member.capacity and (member.address is None or parse_address(member.address)):
                yield member


def host_of(member: Member) -> tuple[str, str]:
    return member.machine, _host_at(member.address)


@functools.lru_cache(maxsize=8192)
def _host_at(address: str | None) -> str:
    return parse_address(address).host if address else ""


class _Table(NamedTuple):
    seeds: Array
    weights: Array
    hosts: Array  # For each member, the numbers of its machine and of its address.


@functools.lru_cache(maxsize=16)
def _table_of(members: tuple[Member, ...]) -> _Table:
    numbers: dict[str, int] = {}
    return _Table(
        numpy.array([int(member.seed, 16) for member in members], numpy.uint64),
        numpy.log([float(max(member.capacity, member.disk_capacity)) for member in members]),
        numpy.array([[numbers.setdefault(part, len(numbers)) for part in host_of(each)] for each in members]),
    )


class Ranking:
    """Some keys' scores on each member. `rows` are positions among those keys."""

    def __init__(self, members: tuple[Member, ...], keys: Array, preferred: Preferred = ()) -> None:
        self._members, self._table = members, _table_of(members)
        # The last steps of splitmix64.
        mixed = keys.view("<u8")[::2, None] ^ self._table.seeds
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ mixed >> numpy.uint64(shift)) * numpy.uint64(factor)
        uniform = ((mixed >> numpy.uint64(12)) + 0.5) / 2.0**52
        self._scores = self._table.weights - numpy.log(-numpy.log(uniform))
        for order, group in enumerate(preferred):
            self._scores[:, [each in group for each in members]] += _PREFERENCE * (len(preferred) - order)

    def exclude(self, member: Member, rows: Array | slice = slice(None)) -> None:
        self._scores[rows, self._members.index(member)] = -numpy.inf

    def count_copy(self, member: Member, rows: Array, copies: int = 1) -> None:
        """The member's neighbours then come after all other hosts' nodes. -1 takes that back."""
        hosts = self._table.hosts
        shared = (hosts == hosts[self._members.index(member)]).sum(axis=1)
        self._scores[rows] -= copies * _NEIGHBOUR_PENALTY * shared

    def next_homes(self, rows: Array) -> dict[Member, Array]:
        """By member, the rows for which it is the best that has not been given yet."""
        scores = self._scores[rows]
        best = scores.argmax(axis=1)
        left = scores[numpy.arange(len(rows)), best] > -numpy.inf
        rows, best = rows[left], best[left]
        self._scores[rows, best] = -numpy.inf
        return {self._members[member]: rows[best == member] for member in set(best.tolist())}

    def nearest(self, rows: Array, count: int) -> dict[Member, Array]:
        """By member, the rows for which it is among the best `count` of those that are left."""
        scores = self._scores[rows]
        least = numpy.sort(scores, axis=1)[:, -min(count, len(self._members)), None]
        chosen = (scores >= least) & (scores > -numpy.inf)
        return {
            each: rows[column] for each, column in zip(self._members, chosen.T, strict=True) if column.any()
        }


class _AtMostOne(Ranking):
    """Scoring costs more than the rest of a small call, and here decides nothing."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._left = members

    def exclude(self, member: Member, rows: Array | slice = slice(None)) -> None:
        pass

    def count_copy(self, member: Member, rows: Array, copies: int = 1) -> None:
        pass

    def next_homes(self, rows: Array) -> dict[Member, Array]:
        left, self._left = self._left, ()
        return dict.fromkeys(left if len(rows) else (), rows)

    def nearest(self, rows: Array, count: int) -> dict[Member, Array]:
        return {}


def ranking_of(members: tuple[Member, ...], keys: Array, preferred: Preferred = ()) -> Ranking:
    return Ranking(members, keys, preferred) if len(members) > 1 else _AtMostOne(members)
