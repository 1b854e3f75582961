"""Values that a reader holds in their nodes' memory, to read them in ranges over many calls.

A held value is not evicted. If it is removed or replaced, its holder still reads the bytes that it had.
"""

import contextlib
from collections import defaultdict
from functools import partial

import numpy

from ..engine.lowlevel import PULL
from . import wire
from .catalogue import Catalogue
from .formats import BUFFERS
from .long_loans import LongLoan, Place, RangeResult, move_ranges, release
from .lookups import Search
from .placement import Member
from .reads import lent_in, read_request
from .session import Session
from .values import Values
from .wire import Array


class Holds:
    """A name may be held several times over. Reads use its latest hold, and `end` ends its earliest."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._places: dict[bytes, list[Place]] = {}
        self._tasks = catalogue.lowlevel.tasks("kvflow-store")

    def __contains__(self, name: bytes) -> bool:
        return name in self._places

    async def start(self, names: list[bytes], ttl: float, handles: list[bytes] | None = None) -> list[int]:
        """Give each value's size, or -1. The other calls know them by their `handles`, if it has any."""
        session, keys = self._catalogue.session(), self._catalogue.keys(names)
        await (search := Search(session, keys, [BUFFERS.family], False)).until(bool)
        holders = [{member for member, _ in holding} for holding in search.holdings]
        sizes, own = numpy.full(len(names), wire.MISSING), session.lowlevel.incarnation
        hold = partial(self._hold, session, keys, handles or names, ttl, sizes)
        while True:
            due = defaultdict[Member, list[int]](list)
            for row, untried in enumerate(holders):
                if untried and sizes[row] < 0:
                    untried.remove(member := max(untried, key=lambda each: each.incarnation == own))
                    due[member].append(row)
            if not due:
                return sizes.tolist()  # type: ignore[no-any-return]
            await session.visit({each: partial(hold, each, numpy.array(rows)) for each, rows in due.items()})

    async def renew(self, names: list[bytes], ttl: float) -> list[int]:
        """As `start`, and then ends each name's earlier hold."""
        distinct = list(dict.fromkeys(names))
        sizes = dict(zip(distinct, await self.start(distinct, ttl), strict=True))
        await self.end([name for name in distinct if len(self._places.get(name, ())) > (sizes[name] >= 0)])
        return [sizes[name] for name in names]

    async def read(self, names: list[bytes], into: Values) -> list[RangeResult]:
        async with self._catalogue.granted(into) as session:
            return await move_ranges(session, PULL, into, [self._places.get(name, [])[-1:] for name in names])

    async def end(self, names: list[bytes]) -> None:
        """A name that is not held is no error, since its time may have run out."""
        ended = []
        for name in names:
            if places := self._places.get(name):
                ended.append(places.pop(0).lent)
                if not places:
                    del self._places[name]
        await release(ended)

    async def _hold(
        self,
        session: Session,
        keys: Array,
        names: list[bytes],
        ttl: float,
        sizes: Array,
        member: Member,
        rows: Array,
    ) -> None:
        while len(rows):
            async with contextlib.AsyncExitStack() as claim:
                request = read_request(session, keys.take(rows), BUFFERS, ttl)
                loan, _, rows = lent_in(
                    *await claim.enter_async_context(session.claim(member, request)), rows
                )
                if not loan:
                    return
                lent, held = LongLoan(member, loan), [names[row] for row in loan.rows.tolist()]
                lent.keep(self._tasks, claim, ttl, partial(self._forget, lent, held))
            for index, name in enumerate(held):
                self._places.setdefault(name, []).append(Place(lent, index))
            sizes[loan.rows] = loan.sizes

    def _forget(self, lent: LongLoan, names: list[bytes]) -> None:
        for name in names:
            if others := [place for place in self._places.pop(name, ()) if place.lent is not lent]:
                self._places[name] = others
