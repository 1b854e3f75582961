"""One call's dealings with the nodes. A node that fails costs only its own keys."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from .._util.tasks import together
from ..engine.lowlevel import Direction, Grant, Plan
from ..engine.peer import Peer
from ..errors import AccessDeniedError, ClosedError, InvalidArgumentError, KVFlowError, NotFoundError
from .fleet import Fleet
from .placement import Member

T = TypeVar("T")

# No other node would do better, so these are raised.
_CALLERS_ERRORS = (AccessDeniedError, ClosedError, InvalidArgumentError, NotFoundError)


def addressed(member: Member, request: bytes) -> bytes:
    return member.id.to_bytes(8, "little") + request


class Session:
    def __init__(self, fleet: Fleet, timeout: float, members: tuple[Member, ...] | None = None) -> None:
        """With no `members`, it uses those that have not just failed."""
        self.fleet, self.lowlevel = fleet, fleet.lowlevel
        self.members = fleet.working(timeout) if members is None else members
        self.failed: dict[Member, KVFlowError] = {}
        self._timeout, self._started = timeout, time.monotonic()

    @property
    def left(self) -> float:
        return max(self._started + self._timeout - time.monotonic(), 0)

    @property
    def ask_timeout(self) -> float:
        """Half, so that there is time to ask a replica."""
        return min(self.left / 2, self.lowlevel.liveness)

    @property
    def working(self) -> list[Member]:
        return [member for member in self.members if member not in self.failed] if self.left else []

    async def ask(
        self, requests: Mapping[Member, bytes], parse: Callable[[Member, bytes], T]
    ) -> dict[Member, T]:
        """Ask them side by side. Gives what `parse` makes of the answers of those that work."""
        calls, unlinked = {}, []
        for member, request in requests.items():
            if peer := self.lowlevel.linked(member.incarnation):
                calls[member] = peer, addressed(member, request)
            else:
                unlinked.append(member)
        if unlinked:
            peers = await self.visit({member: partial(self._reach, member) for member in unlinked})
            calls |= {member: (peer, addressed(member, requests[member])) for member, peer in peers.items()}
        self.fleet.messages += len(calls)
        results = {}
        answers = await self.lowlevel.ask_nodes(list(calls.values()), self.ask_timeout)
        for member, answer in zip(calls, answers, strict=True):
            try:
                if isinstance(answer, KVFlowError):
                    raise answer
                results[member] = parse(member, answer)
            except KVFlowError as error:
                self._fail(member, error)
        self.fleet.answered(results)
        return results

    def tell(self, requests: Iterable[tuple[Member, bytes]]) -> None:
        """Send these to the nodes that are linked, and wait for no answer."""
        for member, request in requests:
            if peer := self.lowlevel.linked(member.incarnation):
                self.fleet.messages += 1
                self.lowlevel.tell_node(peer, addressed(member, request))

    async def visit(self, visits: Mapping[Member, Callable[[], Awaitable[T]]]) -> dict[Member, T]:
        """Run each one's work, side by side. Gives the results of those that work."""
        results: dict[Member, T] = {}

        async def run(member: Member) -> None:
            try:
                if self.left:
                    results[member] = await visits[member]()
            except KVFlowError as error:
                self._fail(member, error)

        await (run(*visits) if len(visits) == 1 else together(partial(run, member) for member in visits))
        return results

    # These are for the work of a visit, and raise the node's errors.

    @asynccontextmanager
    async def claim(self, member: Member, request: bytes) -> AsyncIterator[tuple[Peer, bytes]]:
        peer = await self._reach(member)
        self.fleet.messages += 1
        async with self.lowlevel.claim_at_node(peer, addressed(member, request), self.ask_timeout) as answer:
            self.fleet.answered([member])
            yield peer, answer

    async def ask_one(self, member: Member, request: bytes) -> bytes:
        return await self.ask_holder(member, await self._reach(member), request)

    async def ask_holder(self, member: Member, peer: Peer, request: bytes) -> bytes:
        """On the link that holds a claim. On a later link, the claim's id may be another's."""
        self.fleet.messages += 1
        (answer,) = await self.lowlevel.ask_nodes([(peer, addressed(member, request))], self.ask_timeout)
        if isinstance(answer, KVFlowError):
            raise answer
        return answer

    def move(
        self, direction: Direction, peer: Peer | None, src: tuple[Grant, Plan], dst: tuple[Grant, Plan]
    ) -> Awaitable[None]:
        # A caller cannot name a node's memory, so the two cannot overlap.
        return self.lowlevel.move(direction, peer, src, dst, self.left / (1 + (len(self.members) > 1)))

    def _reach(self, member: Member) -> Awaitable[Peer]:
        return self.fleet.reach(member, self.ask_timeout)

    def _fail(self, member: Member, error: KVFlowError) -> None:
        if isinstance(error, _CALLERS_ERRORS):
            raise error
        self.lowlevel.check()
        # Its traceback would lead back here, and the cycle would keep the caller's buffers.
        self.failed[member] = error.with_traceback(None)
        self.fleet.back_off(member, error, time.monotonic() - self._started, self._timeout)
