"""Takes a batch to the nodes. A node that fails costs only its own keys."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import msgpack

from .._native import Call, Grant, Plan
from .._time import deadline
from ..control.address import parse_address
from ..engine.parts import Parts
from ..engine.peer import Peer
from ..errors import (
    AccessDeniedError,
    ClosedError,
    DeadlineError,
    ExpiredError,
    InvalidArgumentError,
    KVFlowError,
    NotFoundError,
)
from .placement import Member, Ranking, ranking_of
from .values import Values

log = logging.getLogger("kvflow")

Put = Literal["stored", "exists", "full", "failed"]
Visit = Callable[["_Contact", list[int]], Awaitable[None]]

_PUT_MERIT = {"failed": 0, "full": 1, "exists": 2, "stored": 3}
_SHORT_REST = 1
# These are the caller's to mend, whichever node is asked.
_RAISED = (AccessDeniedError, ClosedError, InvalidArgumentError, NotFoundError)


class Client:
    def __init__(self, parts: Parts, liveness: float) -> None:
        self.members: list[Member] = []
        self.messages = 0
        self.parts = parts
        self.liveness = liveness
        self._resting: dict[str, float] = {}

    async def sizes(self, keys: list[bytes], touch: bool, timeout: float) -> list[int]:
        """-1 for a key that no node has."""
        sizes = [-1] * len(keys)

        async def visit(node: _Contact, rows: list[int]) -> None:
            if len(rows) == len(keys):
                sizes[:] = await node.ask("has", keys, touch)
                return
            for row, nbytes in zip(
                rows, await node.ask("has", [keys[row] for row in rows], touch), strict=True
            ):
                sizes[row] = nbytes

        await self._search(keys, visit, sizes, -1, timeout)
        return sizes

    async def get(self, keys: list[bytes], into: Values, grant: Grant, timeout: float) -> list[bool]:
        found = [False] * len(keys)

        async def visit(node: _Contact, rows: list[int]) -> None:
            with node.loan() as name:
                theirs, entries = await node.ask("read", name, node.left, [keys[row] for row in rows])
                hits = [(row, entry) for row, entry in zip(rows, entries, strict=True) if entry]
                for row, (nbytes, *_) in hits:
                    if nbytes != into.sizes[row]:
                        raise InvalidArgumentError(
                            f"the value of key {row} has {nbytes:,} bytes, "
                            f"but its destination {into.sizes[row]:,}"
                        )
                if hits:
                    plans = _plan(entry for _, entry in hits), into.plan([row for row, _ in hits])
                    await node.move(self.parts.core.pull, Grant.decode(theirs), plans[0], grant, plans[1])
            for row, _ in hits:
                found[row] = True

        await self._search(keys, visit, found, False, timeout)
        return found

    async def put(
        self, keys: list[bytes], values: Values, grant: Grant, replicas: int, pin: float, timeout: float
    ) -> list[Put]:
        results: list[Put] = ["failed"] * len(keys)
        first_rows: dict[bytes, int] = {}
        wanted = {row: replicas for row, key in enumerate(keys) if first_rows.setdefault(key, row) == row}

        def note(row: int, result: Put) -> None:
            results[row] = max(results[row], result, key=_PUT_MERIT.__getitem__)
            wanted[row] -= 1

        async def visit(node: _Contact, rows: list[int]) -> None:
            with node.loan() as name:
                sizes = [values.sizes[row] for row in rows]
                theirs, answers = await node.ask(
                    "write", name, node.left, [keys[row] for row in rows], sizes, pin
                )
                room = {}
                for row, answer in zip(rows, answers, strict=True):
                    if answer == "exists" or answer == "full":
                        note(row, answer)
                    else:
                        room[row] = answer
                if room:
                    await node.move(
                        self.parts.core.push,
                        grant,
                        values.plan(list(room)),
                        Grant.decode(theirs),
                        _plan(room.values()),
                    )
                    for row, first in zip(room, await node.ask("commit", name), strict=True):
                        note(row, "stored" if first else "exists")

        ends, ranking = time.monotonic() + timeout, self._ranking(keys)
        while ranking and (homes := ranking.next_homes(row for row, count in wanted.items() if count)):
            await self._visit_all(ranking, homes, visit, ends)
        for row, key in enumerate(keys):
            if (first := first_rows[key]) != row:
                results[row] = "exists" if results[first] == "stored" else results[first]
        return results

    async def remove(self, keys: list[bytes], timeout: float) -> list[bool]:
        removed = [False] * len(keys)

        async def visit(node: _Contact, rows: list[int]) -> None:
            for row, was_there in zip(rows, await node.ask("remove", keys), strict=True):
                removed[row] |= was_there

        # Replicas and stand-ins may be anywhere.
        if keys and (members := self.members):
            everywhere = {number: list(range(len(keys))) for number in range(len(members))}
            await self._visit_all(
                ranking_of(members, keys[:1]), everywhere, visit, time.monotonic() + timeout
            )
        return removed

    async def _search(
        self, keys: list[bytes], visit: Visit, results: Sequence[object], miss: object, timeout: float
    ) -> None:
        """Visit nodes until no result is a miss, or no node is left that may have it."""
        ends, ranking = time.monotonic() + timeout, self._ranking(keys)
        rows = list(range(len(keys)))
        while ranking and (places := ranking.next_places(rows)):
            await self._visit_all(ranking, places, visit, ends)
            if miss not in results:
                return
            rows = [row for row in rows if results[row] == miss]

    def _ranking(self, keys: list[bytes]) -> Ranking | None:
        now = time.monotonic()
        self._resting = {name: until for name, until in self._resting.items() if until > now}
        members = [member for member in self.members if member.name not in self._resting]
        return ranking_of(members, keys) if members and keys else None

    async def _visit_all(
        self, ranking: Ranking, rows_by_member: dict[int, list[int]], visit: Visit, ends: float
    ) -> None:
        async def visit_one(number: int, rows: list[int]) -> None:
            node = _Contact(self, ranking.members[number], ends)
            try:
                if node.left:
                    await visit(node, rows)
            except _RAISED:
                raise
            except KVFlowError as error:
                self.parts.core.check()
                ranking.exclude(number)
                log.warning("store node at %s failed a call: %r", node.member.address, str(error))
                if not isinstance(error, ExpiredError):
                    # A frozen node would cost every call its patience again.
                    rest = (
                        min(node.waited * 4, self.liveness)
                        if isinstance(error, DeadlineError)
                        else _SHORT_REST
                    )
                    self._resting[node.member.name] = time.monotonic() + rest

        if len(rows_by_member) == 1:
            return await visit_one(*rows_by_member.popitem())
        try:
            async with asyncio.TaskGroup() as group:
                for item in rows_by_member.items():
                    group.create_task(visit_one(*item))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


class _Contact:
    """One call's dealings with one node."""

    def __init__(self, client: Client, member: Member, ends: float) -> None:
        self.member = member
        self._client = client
        self._parts = client.parts
        self._started, self._ends = time.monotonic(), ends
        self._peer: Peer | None = None

    @property
    def left(self) -> float:
        return max(self._ends - time.monotonic(), 0)

    @property
    def waited(self) -> float:
        return time.monotonic() - self._started

    async def ask(self, *query: object) -> Any:
        # Half, so that there is time to ask a replica.
        patience = min(self.left / 2, self._client.liveness)
        if not (peer := self._peer or self._parts.doorway.linked(self.member.incarnation)):
            address = parse_address(self.member.address) if self.member.address else None
            async with deadline(patience, lambda: "linking"):
                peer = await self._parts.doorway.reach(address, self.member.incarnation)
        self._peer = peer
        self._client.messages += 1
        return await peer._ask("asking", [self.member.name, *query], patience)

    async def move(self, way: Callable[..., Any], *ends: Grant | Plan) -> None:
        assert self._peer
        await self._parts.operations.finish(way(self._peer._home.link, *ends, b"", self.left))

    @contextlib.contextmanager
    def loan(self) -> Iterator[bytes]:
        """A name for what the node lends, chosen here so that it can be returned even if no answer came."""
        name = secrets.token_bytes(8)
        try:
            yield name
        finally:
            with contextlib.suppress(KVFlowError):
                if self._peer:
                    message = msgpack.packb([self.member.name, "return", name])
                    self._parts.core.call(self._peer._home.link, Call.QUERY, message, math.inf)


def _plan(entries: Iterable[Sequence[int]]) -> Plan:
    plan = Plan()
    for entry in entries:
        plan.add_extents(entry)
    return plan
