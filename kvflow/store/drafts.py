"""Values that are written in ranges over many calls, straight into room that their nodes have reserved.

Nobody can read a draft until it is finished. One whose writer dies, or whose time runs out, is dropped.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy

from ..engine.lowlevel import PUSH, join_fields
from . import wire
from .catalogue import Catalogue, PutOptions
from .formats import BUFFERS
from .loans import Ranges, loan_of, totals
from .long_loans import LongLoan, Place, RangeResult, give_back, move_ranges, release
from .lookups import Search
from .placement import Member, ranking_of
from .session import Session
from .values import Values
from .wire import Array, Verb
from .writes import MAX_REPLICAS, RESULTS, PutResult

DraftResult = PutResult | Literal["open", "not open"]

_MAX_ORPHANS = 1 << 16


@dataclass
class _Draft:
    shared: bool
    places: list[Place]  # One for each replica.
    starts: int  # That have not been finished.
    orphans: int  # Of those, the starts of an earlier draft of this name, which may never be finished.


class Drafts:
    """A finish waits for other calls, so that no value is published while a write to it is under way."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._drafts: dict[bytes, _Draft] = {}
        # By name, the unfinished starts of a dropped draft. Their finishes must not publish the next one.
        self._orphans: dict[bytes, int] = {}
        self._starting, self._writing = asyncio.Lock(), asyncio.Lock()
        self._tasks = catalogue.lowlevel.tasks("kvflow-store")

    async def start(
        self, names: list[bytes], sizes: list[int], options: PutOptions, ttl: float, shared: bool
    ) -> list[DraftResult]:
        """Reserve room. "stored" says that it is there, and "open" that this member has that draft already.

        With `shared`, whoever else starts the name writes to the same room, and may write only a part of it.
        The value then appears once one of them has written all of it, or all of them have finished.
        """
        async with self._starting:
            firsts = {name: row for row, name in reversed([*enumerate(names)]) if name not in self._drafts}
            rows = sorted(firsts.values())
            fresh, nbytes = [names[row] for row in rows], numpy.array(sizes, numpy.int64)[rows]
            got = dict(zip(rows, await self._place(fresh, nbytes, options, ttl, shared), strict=True))
            results: list[DraftResult] = []
            for row, name in enumerate(names):
                if row in got or not (draft := self._drafts.get(name)):
                    results.append(got.get(firsts.get(name, row), "failed"))
                elif shared and draft.places[0].nbytes == sizes[row]:
                    draft.starts += 1
                    results.append("stored")
                else:
                    results.append("open")
            return results

    async def write(self, names: list[bytes], values: Values) -> list[RangeResult]:
        """A failure on the way drops the drafts that were started with its own, on that node."""
        async with self._writing, self._catalogue.granted(values) as session:
            places = [draft.places if (draft := self._drafts.get(name)) else [] for name in names]
            return await move_ranges(session, PUSH, values, places)

    async def finish(self, names: list[bytes], wanted: list[bool]) -> list[DraftResult]:
        """Publish those that are `wanted`, and drop the rest, which gives "failed"."""
        async with self._writing, self._starting:
            results: dict[bytes, DraftResult] = {}
            wholes: dict[LongLoan, Array] = {}
            due: dict[bytes, tuple[_Draft, int]] = {}
            for name, keep in zip(names, wanted, strict=True):
                if not (draft := self._drafts.get(name)):
                    self._remember(name, self._orphans.pop(name, 0) - 1)
                    continue
                lent, index = draft.places[0]
                if draft.shared and lent not in wholes:
                    wholes[lent] = _covered(lent.loan.sizes, lent.written)
                whole = not draft.shared or wholes[lent][index]
                draft.starts -= 1
                results[name] = "stored"
                if whole or not keep or not draft.starts:
                    verdict = wire.GIVEN_UP if not keep else wire.WHOLE if whole else wire.PART
                    due[name] = self._end(name), verdict
            results |= await self._settle(due)
            return [results.get(name, "not open") for name in names]

    async def _place(
        self, names: list[bytes], sizes: Array, options: PutOptions, ttl: float, shared: bool
    ) -> list[PutResult]:
        session, keys = self._catalogue.session(), self._catalogue.keys(names)
        results = numpy.full(len(names), wire.FAILED if session.fleet.members else wire.FULL)
        replicas = min(options.replicas, MAX_REPLICAS)
        lacking = numpy.full(len(names), replicas)
        if len(session.fleet.members) > 1:
            # If another node has it, its home would take a second value.
            held = await Search(session, keys, [BUFFERS.family], False).until(bool)
            results[held], lacking[held] = wire.EXISTS, 0

        async def reserve(member: Member, rows: Array) -> Array:
            labels = join_fields(self._catalogue.label(names[row]) for row in rows.tolist())
            numbers = shared, ttl, options.pin, replicas
            request = wire.request(Verb.RESERVE, numbers, keys.take(rows), sizes[rows], labels)
            async with contextlib.AsyncExitStack() as claim:
                peer, answer = await claim.enter_async_context(session.claim(member, request))
                grant, got, counts, spans = wire.parse(answer, bytes, "u1", "<u4", wire.SPAN, start=8)
                wire.check_lengths(len(rows), got, counts)
                if len(room := numpy.flatnonzero(got == wire.STORED)):
                    # The loan's rows are those of the request, by which the node knows the drafts.
                    loan = loan_of(peer, grant, room, sizes[rows[room]], counts[room], spans)
                    lent = LongLoan(member, loan, int.from_bytes(answer[:8], "little"))
                    opened = [names[row] for row in rows[room].tolist()]
                    lent.keep(self._tasks, claim, ttl, partial(self._forget, lent, opened))
                    for index, name in enumerate(opened):
                        if name not in self._drafts:
                            orphans = self._orphans.pop(name, 0)
                            self._drafts[name] = _Draft(shared, [], 1 + orphans, orphans)
                        self._drafts[name].places.append(Place(lent, index))
            return got  # type: ignore[no-any-return]

        ranking = ranking_of(session.members, keys, self._catalogue.preferred(options))
        while homes := ranking.next_homes(numpy.flatnonzero(lacking)):
            answers = await session.visit(
                {each: partial(reserve, each, rows) for each, rows in homes.items()}
            )
            for member, got in answers.items():
                rows = homes[member]
                results[rows] = numpy.minimum(results[rows], got)
                lacking[rows[got == wire.STORED]] -= 1
                lacking[rows[got == wire.EXISTS]] = 0
                ranking.count_copy(member, rows[got == wire.STORED])
        return [RESULTS[number] for number in results.tolist()]

    async def _settle(self, due: dict[bytes, tuple[_Draft, int]]) -> dict[bytes, PutResult]:
        results = dict.fromkeys(due, wire.FAILED)
        nodes = defaultdict[Member, dict[LongLoan, dict[bytes, int]]](lambda: defaultdict(dict))
        for name, (draft, _) in due.items():
            for lent, index in draft.places:
                nodes[lent.member][lent][name] = index
        unsettled = {lent for loans in nodes.values() for lent in loans}

        async def settle(session: Session, member: Member) -> None:
            for lent, indexes in nodes[member].items():
                verdicts = bytes(wire.GIVEN_UP if name in split else due[name][1] for name in indexes)
                rows = lent.loan.rows[[*indexes.values()]].astype("<u4")
                request = wire.request(Verb.SETTLE, (lent.claim_id, time.time_ns()), rows, verdicts)
                (got,) = wire.parse(await session.ask_holder(member, lent.loan.peer, request), "u1")
                wire.check_lengths(len(rows), got)
                for name, result in zip(indexes, got.tolist(), strict=True):
                    results[name] = min(results[name], result)
                unsettled.remove(lent)

        try:
            session = self._catalogue.session()
            parts = {
                name: draft for name, (draft, said) in due.items() if draft.shared and said != wire.WHOLE
            }
            split = await self._split_among_nodes(session, parts)
            await session.visit({member: partial(settle, session, member) for member in nodes})
        finally:
            await give_back(unsettled)
            await release(place.lent for draft, _ in due.values() for place in draft.places)
        return {name: RESULTS[number] for name, number in results.items()}

    async def _split_among_nodes(self, session: Session, parts: dict[bytes, _Draft]) -> set[bytes]:
        """Those whose other writers may be on another node, as when one has just joined. It spoils theirs."""
        asked = {
            member: names
            for member in session.fleet.members
            if (names := [name for name, draft in parts.items() if draft.places[0].lent.member != member])
        }

        def parse(member: Member, answer: bytes) -> list[bytes]:
            wire.check_lengths(len(asked[member]), *(found := wire.parse(answer, "u1")))
            return [name for name, there in zip(asked[member], found[0], strict=True) if there]

        keys, working = self._catalogue.keys, set(session.working)
        requests = {each: wire.request(Verb.SPOIL, (), keys(asked[each])) for each in asked.keys() & working}
        answers = await session.ask(requests, parse) if requests else {}
        return set().union(*(asked | answers).values())

    def _end(self, name: bytes) -> _Draft:
        draft = self._drafts.pop(name)
        if draft.shared:
            self._remember(name, draft.starts - draft.orphans)
        return draft

    def _remember(self, name: bytes, orphans: int) -> None:
        if orphans > 0:
            self._orphans[name] = orphans
            if len(self._orphans) > _MAX_ORPHANS:
                del self._orphans[next(iter(self._orphans))]

    def _forget(self, lent: LongLoan, names: list[bytes]) -> None:
        for name in names:
            if draft := self._drafts.get(name):
                draft.places = [place for place in draft.places if place.lent is not lent]
                if not draft.places:
                    self._end(name)


def _covered(sizes: Array, written: list[Ranges]) -> Array:
    """For each value, whether the ranges leave none of its bytes out."""
    # Bytes are counted through all the values, with an empty range at both ends of each.
    bounds = totals(sizes)
    starts = numpy.concatenate([bounds, *(bounds[each.values] + each.offsets for each in written)])
    ends = starts + numpy.concatenate([numpy.zeros_like(bounds), *(each.lengths for each in written)])
    order = starts.argsort()
    reached = numpy.maximum.accumulate(ends[order])[:-1]
    gaps = reached[starts[order][1:] > reached]
    whole = numpy.ones(len(sizes), bool)
    whole[bounds.searchsorted(gaps, "right") - 1] = False
    return whole
