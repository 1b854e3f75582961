"""The client's side of the protocol, for one call and one node."""

import secrets
import time
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from .._util.schema import Count, Schema
from .._util.time import deadline
from ..control.address import parse_address
from ..control.attempts import SILENCE
from ..engine.lowlevel import PULL, PUSH, Direction, Grant, LowLevel, Plan
from ..engine.peer import Peer
from .placement import Member
from .values import Values

PutResult = Literal["stored", "exists", "full", "failed"]

_Entry = Annotated[list[Count], Meta(min_length=1)]
_FORMS: dict[object, Any] = {
    "has": list[Annotated[int, Meta(ge=-1, le=2**63 - 1)]],
    "leased": list[bytes],
    "remove": list[bool],
    "labels": tuple[list[bytes], Count],
    "read": tuple[bytes | None, list[_Entry | None]],
    "write": tuple[bytes | None, list[_Entry | Literal["exists", "full"]]],
    "commit": list[bool],
}
_ANSWERS = {verb: Schema(f"the node's answer to {verb!r}", form) for verb, form in _FORMS.items()}


@dataclass(slots=True)
class NodeSession:
    """`has`, `read` and `write` take the whole batch, and give a result for each of `rows`."""

    lowlevel: LowLevel
    member: Member
    rows: list[int]  # The positions in the batch of the keys that go to this node.
    ends: float  # The call's deadline.
    only_node: bool
    messages: int = 0
    started: float = field(default_factory=time.monotonic)
    _peer: Peer | None = None
    _lease: bytes | None = None  # The name of a lease that the node may still have open for us.

    @property
    def left(self) -> float:
        return max(self.ends - time.monotonic(), 0)

    async def has(self, keys: list[bytes], touch: bool) -> list[int]:
        sizes: list[int] = await self.ask("has", self._chosen(keys), touch)
        return sizes

    async def read(self, keys: list[bytes], into: Values, grant: Grant) -> list[int]:
        lent, entries = await self._open_lease("read", self._chosen(keys), into.origin)
        taken = {
            row: entry
            for row, entry in zip(self.rows, entries, strict=True)
            if entry and (entry[0] == into.sizes[row] or into.takes(row, entry[0]))
        }
        if taken:
            ours = into.fronts(list(taken), [entry[0] for entry in taken.values()])
            await self._move(PULL, (Grant.decode(lent), _plan_of(taken.values())), (grant, ours))
        return [entry[0] if entry else -1 for entry in entries]

    async def write(self, keys: list[bytes], values: Values, grant: Grant, pin: float) -> list[PutResult]:
        lent, results = await self._open_lease("write", self._chosen(keys), self._chosen(values.sizes), pin)
        if room := {at: entry for at, entry in enumerate(results) if not isinstance(entry, str)}:
            rows = [self.rows[at] for at in room]
            ours = values.plan(rows)
            await self._move(PUSH, (grant, ours), (Grant.decode(lent), _plan_of(room.values())))
            labels = values.labels and [values.labels[row] for row in rows]
            firsts = await self.ask("commit", self._lease, labels, values.origin)
            _check_count("commit", firsts, room)
            self._lease = None
            for at, first in zip(room, firsts, strict=True):
                results[at] = "stored" if first else "exists"
        return results

    async def ask(self, *query: object) -> Any:
        # Half, so that there is time to ask a replica.
        timeout = min(self.left / 2, self.lowlevel.liveness)
        if not (peer := self._peer or self.lowlevel.linked(self.member.incarnation)):
            address = parse_address(self.member.address) if self.member.address else None
            async with deadline(timeout, lambda: f"linking ({SILENCE})"):
                peer = await self.lowlevel.reach(address, self.member.incarnation, "the node")
        self._peer = peer
        self.messages += 1
        schema = _ANSWERS[query[0]]
        answer = await self.lowlevel.ask(peer, "asking", [self.member.name, *query], timeout, schema)
        match query:
            case ("has" | "remove" as verb, list(keys), *_):
                _check_count(verb, answer, keys)
            case ("read" | "write" as verb, _, _, list(keys), *_):
                _check_count(verb, answer[1], keys)
        return answer

    def close(self) -> None:
        if self._lease and self._peer:
            self.lowlevel.tell(self._peer, [self.member.name, "return", self._lease])

    def _chosen(self, batch: list[Any]) -> list[Any]:
        return batch if len(self.rows) == len(batch) else [batch[row] for row in self.rows]

    async def _open_lease(self, verb: str, *details: object) -> tuple[bytes, list[Any]]:
        """Give the lease's encoded grant, empty if the node opened none, and its answer for each key."""
        # The client names it, so that it can end it even if no answer comes.
        self._lease = secrets.token_bytes(8)
        lent, answers = await self.ask(verb, self._lease, self.left, *details)
        if not lent:
            self._lease = None
        return lent or b"", answers

    async def _move(self, direction: Direction, src: tuple[Grant, Plan], dst: tuple[Grant, Plan]) -> None:
        assert self._peer
        # A caller cannot name a node's memory, so the two cannot overlap.
        await self.lowlevel.move(
            direction, self._peer, src, dst, self.left if self.only_node else self.left / 2
        )


def _check_count(verb: str, items: Sized, keys: Sized) -> None:
    if len(items) != len(keys):
        raise _ANSWERS[verb].malformed(f"it has {len(items)} items for {len(keys)} keys")


def _plan_of(entries: Iterable[Sequence[int]]) -> Plan:
    plan = Plan()
    for entry in entries:
        plan.add_extents(entry)
    return plan
