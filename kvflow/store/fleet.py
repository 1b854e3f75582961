"""The nodes as one member sees them: who is listed, who is away, and who has just failed."""

import asyncio
import contextlib
import functools
import logging
import math
import operator
import time
from collections.abc import Callable, Collection

from .._util.log import log
from .._util.time import deadline
from ..control.address import parse_address
from ..control.attempts import SILENCE
from ..engine.lowlevel import LowLevel
from ..engine.peer import Peer
from ..errors import DeadlineError, ExpiredError, KVFlowError
from ..metrics import cause_of
from ..registry import View
from .formats import BUFFERS, Format
from .placement import Member, members_among

PREFIX = "store/"

# For this long, a node with a disk that has left is expected back.
ABSENCE = 600
_LOST_NODE_BACKOFF = 1
_LINKS_AT_ONCE = 8
_SECONDS_BETWEEN_ASKS = 1


class Fleet:
    def __init__(self, lowlevel: LowLevel) -> None:
        self.lowlevel = lowlevel
        self.members: tuple[Member, ...] = ()
        self.failing: set[Member] = set()  # Those that have not answered since they failed a call.
        self.on_change: Callable[[], None] | None = None  # Of either.
        self.messages = 0
        self.formats: dict[int, Format] = {BUFFERS.id: BUFFERS}  # Those that nodes have described.
        self._absent: dict[str, float] = {}  # By seed, until when.
        # By node: until when it is left out, of calls with up to which timeout.
        self._backoffs: dict[Member, tuple[float, float]] = {}
        self._tasks = lowlevel.tasks("kvflow-store")
        self._link_slots, self._asking = asyncio.Semaphore(_LINKS_AT_ONCE), False

    @property
    def view(self) -> int:
        """A digest of which nodes are listed."""
        return functools.reduce(operator.xor, (member.id for member in self.members), 0)

    @property
    def absence_left(self) -> float:
        """For how long a node with a disk still counts as away, or 0."""
        return max(max(self._absent.values(), default=0) - time.monotonic(), 0)

    def update(self, view: View) -> None:
        before, now, own = set(self.members), time.monotonic(), self.lowlevel.incarnation
        # A deeper key belongs to a fleet whose prefix in etcd lies under this one's.
        members = members_among(entry for key, entry in view.items() if "/" not in key)
        self.members = tuple(
            sorted(
                (each for each in members if each.address or each.incarnation == own),
                key=lambda each: each.name,
            )
        )
        self._absent |= {each.seed: now + ABSENCE for each in before if each.disk_capacity}
        listed = {each.seed for each in self.members}
        self._absent = {seed: end for seed, end in self._absent.items() if seed not in listed and end > now}
        for member in self.members:
            if member not in before and member.incarnation != own:
                self._tasks.start(self._link_ahead(member))
        if len(self.members) != len(before):
            log.info("the store's nodes went from %d to %d", len(before), len(self.members))
        self._set_failing(self.failing.intersection(self.members))

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()

    def working(self, timeout: float) -> tuple[Member, ...]:
        """Those that a call with that timeout tries."""
        if not self._backoffs:
            return self.members
        now = time.monotonic()
        self._backoffs = {member: backoff for member, backoff in self._backoffs.items() if backoff[0] > now}
        left_out = {member for member, (_, longest) in self._backoffs.items() if timeout <= longest}
        return tuple(member for member in self.members if member not in left_out)

    async def reach(self, member: Member, timeout: float) -> Peer:
        if peer := self.lowlevel.linked(member.incarnation):
            return peer
        address = parse_address(member.address) if member.address else None
        async with deadline(timeout, lambda: f"linking ({SILENCE})"):
            return await self.lowlevel.reach(address, member.incarnation, "the node")

    def back_off(self, member: Member, error: KVFlowError, spent: float, timeout: float) -> None:
        self.lowlevel.metric_set.count("store_visit_failures", cause_of(error))
        level = logging.DEBUG if member in self.failing else logging.WARNING
        log.log(level, "store node at %s failed a call: %r", member.address, str(error))
        if isinstance(error, ExpiredError):  # It has answered.
            return
        now = time.monotonic()
        if isinstance(error, DeadlineError):
            # A frozen node would cost every call its whole timeout. A longer timeout may still succeed.
            self._backoffs[member] = now + min(spent * 4, self.lowlevel.liveness), timeout
        else:
            self._backoffs[member] = now + _LOST_NODE_BACKOFF, math.inf
        self._set_failing(self.failing | {member})

    def answered(self, members: Collection[Member]) -> None:
        if self.failing and not self.failing.isdisjoint(members):
            self._set_failing(self.failing.difference(members))

    def ask_for_repairs(self) -> None:
        """For replicas that a put could not make, on a node that is silent but still listed."""
        if not self._asking:
            self._asking = True
            self._tasks.start(self._ask_for_repairs())

    def _set_failing(self, failing: set[Member]) -> None:
        self.failing = failing
        if self.on_change:
            self.on_change()

    async def _ask_for_repairs(self) -> None:
        await asyncio.sleep(_SECONDS_BETWEEN_ASKS)
        self._asking = False
        # Any change under the prefix starts a round of repairs on every node.
        with contextlib.suppress(KVFlowError):  # So does the registry's return.
            await self.lowlevel.membership.publish(
                f"{PREFIX}repairs/{self.lowlevel.incarnation}", time.time()
            )

    async def _link_ahead(self, member: Member) -> None:
        """A new link needs the node's event loop, which may be blocked by the time that a call comes."""
        async with self._link_slots:
            with contextlib.suppress(KVFlowError):  # The first call reports it.
                if member in self.members:
                    await self.reach(member, self.lowlevel.liveness)
