"""Loads values from the nodes that have them."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

import numpy

from ..engine.lowlevel import PULL, Plan
from ..engine.peer import Peer
from ..memory.devices import HOST
from . import wire
from .formats import Format
from .loans import Loan, all_of, loan_of
from .lookups import Holding, Search
from .placement import Member, ranking_of
from .readers import Part, cover
from .session import Session
from .values import CacheBlocks, Values
from .wire import Array, Verb

# A pattern numbers its blocks in 32 bits.
_PATTERN_REACH = wire.GRANULE << 32


def read_request(session: Session, keys: Array, format: Format, ttl: float, exporting: bool = False) -> bytes:
    return wire.request(Verb.READ, (exporting, session.ask_timeout / 2, ttl, format.id), keys)


def lent_in(peer: Peer, answer: bytes, rows: Array) -> tuple[Loan | None, Array, Array]:
    """What a read brought: a loan, its values' numbers of replicas, and the rows to ask for again."""
    lent, sizes, counts, spans, replicas = wire.parse(answer, bytes, "<i8", "<u4", wire.SPAN, "u1", start=8)
    wire.check_lengths(len(rows), sizes, counts, replicas)
    ready = numpy.flatnonzero(sizes >= 0)
    loan = loan_of(peer, lent, rows[ready], sizes[ready], counts[ready], spans) if len(ready) else None
    return loan, replicas[ready], rows[sizes == wire.LATER]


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
        request = read_request(session, keys.take(rows), format, session.left, exporting)
        async with session.claim(member, request) as (peer, answer):
            loan, replicas, rows = lent_in(peer, answer, rows)
            if not loan:
                return
            await use(loan, replicas)


class Read:
    """One get. Each key's home is asked for the destination's own format. The rest are searched for."""

    def __init__(self, session: Session, keys: Array, into: Values) -> None:
        self._session, self._keys, self._into = session, keys, into
        self._sizes = numpy.full(len(keys), wire.MISSING)
        self._replicated = numpy.zeros(len(keys), bool)

    async def run(self) -> Array:
        """Give each value's size, or -1. One that the destination does not take is not loaded."""
        session, own = self._session, Part(self._into.format)
        ranking = ranking_of(session.members, self._keys)
        homes = ranking.next_homes(numpy.arange(len(self._keys)))
        await self._load({member: {own: rows} for member, rows in homes.items()})
        if len(session.members) == 1 and (self._into.reader.layout is None or all_of(self._sizes >= 0)):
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
        if not all_of(taken):
            for at in numpy.flatnonzero(~taken):
                taken[at] = into.takes(int(loan.rows[at]), int(loan.sizes[at]))
            loan = loan.only(taken)
        if len(loan.rows):
            for ours, ranges in into.portions(loan.rows, loan.sizes):
                await self._session.move(PULL, loan.peer, loan.end(ranges), ours)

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
            await move(PULL, loan.peer, (loan.grant, theirs), (into.grant, ours))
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
                    (into.grant, into.plan(numpy.array([row]), route.dst)),
                )
