"""Loads values from the nodes that have them."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import numpy

from ..engine.lowlevel import PULL, Grant, Plan
from ..engine.peer import Peer
from ..memory.devices import HOST
from . import wire
from .formats import Format
from .lookups import Holding, Search
from .placement import Member, ranking_of
from .readers import Part, cover
from .session import Session
from .values import CacheBlocks, Values
from .wire import Array, Verb

# A pattern numbers its blocks in 32 bits.
_PATTERN_REACH = wire.GRANULE << 32


def _all(flags: Array) -> bool:
    """Several times as fast as `flags.all()`, on a batch's keys."""
    return bool(numpy.count_nonzero(flags) == len(flags))


class Loan(NamedTuple):
    """Some values in a node's memory, while its lease on them lasts. The arrays have an item for each."""

    peer: Peer
    grant: Grant
    rows: Array
    sizes: Array
    counts: Array  # Of its spans.
    spans: Array

    def only(self, chosen: Array) -> "Loan":
        if _all(chosen):
            return self
        spans = self.spans[chosen.repeat(self.counts)]
        return Loan(self.peer, self.grant, self.rows[chosen], self.sizes[chosen], self.counts[chosen], spans)

    def end(self) -> tuple[Grant, Plan]:
        """As one end of a transfer: the values, one after another."""
        return self.grant, Plan().add_spans(self.spans.tobytes())


def loan_of(peer: Peer, lent: bytes, rows: Array, sizes: Array, counts: Array, spans: Array) -> Loan:
    """From a node's answer, which it checks."""
    wire.check_lengths(counts.sum(), spans)
    if not _all(counts) or spans[:, 1].sum() != sizes.sum(dtype=numpy.uint64):
        raise wire.malformed("its spans do not add up to its values")
    return Loan(peer, Grant.decode(lent), rows, sizes, counts, spans)


async def borrow(
    session: Session,
    member: Member,
    keys: Array,
    rows: Array,
    format: Format,
    use: Callable[[Loan, Array], Awaitable[None]],
    *,
    exporting: bool = False,
) -> None:
    """Give `use` what the node has, with their numbers of replicas. A disk gives them in several loans."""
    while len(rows):
        numbers = exporting, session.ask_timeout / 2, session.left, format.id
        async with session.claim(member, wire.request(Verb.READ, numbers, keys.take(rows))) as (peer, answer):
            lent, sizes, counts, spans, replicas = wire.parse(
                answer, bytes, "<i8", "<u4", wire.SPAN, "u1", start=8
            )
            wire.check_lengths(len(rows), sizes, counts, replicas)
            if not len(ready := numpy.flatnonzero(sizes >= 0)):
                return
            await use(loan_of(peer, lent, rows[ready], sizes[ready], counts[ready], spans), replicas[ready])
        rows = rows[sizes == wire.LATER]


