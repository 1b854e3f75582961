"""All the state of one call on tickets, from linking to their issuers to settling its claims."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ..._native import Call, Operation, ReleaseReason, StreamEvent
from ..._native.binding import ClaimAnswer, Manifest, claim_id, encode_arrived, encode_claim, encode_waive
from ..._util.time import deadline
from ...control.attempts import SILENCE
from ...errors import DeadlineError, KVFlowError, PeerLostError
from ...memory.resharding import Side
from ..connections import ConnectionManager
from ..operations import Operations, Submission
from ..peer import Peer
from ..transfers import Transfer
from .tickets import Ticket, parse_tickets

ReaderId = tuple[int, int]  # An index and a count.

_SECONDS_PER_CALL = 150e-6


@dataclass(slots=True, eq=False)
class Target:
    """A ticket whose issuer has been reached."""

    label: str  # What errors call the ticket.
    key: bytes
    peer: Peer
    link: int
    claim: Operation | None = None
    settled: bool = False

    @property
    def reply(self) -> bytes | None:
        """The issuer's answer, if it granted the claim."""
        return self.claim.payload if self.claim and self.claim.ended and not self.claim.error else None

    def blame(self, error: KVFlowError) -> KVFlowError:
        return error._during(f"{self.label} of peer {self.peer.name!r}", peer=self.peer.name)


Answers = dict[Target, ClaimAnswer]


class Leg(NamedTuple):
    """One transfer of a call: one cache, to or from one ticket's issuer."""

    target: Target
    src: Side
    dst: Side


