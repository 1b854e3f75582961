"""Finds which nodes have which formats of some keys.

A key's home is asked first. What it lacks is asked of every node, since a key may lie anywhere: its home may
have been full or away, or have joined later. So no node needs to know what the others hold.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy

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
    holdings: Array  # For each key, its number in `formats`.
    sizes: Array
    ranks: Array
    replicas: Array
    formats: list[list[int]]
    leaving: bool


def formats_in(holding: Holding) -> frozenset[Format]:
    return frozenset(format for _, format in holding)


class Search:
    """For each key, what has been found so far. `rows` are positions among the keys."""

    def __init__(self, session: Session, keys: Array, families: Iterable[int], uses: bool) -> None:
        """With no `families`, it finds every format. `uses` says whether that counts as using them."""
        self.holdings = [_NOWHERE] * len(keys)
        self.sizes = numpy.full(len(keys), wire.MISSING)  # Of use only where a key has one format.
        self.ranks = numpy.full(len(keys), wire.TOP_RANK, numpy.int32)
        self.leaving = set[Member]()  # Those that said so.
        self._session, self._keys, self._uses = session, keys, uses
        self._families = numpy.array(list(families), numpy.uint64)

    async def at_homes(self) -> None:
        ranking = ranking_of(self._session.members, self._keys)
        homes = ranking.next_homes(numpy.arange(len(self._keys)))
        for member, answer in (await self._ask(homes)).items():
            if self._uses:
                self.use_replicas(ranking, member, homes[member][answer.replicas > 1])

    async def everywhere(self, rows: Array) -> None:
        """It asks again if a node fails, since one that has just left may have handed its values over."""
        failures = -1
        while len(rows) and failures < len(self._session.failed):
            failures = len(self._session.failed)
            await self._ask(dict.fromkeys(self._session.working, rows))

    async def until(self, found: Callable[[Holding], bool], *, leading: bool = False) -> list[bool]:
        """Say for each key whether it is `found`. With `leading`, all after the first miss may be misses."""
        await self.at_homes()
        held, start, step = self.judge(found), 0, 1 if leading else len(self._keys)
        while len(self._session.members) > 1 and False in held[start:]:
            # A prefix mostly does end at its first miss, so the others are asked for ever more at a time.
            missing = itertools.islice((row for row in range(start, len(held)) if not held[row]), step)
            await self.everywhere(rows := numpy.fromiter(missing, int))
            held, start, step = self.judge(found), rows[-1] + 1, step * 16
            if False in held[:start]:
                break
        return held

    def judge(self, found: Callable[[Holding], bool]) -> list[bool]:
        verdicts = {holding: found(holding) for holding in set(self.holdings)}
        return list(map(verdicts.__getitem__, self.holdings))

    def use_replicas(self, ranking: Ranking, home: Member, rows: Array) -> None:
        """Replicas age together, or the spare of a key that is read all the time would be evicted."""
        if len(rows):
            ranking.count_copy(home, rows)
            others = ranking.nearest(rows, _TOLD)
            self._session.tell((member, self._request(due, True)) for member, due in others.items())

    def _request(self, rows: Array, uses: bool) -> bytes:
        return wire.request(Verb.LOOK_UP, (uses,), self._families, self._keys[rows])

    async def _ask(self, asked: Mapping[Member, Array]) -> dict[Member, _Answer]:
        requests = {member: self._request(rows, self._uses) for member, rows in asked.items()}
        answers = await self._session.ask(requests, lambda member, data: _parse(data, len(asked[member])))
        for member, answer in answers.items():
            if answer.leaving:
                self.leaving.add(member)
            if len(answer.formats) > 1:
                self._add(member, asked[member], answer, await self._formats(member, answer.formats))
        return answers

    def _add(self, member: Member, rows: Array, answer: _Answer, formats: Mapping[int, Format]) -> None:
        table = [Holding((member, formats[id]) for id in ids if id in formats) for ids in answer.formats]
        holdings = self.holdings
        for row, number in zip(rows.tolist(), answer.holdings.tolist(), strict=True):
            holdings[row] = holdings[row] | table[number] if holdings[row] else table[number]
        self.sizes[rows] = numpy.maximum(self.sizes[rows], answer.sizes)
        self.ranks[rows] = numpy.minimum(self.ranks[rows], answer.ranks)

    async def _formats(self, member: Member, lists: Sequence[list[int]]) -> dict[int, Format]:
        known, found = self._session.fleet.formats, {}
        for id in set().union(*lists):
            if not (format := known.get(id) or await describe(self._session, member, id)):
                continue
            found[id] = format
        return found


async def describe(session: Session, member: Member, id: int) -> Format | None:
    """None if the node no longer has a value in that format."""
    request = wire.request(Verb.DESCRIBE, (id,))
    answers = await session.ask({member: request}, lambda _, data: wire.parse(data, bytes)[0])
    if not answers.get(member):
        return None
    known = session.fleet.formats
    if len(known) >= _MAX_FORMATS:
        del known[next(filter(None, known))]
    format = known[id] = described(id, answers[member])
    return format


def _parse(data: bytes, count: int) -> _Answer:
    *columns, lengths, ids, leaving = wire.parse(data, "<u4", "<i8", "<i4", "u1", "<u4", "<u8", bytes)
    wire.check_lengths(count, *columns)
    holdings, sizes, ranks, replicas = columns
    if holdings.max(initial=0) >= len(lengths):
        raise wire.malformed("a key names no list of formats")
    ends, every = itertools.accumulate(lengths.tolist(), initial=0), ids.tolist()
    formats = [every[start:end] for start, end in itertools.pairwise(ends)]
    return _Answer(holdings, sizes, ranks, replicas, formats, any(leaving))
