"""One call's dealings with the issuers of its tickets."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from ..._native import Call, Operation, StreamEvent
from ..._util.sizes import at_most
from ...control.attempts import SILENCE
from ...errors import InvalidArgumentError, KVFlowError, PeerLostError
from ..connections import ConnectionManager
from ..operations import Operations
from ..peer import Peer
from . import wire
from .tickets import Ticket, parse_ticket

Tickets = str | Iterable[str]
Submission = tuple["Stop", Callable[[], Operation]]

_MAX_TICKETS = 4096


@dataclass(slots=True)
class Stop:
    """A ticket whose issuer has been reached."""

    number: int
    key: bytes
    peer: Peer
    in_process: bool  # This engine issued it, or another of this process.
    claim: Operation | None = None
    settled: bool = False

    @property
    def link(self) -> int:
        return self.peer._owner.link

    @property
    def reply(self) -> bytes | None:
        """What the issuer granted, if it did."""
        return self.claim.payload if self.claim and self.claim.ended and not self.claim.error else None


class Errand:
    """Reaches every issuer before it reports a bad ticket, so that the good ones can be released."""

    def __init__(self, operations: Operations, connections: ConnectionManager, tickets: object) -> None:
        self._operations = operations
        self._connections = connections
        self._tickets: dict[Ticket, int] = {}
        self._faults: list[KVFlowError] = []
        self.stops: list[Stop] = []
        self.stage = f"linking to an issuer ({SILENCE})"
        given = (
            at_most(_MAX_TICKETS, tickets, "tickets in one call")
            if isinstance(tickets, Iterable) and not isinstance(tickets, str | bytes)
            else (tickets,)
        )
        if not given:
            raise InvalidArgumentError(f"a call takes 1 to {_MAX_TICKETS:,} tickets, not 0")
        self._count = len(given)
        for number, text in enumerate(given):
            try:
                if self._tickets.setdefault(parse_ticket(text), number) != number:
                    raise InvalidArgumentError("there is an overlap: a ticket is named twice")
            except InvalidArgumentError as error:
                self._faults.append(error)

    async def reach(self) -> None:
        """Link where needed. `check` raises what went wrong."""
        unlinked = []
        for ticket in self._tickets:
            if peer := self._connections.linked(ticket.incarnation):
                self._add_stop(ticket, peer)
            else:
                unlinked.append(ticket)
        if unlinked:
            async with asyncio.TaskGroup() as group:
                for ticket in unlinked:
                    group.create_task(self._dial(ticket))
            self.stops.sort(key=lambda stop: stop.number)

    def check(self) -> None:
        if self._faults:
            raise self._faults[0]

    async def wait_for_streams(self, events: Sequence[StreamEvent] | None) -> None:
        self.check()
        if events:
            self.stage = "waiting for the caller's stream"
            await self._operations.wait_for_streams(events, math.inf)

    async def claim(self, terms: bytes) -> list[list[wire.Part]]:
        self.check()
        self.stage = "waiting for the ticket to be issued, or its issuer to answer"
        await self.run([(stop, partial(self._claim, stop, terms)) for stop in self.stops])
        self.stage = "moving the bytes"
        return [wire.parts(stop.reply or b"") for stop in self.stops]

    async def tell_all(self, kind: Call, body: bytes) -> None:
        """Every issuer that can be told is, whatever becomes of the others."""
        self.stage = "waiting for an answer"
        told = []
        for stop in self.stops:
            try:
                told.append((stop, self.call(stop, kind, wire.text(stop.key) + body)))
            except KVFlowError as error:
                self._faults.append(self.blame(stop, error))
        await self._operations.wait([operation for _, operation in told], stop_at_error=False)
        self._faults += [self.blame(stop, operation.error) for stop, operation in told if operation.error]
        self.check()

    def call(self, stop: Stop, kind: Call, payload: bytes) -> Operation:
        return self._operations.core.call(stop.link, kind, payload, math.inf)

    def settle(self, stop: Stop, error: KVFlowError | None = None) -> None:
        """Close a claim that was granted. This waits for nothing, so it cannot be cancelled."""
        if (reply := stop.reply) and not stop.settled:
            stop.settled = True
            self._operations.core.answer(stop.link, wire.claim_id(reply), error, b"")

    def abandon(self, cause: BaseException, waiver: bytes | None, *, refused_too: bool) -> None:
        """Fail every claim. `waiver` goes to issuers that were asked for none, or perhaps gave none."""
        if not self._operations.core.usable:
            return
        error = cause if isinstance(cause, KVFlowError) else PeerLostError("the call was cancelled")
        if not all(stop.reply for stop in self.stops):
            # Only a refusal of its own should fail a reservation that has no use for this sender.
            error = PeerLostError(str(error))
        for stop in self.stops:
            self.settle(stop, error)
            if waiver and not (stop.reply if refused_too else stop.claim):
                with contextlib.suppress(KVFlowError):
                    self.call(stop, Call.WAIVE, wire.text(stop.key) + waiver)

    def blame(self, stop: Stop, error: KVFlowError) -> KVFlowError:
        return error._during(f"{self._which(stop.number)} of peer {stop.peer.name!r}", peer=stop.peer.name)

    async def run(self, submissions: Sequence[Submission]) -> list[Operation]:
        """Submit all, and wait for all. The first failure stops the rest, and is raised after their fence."""
        operations: list[Operation] = []
        try:
            for stop, submit in submissions:
                try:
                    operations.append(submit())
                except KVFlowError as error:
                    raise self.blame(stop, error) from None
        except BaseException as interruption:
            await self._operations.fence(operations, interruption)
            raise
        if failed := await self._operations.wait(operations):
            assert failed.error
            raise self.blame(submissions[operations.index(failed)][0], failed.error)
        return operations

    def _claim(self, stop: Stop, terms: bytes) -> Operation:
        stop.claim = self.call(stop, Call.CLAIM, wire.text(stop.key) + terms)
        return stop.claim

    async def _dial(self, ticket: Ticket) -> None:
        try:
            peer = await self._connections.reach(ticket.address, ticket.incarnation)
            self._add_stop(ticket, peer)
        except KVFlowError as error:
            self._faults.append(error._during(self._which(self._tickets[ticket])))

    def _add_stop(self, ticket: Ticket, peer: Peer) -> None:
        in_process = self._connections.is_own(ticket.incarnation) or peer._owner.in_process
        self.stops.append(Stop(self._tickets[ticket], ticket.key, peer, in_process))

    def _which(self, number: int) -> str:
        return "the ticket" if self._count == 1 else f"ticket {number}"
