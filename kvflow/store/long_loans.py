"""Loans that outlast the call that made them, so that later calls can move ranges of their values."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal, NamedTuple

import numpy

from .._util.tasks import Tasks
from ..engine.lowlevel import PULL, Direction
from .loans import Loan, Ranges
from .placement import Member
from .session import Session
from .values import Values

RangeResult = Literal["moved", "not open", "out of range", "failed"]


class LongLoan:
    """It ends when the last of its users has released it, or when its time is up."""

    def __init__(self, member: Member, loan: Loan, claim_id: int = 0) -> None:
        self.member, self.loan, self.claim_id = member, loan, claim_id
        self.users = len(loan.rows)  # One for each value, at first.
        self.written: list[Ranges] = []
        self._released = asyncio.Event()

    def keep(
        self, tasks: Tasks, claim: contextlib.AsyncExitStack, ttl: float, ended: Callable[[], None]
    ) -> None:
        """Take over `claim`, whose closing gives the values back to the node."""

        async def wait(owned: contextlib.AsyncExitStack) -> None:
            async with owned:
                owned.callback(ended)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._released.wait(), ttl)

        self._task = tasks.start(wait(claim.pop_all()))


class Place(NamedTuple):
    """One value of a loan."""

    lent: LongLoan
    index: int  # type: ignore[assignment]  # It hides `tuple.index`.

    @property
    def nbytes(self) -> int:
        return int(self.lent.loan.sizes[self.index])


async def release(loans: Iterable[LongLoan]) -> None:
    """Take a user off each, as often as it is named."""
    unused = []
    for lent in loans:
        lent.users -= 1
        if not lent.users:
            unused.append(lent)
    await give_back(unused)


async def give_back(loans: Iterable[LongLoan]) -> None:
    """Their nodes hear of it before any later call."""
    tasks = set()
    for lent in loans:
        lent._released.set()
        tasks.add(lent._task)
    if tasks:
        await asyncio.wait(tasks)


async def move_ranges(
    session: Session, direction: Direction, values: Values, places: list[list[Place]]
) -> list[RangeResult]:
    """Move each row's ranges to or from all of its places. `values.sizes` are how far the ranges reach."""
    results: list[RangeResult] = []
    due = defaultdict[Member, dict[LongLoan, list[tuple[int, int]]]](lambda: defaultdict(list))
    for row, (reach, found) in enumerate(zip(values.sizes.tolist(), places, strict=True)):
        results.append("not open" if not found else "out of range" if reach > found[0].nbytes else "moved")
        for lent, index in found if results[row] == "moved" else ():
            due[lent.member][lent].append((row, index))
    used = [lent for loans in due.values() for lent in loans]
    unfinished = set(used)

    async def visit(member: Member) -> None:
        for lent, pairs in due[member].items():
            rows, indexes = numpy.array(pairs).T
            for ours, ranges in values.portions(rows, lent.loan.sizes[indexes]):
                assert ranges
                theirs = lent.loan.end(ranges := ranges._replace(values=indexes[ranges.values]))
                if direction is PULL:
                    await session.move(direction, lent.loan.peer, theirs, ours)
                else:
                    await session.move(direction, lent.loan.peer, ours, theirs)
                    lent.written.append(ranges)
            unfinished.remove(lent)

    for lent in used:
        lent.users += 1  # Another thread may let go of the values meanwhile.
    try:
        await session.visit({member: partial(visit, member) for member in due})
    finally:
        # Only the end of a loan stops what is left of a failed write, whose values must not be published.
        await give_back(() if direction is PULL else unfinished)
        await release(used)
    for lent in unfinished:
        for row, _ in due[lent.member][lent]:
            results[row] = "failed"
    return results