class Read:
    """One get. Each key's home is asked for the destination's own format. The rest are searched for."""

    def __init__(self, session: Session, keys: Array, into: Values, grant: Grant) -> None:
        self._session, self._keys, self._into, self._grant = session, keys, into, grant
        self._sizes = numpy.full(len(keys), wire.MISSING)
        self._replicated = numpy.zeros(len(keys), bool)

    async def run(self) -> Array:
        """Give each value's size, or -1. One that the destination does not take is not loaded."""
        session, own = self._session, Part(self._into.format)
        ranking = ranking_of(session.members, self._keys)
        homes = ranking.next_homes(numpy.arange(len(self._keys)))
        await self._load({member: {own: rows} for member, rows in homes.items()})
        if len(session.members) == 1 and (self._into.reader.layout is None or _all(self._sizes >= 0)):
            return self._sizes
        search = Search(session, self._keys, [self._into.reader.family], True)
        for member, rows in homes.items():
            search.use_replicas(ranking, member, rows[self._replicated[rows]])
        tried = {
            row: {(member, own.format)}
            for member, rows in homes.items()
            for row in rows[self._sizes[rows] < 0].tolist()
        }
        failures = -1
        while missing := [row for row in tried if self._sizes[row] < 0]:
            if failures < len(session.failed):
                await search.everywhere(numpy.array(missing))
                if failures := len(session.failed):
                    # A node that has just left may have handed its values to one that was tried before.
                    tried = {row: set() for row in missing}
            if not await self._load_found(search, missing, tried):
                break
        return self._sizes

    async def _load_found(
        self, search: Search, missing: list[int], tried: dict[int, set[tuple[Member, Format]]]
    ) -> bool:
        """Try one way to fill each of those rows. False if there is none left."""
        alike, working = defaultdict[Holding, list[int]](list), set(self._session.working)
        holdings = search.holdings
        for row in missing:
            alike[holdings[row] - tried[row]].append(row)
        loads = defaultdict[Member, dict[Part, list[int]]](lambda: defaultdict(list))
        for holding, rows in alike.items():
            holders = {format: member for member, format in holding if member in working}
            for part in cover(self._into.reader, frozenset(holders)):
                loads[holders[part.format]][part] += rows
        loaded = await self._load(
            {
                member: {part: numpy.array(rows) for part, rows in parts.items()}
                for member, parts in loads.items()
            }
        )
        for member, parts in loads.items():
            for part, rows in parts.items():
                for row in set(rows).difference(*loaded[member, part]):
                    tried[row].add((member, part.format))
                    self._sizes[row] = wire.MISSING  # Whatever its other parts brought.
        return bool(loads)

    async def _load(self, loads: dict[Member, dict[Part, Array]]) -> dict[tuple[Member, Part], list[Array]]:
        """Gives the rows that each brought."""
        loaded = defaultdict[tuple[Member, Part], list[Array]](list)

        async def take(member: Member, part: Part, loan: Loan, replicas: Array) -> None:
            await (self._convert(part, loan) if part.route else self._copy(loan))
            self._sizes[loan.rows] = self._into.sizes[loan.rows] if part.route else loan.sizes
            self._replicated[loan.rows] = replicas > 1
            loaded[member, part].append(loan.rows)

        async def visit(member: Member) -> None:
            for part, rows in loads[member].items():
                await borrow(
                    self._session, member, self._keys, rows, part.format, partial(take, member, part)
                )

        await self._session.visit({member: partial(visit, member) for member in loads})
        return loaded

    async def _copy(self, loan: Loan) -> None:
        into, taken = self._into, loan.sizes == self._into.sizes[loan.rows]
        if not _all(taken):
            for at in numpy.flatnonzero(~taken):
                taken[at] = into.takes(int(loan.rows[at]), int(loan.sizes[at]))
            loan = loan.only(taken)
        if len(loan.rows):
            ours = into.fronts(loan.rows, loan.sizes)
            await self._session.move(PULL, loan.peer, loan.end(), (self._grant, ours))

    async def _convert(self, part: Part, loan: Loan) -> None:
        into, route, move = self._into, part.route, self._session.move
        assert isinstance(into, CacheBlocks) and route
        if (loan.sizes != part.nbytes).any():
            raise wire.malformed("a value does not have its format's size")
        starts = loan.spans[loan.counts.cumsum() - loan.counts, 0]
        direct = (loan.counts == 1) & (starts < _PATTERN_REACH)
        if direct.any():
            theirs = Plan().add_each(
                route.src, (starts[direct] // wire.GRANULE).astype(numpy.uint32).tobytes()
            )
            ours = into.plan(loan.rows[direct], route.dst)
            await move(PULL, loan.peer, (loan.grant, theirs), (self._grant, ours))
        if direct.all():
            return
        # Strides cannot follow a value across extents, so such a one comes whole into a buffer first.
        buffer, span = numpy.empty(part.nbytes, numpy.uint8), numpy.array([0, part.nbytes], "<u8").tobytes()
        async with self._session.lowlevel.private_grant(
            buffer, [(buffer.ctypes.data, 0, part.nbytes)], HOST
        ) as whole:
            for row in loan.rows[~direct].tolist():
                await move(
                    PULL, loan.peer, loan.only(loan.rows == row).end(), (whole, Plan().add_spans(span))
                )
                await move(
                    PULL,
                    None,
                    (whole, Plan().add_each(route.src, bytes(4))),
                    (self._grant, into.plan(numpy.array([row]), route.dst)),
                )
