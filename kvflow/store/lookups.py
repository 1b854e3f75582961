"""Finds which nodes have which formats of some keys.

A key's home is asked first. What it lacks is asked of every node, since a key may lie anywhere: its home may
have been full or away, or have joined later. So no node needs to know what the others hold.
"""

import array
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy

from ..engine.lowlevel import split_fields
from . import wire
from .formats import Format, described
from .placement import Member, Ranking, ranking_of
from .session import Session
from .wire import Array, Verb

# Where a key's values lie.
Holding = frozenset[tuple[Member, Format]]

_NOWHERE = Holding()
_MAX_FORMATS = 4096
# How many nodes are told that a replicated key was used. Its replicas are among them, unless the fleet has
# since grown manyfold.
_TOLD = 16


class _Answer(NamedTuple):
    """From one node. Few calls need the columns that are left as bytes."""

    rows: Array
    holdings: Array  # For each row, its number in `formats`.
    sizes: bytes
    ranks: bytes
    replicas: bytes
    formats: tuple[frozenset[int], ...]
    leaving: bool


def first_miss(held: Array) -> int:
    return (held.tobytes() + b"\0").index(0)


def formats_in(holding: Holding) -> frozenset[Format]:
    return frozenset(format for _, format in holding)


class Search:
    """For each key, what has been found so far. `rows` are positions among the keys."""

    def __init__(self, session: Session, keys: Array, families: Iterable[int], uses: bool) -> None:
        """With no `families`, it finds every format. `uses` says whether that counts as using them."""
        self._session, self._keys, self._uses = session, keys, uses
        self._families = array.array("Q", families).tobytes()
        self._answers: list[tuple[Member, _Answer]] = []
        # Most keys lie alike, so each has only the number of its holding.
        self._holdings, self._numbers = [_NOWHERE], numpy.zeros(len(keys), numpy.intp)

    @property
    def holdings(self) -> list[Holding]:
        return list(map(self._holdings.__getitem__, self._numbers.tolist()))

    @property
    def sizes(self) -> Array:
        """Of use only where a key has one format."""
        sizes = numpy.full(len(self._keys), wire.MISSING)
        for _, answer in self._answers:
            sizes[answer.rows] = numpy.maximum(sizes[answer.rows], numpy.frombuffer(answer.sizes, "<i8"))
        return sizes

    @property
    def lowest_rank(self) -> int:
        ranks = b"".join(answer.ranks for _, answer in self._answers)
        return int(numpy.frombuffer(ranks, "<i4").min(initial=wire.TOP_RANK))

    @property
    def leaving(self) -> set[Member]:
        return {member for member, answer in self._answers if answer.leaving}

    async def at_homes(self) -> None:
        ranking = ranking_of(self._session.members, self._keys)
        await self._ask(ranking.next_homes(numpy.arange(len(self._keys))))
        if self._uses and len(self._session.members) > 1:
            for member, answer in self._answers:
                self.use_replicas(ranking, member, answer.rows[numpy.frombuffer(answer.replicas, "u1") > 1])

    async def everywhere(self, rows: Array) -> None:
        """It asks again if a node fails, since one that has just left may have handed its values over."""
        failures = -1
        while len(rows) and failures < len(self._session.failed):
            failures = len(self._session.failed)
            await self._ask(dict.fromkeys(self._session.working, rows))

    async def until(self, found: Callable[[Holding], bool], *, leading: bool = False) -> Array:
        """Say for each key whether it is `found`. With `leading`, all after the first miss may be misses."""
        await self.at_homes()
        held, start, step = self._judge(found), 0, 1 if leading else len(self._keys)
        # A prefix mostly does end at its first miss, so the others are asked for ever more at a time.
        while len(self._session.members) > 1 and start <= first_miss(held) < len(held):
            await self.everywhere(rows := numpy.flatnonzero(~held)[:step])
            held, start, step = self._judge(found), rows[-1] + 1, step * 16
        return held

    def _judge(self, found: Callable[[Holding], bool]) -> Array:
        verdicts = {holding: found(holding) for holding in set(self._holdings)}
        return numpy.frombuffer(bytes(map(verdicts.__getitem__, self._holdings)), bool).take(self._numbers)

    def use_replicas(self, ranking: Ranking, home: Member, rows: Array) -> None:
        """Replicas age together, or the spare of a key that is read all the time would be evicted."""
        if len(rows):
            ranking.count_copy(home, rows)
            others = ranking.nearest(rows, _TOLD)
            self._session.tell((member, self._request(due, True)) for member, due in others.items())

    def _request(self, rows: Array, uses: bool) -> bytes:
        return wire.request(Verb.LOOK_UP, (uses,), self._families, self._keys.take(rows))

    async def _ask(self, asked: Mapping[Member, Array]) -> None:
        requests = {member: self._request(rows, self._uses) for member, rows in asked.items()}
        answers = await self._session.ask(requests, lambda member, data: _parse(data, asked[member]))
        known = self._session.fleet.formats
        self._answers += answers.items()
        for member, answer in answers.items():
            if len(answer.formats) == 1:
                continue
            found: list[Holding] = [_NOWHERE]
            for ids in answer.formats[1:]:
                for id in ids - known.keys():
                    await describe(self._session, member, id)
                found.append(Holding([(member, known[id]) for id in ids if id in known]))
            self._add(answer.rows, answer.holdings, found)

    def _add(self, rows: Array, numbers: Array, found: list[Holding]) -> None:
        """Each row also lies where its number in `found` says."""
        if numpy.count_nonzero(before := self._numbers.take(rows)):
            pairs, numbers = numpy.unique(before * len(found) + numbers, return_inverse=True)
            found = [self._holdings[pair // len(found)] | found[pair % len(found)] for pair in pairs.tolist()]
        self._numbers.put(rows, numbers + len(self._holdings))
        self._holdings += found


async def describe(session: Session, member: Member, id: int) -> None:
    """Have the fleet know that format, unless the node no longer has a value in it."""
    request = wire.request(Verb.DESCRIBE, (id,))
    answers = await session.ask({member: request}, lambda _, data: wire.parse(data, bytes)[0])
    if description := answers.get(member):
        known = session.fleet.formats
        if len(known) >= _MAX_FORMATS:
            del known[next(filter(None, known))]
        known[id] = described(id, description)


def _parse(data: bytes, rows: Array) -> _Answer:
    fields, count = split_fields(data), len(rows)
    if len(fields) != 6 or [*map(len, fields[:4])] != [4 * count, 8 * count, 4 * count, count]:
        raise wire.malformed("it does not have an item for each key")
    holdings, formats = numpy.frombuffer(fields[0], numpy.uint32), _formats_of(fields[4])
    if numpy.count_nonzero(holdings >= len(formats)):
        raise wire.malformed("a key names no list of formats")
    return _Answer(rows, holdings, fields[1], fields[2], fields[3], formats, any(fields[5]))


@functools.lru_cache(maxsize=256)
def _formats_of(lists: bytes) -> tuple[frozenset[int], ...]:
    """Number 0 is for the keys that have none."""
    arrays = wire.parse(lists, *["<u8"] * len(split_fields(lists)))
    return frozenset(), *(frozenset(ids.tolist()) for ids in arrays)
