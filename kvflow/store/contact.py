"""A client's side of the talk with a node."""

import contextlib
import math
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import msgpack

from .._native import Call, Grant, Plan
from .._util.time import deadline
from ..control.address import parse_address
from ..control.attempts import SILENCE
from ..engine.parts import Parts
from ..engine.peer import Peer
from ..errors import KVFlowError
from .answers import SHAPES, counted, one_each
from .placement import Member
from .values import Values

Put = Literal["stored", "exists", "full", "failed"]


class Contact:
    """One visit to one node. It ends with `give_back`."""

    def __init__(self, parts: Parts, member: Member, ends: float, liveness: float, alone: bool) -> None:
        self.member = member
        self.messages = 0
        self._parts = parts
        self._liveness, self._alone = liveness, alone
        self._started, self._ends = time.monotonic(), ends
        self._peer: Peer | None = None
        self._loan: bytes | None = None  # The name of what the node may still be lending.

    @property
    def left(self) -> float:
        return max(self._ends - time.monotonic(), 0)

    @property
    def waited(self) -> float:
        return time.monotonic() - self._started

    async def ask(self, *query: object) -> Any:
        # Half, so that there is time to ask a replica.
        patience = min(self.left / 2, self._liveness)
        if not (peer := self._peer or self._parts.connections.linked(self.member.incarnation)):
            address = parse_address(self.member.address) if self.member.address else None
            async with deadline(patience, lambda: f"linking ({SILENCE})"):
                peer = await self._parts.connections.reach(address, self.member.incarnation, "the node")
        self._peer = peer
        self.messages += 1
        answer = await peer._ask("asking", [self.member.name, *query], patience, shape=SHAPES[query[0]])
        return counted(query, answer)

    async def move(self, way: Callable[..., Any], *ends: Grant | Plan) -> None:
        assert self._peer
        patience = self.left if self._alone else self.left / 2
        await self._parts.operations.finish(way(self._peer._owner.link, *ends, b"", patience))

    async def write(
        self, keys: list[bytes], values: Values, rows: list[int], grant: Grant, pin: float
    ) -> list[Put]:
        theirs, answers = await self.borrow("write", keys, [values.sizes[row] for row in rows], pin)
        if room := {at: entry for at, entry in enumerate(answers) if not isinstance(entry, str)}:
            ours = values.plan([rows[at] for at in room])
            await self.move(self._parts.core.push, grant, ours, Grant.decode(theirs), plan_of(room.values()))
            labels = values.labels and [values.labels[rows[at]] for at in room]
            firsts = one_each("commit", await self.ask("commit", self._loan, labels, values.origin), room)
            self._loan = None
            for at, first in zip(room, firsts, strict=True):
                answers[at] = "stored" if first else "exists"
        return answers

    async def borrow(self, verb: str, *details: object) -> tuple[bytes, list[Any]]:
        """Give the node's grant, empty if it lends nothing, and its answer for each key."""
        # Named here, so that it can be returned even if no answer comes.
        self._loan = secrets.token_bytes(8)
        theirs, answers = await self.ask(verb, self._loan, self.left, *details)
        if not theirs:
            self._loan = None
        return theirs, answers

    def give_back(self) -> None:
        if self._loan and self._peer:
            with contextlib.suppress(KVFlowError):
                message = msgpack.packb([self.member.name, "return", self._loan])
                self._parts.core.call(self._peer._owner.link, Call.QUERY, message, math.inf)


def plan_of(entries: Iterable[Sequence[int]]) -> Plan:
    plan = Plan()
    for entry in entries:
        plan.add_extents(entry)
    return plan