class TicketCall:
    """A fetch or a delivery goes through `link`, `claim`, `move`, and then `settle` or `abandon`.

    A decline or a renewal goes through `link` and `tell_all`. One timeout covers all the steps. The steps
    of a warm call keep it without `deadline`, which would cost half as much as a round trip each time.
    """

    def __init__(
        self, operations: Operations, connections: ConnectionManager, tickets: object, timeout: float | None
    ) -> None:
        self._operations, self._connections = operations, connections
        self._started, self._timeout = time.perf_counter(), operations.timeout(timeout)
        self._tickets, self._errors = parse_tickets(tickets)
        self._moved: list[Operation] = []
        self._timed_out = False
        self.targets: list[Target] = []

    async def link(self) -> None:
        """Reach every issuer. A later step raises a bad ticket's error, so the good ones can be released."""
        unlinked = []
        for ticket, label in self._tickets.items():
            if peer := self._connections.linked(ticket.incarnation):
                self.targets.append(Target(label, ticket.key, peer, peer._owner.link))
            else:
                unlinked.append(ticket)
        if unlinked:
            async with self._deadline(f"linking to an issuer ({SILENCE})"), asyncio.TaskGroup() as group:
                for ticket in unlinked:
                    group.create_task(self._dial(ticket))
            order = {label: place for place, label in enumerate(self._tickets.values())}
            self.targets.sort(key=lambda target: order[target.label])
        await self._operations.make_way(_SECONDS_PER_CALL)

    async def claim(
        self, reader: ReaderId, manifests: Sequence[Manifest], events: Sequence[StreamEvent] | None
    ) -> Answers:
        """Wait for the caller's streams, claim every ticket, and give their answers."""

        def submit(target: Target, timeout: float) -> Operation:
            target.claim = self._send(
                target, Call.CLAIM, encode_claim(target.key, reader, manifests), timeout
            )
            return target.claim

        if self._errors:
            raise self._errors[0]
        if events:
            async with self._deadline("waiting for the caller's stream"):
                await self._operations.wait_for_streams(events, math.inf)
        doing = "waiting for the ticket to be issued, or its issuer to answer"
        claims = await self._run_all(doing, self.targets, [partial(submit, each) for each in self.targets])
        return {each: ClaimAnswer(claim.payload) for each, claim in zip(self.targets, claims, strict=True)}

    async def move(self, transfer: Callable[..., Operation], legs: list[Leg]) -> None:
        """Release the tickets that no leg needs, and then pull or push every leg."""

        def submit(to: Target, src: Side, dst: Side, _: float) -> Operation:
            self._moved.append(transfer(to.link, src.grant, src.plan, dst.grant, dst.plan, b"", math.inf))
            return self._moved[-1]

        needed = [leg.target for leg in legs]
        for target in set(self.targets).difference(needed):
            self._settle(target, None)
        # With no timeout of their own, a late call's transfers count as cancelled in the metrics.
        timer = asyncio.get_running_loop().call_later(self._time_left(), self._time_out)
        try:
            await self._run_all("moving the bytes", needed, [partial(submit, *leg) for leg in legs])
        finally:
            timer.cancel()

    async def confirm_arrival(self) -> None:
        """Tell each reservation that was pushed to that all has landed. This fails if one has ended."""
        calls = {
            target: partial(self._send, target, Call.ARRIVED, encode_arrived(claim_id(reply)))
            for target in self.targets
            if (reply := target.reply) and not target.settled
        }
        await self._run_all("moving the bytes", list(calls), list(calls.values()))

    def settle(self) -> Transfer:
        """Close every claim as a success. This waits for nothing, so it cannot be cancelled."""
        for target in self.targets:
            self._settle(target, None)
        nbytes = sum([operation.nbytes for operation in self._moved])
        transport = self._moved[0].transport if self._moved else self.targets[0].peer.transport
        return Transfer(nbytes, time.perf_counter() - self._started, transport)

    def abandon(self, cause: BaseException) -> None:
        """Close every claim that is open as a failure."""
        error = cause if isinstance(cause, KVFlowError) else PeerLostError("the call was cancelled")
        if not all(target.reply for target in self.targets):
            # An InvalidArgumentError from one issuer would also fail reservations that need nothing of us.
            error = PeerLostError(str(error))
        if self._operations.core.usable:
            for target in self.targets:
                self._settle(target, error)

    def waive(self, targets: Iterable[Target], reader: ReaderId, reason: ReleaseReason) -> None:
        """Release tickets on which no claim is open. This waits for no answer."""
        for target in targets:
            with contextlib.suppress(KVFlowError):
                self._send(target, Call.WAIVE, encode_waive(target.key, reader, reason))

    async def tell_all(self, kind: Call, encode: Callable[[bytes], bytes]) -> None:
        """Send `encode(key)` to every issuer that can be reached, and only then raise the first error."""
        sent = {}
        for target in self.targets:
            try:
                sent[target] = self._send(target, kind, encode(target.key))
            except KVFlowError as error:
                self._errors.append(target.blame(error))
        async with self._deadline("waiting for an answer"):
            await self._operations.wait(list(sent.values()), stop_at_error=False)
        self._errors += [target.blame(each.error) for target, each in sent.items() if each.error]
        if self._errors:
            raise self._errors[0]

    async def _run_all(
        self, doing: str, targets: list[Target], jobs: Sequence[Submission]
    ) -> list[Operation]:
        """Run a job for each target. The first failure stops the rest, and is raised once they end."""
        operations, failed = await self._operations.run_all(jobs, self._time_left())
        if failed and (self._timed_out or isinstance(failed.error, DeadlineError)):
            raise DeadlineError(f"{doing}: timed out after {self._timeout:g} s")
        if failed and failed.error:
            raise targets[operations.index(failed)].blame(failed.error)
        return operations

    def _time_left(self) -> float:
        return max(self._started + self._timeout - time.perf_counter(), 0)

    def _time_out(self) -> None:
        self._timed_out = True
        for operation in self._moved:
            self._operations.core.cancel(operation)

    def _deadline(self, doing: str) -> AbstractAsyncContextManager[None]:
        return deadline(self._timeout, lambda: doing, spent=time.perf_counter() - self._started)

    def _send(self, target: Target, kind: Call, payload: bytes, timeout: float = math.inf) -> Operation:
        return self._operations.core.call(target.link, kind, payload, timeout)

    def _settle(self, target: Target, error: KVFlowError | None) -> None:
        if not target.settled and (reply := target.reply):
            target.settled = True
            self._operations.core.answer(target.link, claim_id(reply), error, b"")

    async def _dial(self, ticket: Ticket) -> None:
        try:
            peer = await self._connections.reach(ticket.address, ticket.incarnation)
            self.targets.append(Target(self._tickets[ticket], ticket.key, peer, peer._owner.link))
        except KVFlowError as error:
            self._errors.append(error._during(self._tickets[ticket]))
