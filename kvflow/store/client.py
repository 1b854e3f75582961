"""Takes a batch to the nodes. A node that fails costs only its own keys."""

import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from .._util.log import log
from .._util.tasks import together
from ..engine.lowlevel import PULL, Grant, LowLevel
from ..errors import (
    AccessDeniedError,
    ClosedError,
    DeadlineError,
    ExpiredError,
    InvalidArgumentError,
    KVFlowError,
    NotFoundError,
)
from ..metrics import cause_of
from .contact import Contact, Put, plan_of
from .placement import Member, Ranking, ranking_of
from .values import Values

Visit = Callable[[Contact, list[int]], Awaitable[None]]

_SHORT_REST = 1
# These are the caller's to mend, whichever node is asked.
_RAISED = (AccessDeniedError, ClosedError, InvalidArgumentError, NotFoundError)


class _Limit:
    """A call's timeout, which all of its visits share."""

    def __init__(self, timeout: float) -> None:
        self.timeout, self.ends = timeout, time.monotonic() + timeout


class Client:
    def __init__(self, lowlevel: LowLevel) -> None:
        self.members: list[Member] = []
        self.messages = 0
        self.lowlevel = lowlevel
        self._resting: dict[str, tuple[float, float]] = {}  # Until when, and for timeouts up to what.

    async def sizes(self, keys: list[bytes], touch: bool, timeout: float) -> list[int]:
        """-1 for a key that no node has."""
        sizes = [-1] * len(keys)

        async def visit(node: Contact, rows: list[int]) -> None:
            if len(rows) == len(keys):
                sizes[:] = await node.ask("has", keys, touch)
                return
            for row, nbytes in zip(
                rows, await node.ask("has", [keys[row] for row in rows], touch), strict=True
            ):
                sizes[row] = nbytes

        await self._search(keys, visit, sizes, timeout)
        return sizes

    async def get(self, keys: list[bytes], into: Values, grant: Grant, timeout: float) -> list[int]:
        """Each value's size, or -1. A value that `into` does not take is not loaded."""
        sizes = [-1] * len(keys)

        async def visit(node: Contact, rows: list[int]) -> None:
            theirs, entries = await node.borrow("read", [keys[row] for row in rows], into.origin)
            hits = [(row, entry) for row, entry in zip(rows, entries, strict=True) if entry]
            taken = {
                row: entry for row, entry in hits if entry[0] == into.sizes[row] or into.takes(row, entry[0])
            }
            if taken:
                ours = into.fronts(list(taken), [entry[0] for entry in taken.values()])
                await node.move(PULL, (Grant.decode(theirs), plan_of(taken.values()), grant, ours))
            for row, entry in hits:
                sizes[row] = entry[0]

        await self._search(keys, visit, sizes, timeout)
        return sizes

    async def put(
        self, keys: list[bytes], values: Values, grant: Grant, replicas: int, pin: float, timeout: float
    ) -> list[Put]:
        first_rows: dict[bytes, int] = {}
        # For each key, the nodes that it went to, best first, with their answers.
        answers: dict[int, dict[str, Put]] = {
            row: {} for row, key in enumerate(keys) if first_rows.setdefault(key, row) == row
        }

        async def visit(node: Contact, rows: list[int]) -> None:
            for row, answer in zip(
                rows, await node.write([keys[row] for row in rows], values, rows, grant, pin), strict=True
            ):
                if answers[row][node.member.name] == "failed":
                    answers[row][node.member.name] = answer

        limit, ranking = _Limit(timeout), self._ranking(keys, timeout)
        sent: dict[int, list[int]] = {}
        while ranking:
            lacking = {
                row: replicas - len(got) + [*got.values()].count("failed") for row, got in answers.items()
            }
            homes = set()
            for copy in range(min(max(lacking.values()), len(ranking.members))):
                for number, rows in ranking.next_homes(
                    row for row, count in lacking.items() if count > copy
                ).items():
                    homes.add(number)
                    # A node is sent all of its rows each time, so that the batch never evicts its own keys.
                    sent[number] = sorted(sent.get(number, []) + rows)
                    for row in rows:
                        answers[row][ranking.members[number].name] = "failed"
            if not homes:
                break
            await self._visit_all(ranking, {number: sent[number] for number in homes}, visit, limit)
        # Look-ups go to the best node that works, so its answer is the one that counts.
        results: list[Put] = []
        for row, key in enumerate(keys):
            result: Put = next(
                (got for got in answers[first_rows[key]].values() if got != "failed"), "failed"
            )
            results.append("exists" if result == "stored" and first_rows[key] != row else result)
        return results

    async def remove(self, keys: list[bytes], timeout: float) -> list[bool]:
        # Replicas and stand-ins may be anywhere.
        answers = await self.ask_all(self.members if keys else [], ["remove", keys], timeout)
        return list(map(any, zip([False] * len(keys), *answers.values(), strict=True)))

    async def ask_all(self, members: list[Member], query: list[Any], timeout: float) -> dict[Member, Any]:
        """The answers of those that gave one."""
        answers = {}

        async def visit(node: Contact, _: list[int]) -> None:
            answers[node.member] = await node.ask(*query)

        if members:
            everywhere: dict[int, list[int]] = {number: [] for number in range(len(members))}
            await self._visit_all(ranking_of(members, []), everywhere, visit, _Limit(timeout))
        return answers

    async def _search(self, keys: list[bytes], visit: Visit, sizes: list[int], timeout: float) -> None:
        """Visit nodes until every key has a size, or no node is left that may have it."""
        limit, ranking = _Limit(timeout), self._ranking(keys, timeout)
        rows = list(range(len(keys)))
        while ranking and (places := ranking.next_places(rows)):
            await self._visit_all(ranking, places, visit, limit)
            if -1 not in sizes:
                return
            rows = [row for row in rows if sizes[row] < 0]

    def _ranking(self, keys: list[bytes], timeout: float) -> Ranking | None:
        now = time.monotonic()
        self._resting = {name: rest for name, rest in self._resting.items() if rest[0] > now}
        resting = {name for name, (_, longest) in self._resting.items() if timeout <= longest}
        members = [member for member in self.members if member.name not in resting]
        return ranking_of(members, keys) if members and keys else None

    async def _visit_all(
        self, ranking: Ranking, rows_by_member: dict[int, list[int]], visit: Visit, limit: _Limit
    ) -> None:
        async def visit_one(number: int, rows: list[int]) -> None:
            alone = len(ranking.members) == 1
            node = Contact(self.lowlevel, ranking.members[number], limit.ends, alone)
            try:
                if node.left:
                    await visit(node, rows)
            except _RAISED:
                raise
            except KVFlowError as error:
                self.lowlevel.check()
                ranking.exclude(number)
                self._note_failure(node, error, limit.timeout)
            finally:
                node.give_back()
                self.messages += node.messages

        if len(rows_by_member) == 1:
            return await visit_one(*rows_by_member.popitem())
        await together(partial(visit_one, *item) for item in rows_by_member.items())

    def _note_failure(self, node: Contact, error: KVFlowError, timeout: float) -> None:
        self.lowlevel.metric_set.count("store_visit_failures", cause_of(error))
        log.warning("store node at %s failed a call: %r", node.member.address, str(error))
        if isinstance(error, DeadlineError):
            # A frozen node would cost every call its timeout again. One with a longer one may still succeed.
            rest = min(node.waited * 4, self.lowlevel.liveness)
            self._resting[node.member.name] = time.monotonic() + rest, timeout
        elif not isinstance(error, ExpiredError):
            self._resting[node.member.name] = time.monotonic() + _SHORT_REST, math.inf
