"""A node's life in the fleet: it joins, catches up after each absence, repairs, and drains when it leaves."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Awaitable, Callable

from .._util.log import log
from .._util.tasks import together
from .._util.time import deadline
from ..errors import KVFlowError, PeerLostError
from . import wire
from .catching_up import Position, catch_up, position_of
from .copies import Copier
from .fleet import PREFIX, Fleet
from .node import Node
from .options import NodeOptions
from .placement import Member
from .session import addressed

# Nodes often leave or join several at a time, and one round of repairs then serves for all.
_REPAIR_DELAY = 1
_RETRY_DELAY = 1
# The others hear of a new node a moment after it has joined.
_JOINING_DELAYS = 0, 0.02, 0.2


class Service:
    def __init__(self, fleet: Fleet, node: Node, options: NodeOptions) -> None:
        self._fleet, self._node, self._options = fleet, node, options
        self._membership, self._key = fleet.lowlevel.membership, PREFIX + node.member.name
        self._tasks = fleet.lowlevel.tasks("kvflow-store")
        self._catch_up_due, self._repair_due = asyncio.Event(), asyncio.Event()
        self._met = set[Member]()  # Those that it has caught up with, or need not.
        self._absences = 0
        self._behind: Position | None = None  # Where it was when it went away, until it has caught up.

    async def join(self) -> None:
        self._membership.on_contact.add(self._returned)
        self._returned()
        await self._publish()
        # With no values it has missed nothing, and learns the removals only to pass them on.
        for delay in _JOINING_DELAYS if self._node.paused else ():
            await asyncio.sleep(delay)
            await self._catch_up()
            if not self._behind:
                break
        self._tasks.start(self._repeat(self._catch_up_due, self._catch_up, 0))
        self._tasks.start(self._repeat(self._repair_due, self._repair, _REPAIR_DELAY))

    def members_changed(self) -> None:
        self._node.note_fleet(self._fleet.members, self._fleet.absence_left)
        self._catch_up_due.set()
        self._repair_due.set()

    def why_not_ready(self) -> str | None:
        """A node that is ready serves its values, and would take those of another that leaves."""
        if not self._membership.in_touch:
            return "it is out of touch with the registry"
        if self._node.member not in self._fleet.members:
            return "the registry does not list it"
        if self._behind:
            return "it has not yet caught up with the other nodes"
        return None

    async def drain(self, timeout: float) -> None:
        """Hand the values in memory to the other nodes, and finish writing them to the disk."""
        await self._stop_tasks()
        if not self._fleet.lowlevel.usable:
            return
        self._node.refuse_values()

        async def within_time(step: Callable[[], Awaitable[None]]) -> None:
            try:
                async with deadline(timeout, lambda: "handing them over"):
                    await step()
            except KVFlowError as error:
                log.warning("the store node leaves some values behind: %s", error)

        steps: list[Callable[[], Awaitable[None]]] = [self._flush] if self._options.folders else []
        if self._others():
            steps.append(functools.partial(self._hand_over, timeout))
        await together(functools.partial(within_time, step) for step in steps)

    async def leave(self) -> None:
        self._membership.on_contact.discard(self._returned)
        await self._stop_tasks()
        if self._fleet.lowlevel.usable:
            await self._membership.withdraw(self._key)

    async def _stop_tasks(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()

    def _others(self) -> list[Member]:
        return [member for member in self._fleet.members if member != self._node.member]

    def _publish(self) -> Awaitable[None]:
        return self._membership.publish(self._key, list(self._node.member))

    def _returned(self) -> None:
        """The others may not have listed it, and so not have told it of removals."""
        if self._fleet.lowlevel.usable:
            self._absences += 1
            self._behind = self._behind or position_of(self._node)
            self._node.set_behind(True)
            self._catch_up_due.set()

    async def _catch_up(self) -> bool:
        absences, behind = self._absences, self._behind
        if behind:
            await self._publish()  # From here on it is told, so only what came before is missing.
        # A node that comes back from its disk may remember removals that no other does.
        due = [each for each in self._others() if behind or (each.disk_capacity and each not in self._met)]
        sources = (
            await catch_up(self._fleet, self._node, due, behind or position_of(self._node)) if due else {}
        )
        self._met = self._met.intersection(self._fleet.members).union(sources)
        # One that is up to date has every removal. After a registry's restart none is, so all must answer.
        informed = len(sources) == len(due) or not all(each.behind for each in sources.values())
        listed = not due or any(each.lists_asker for each in sources.values())
        if behind and absences == self._absences and informed and listed:
            self._behind = None
            self._node.set_behind(False)
            self._repair_due.set()
        return not self._behind and all(each in sources for each in due if each.disk_capacity)

    async def _repair(self) -> bool:
        copier = Copier(self._fleet, self._node, rate=self._options.repair_rate)
        return not self._others() or await copier.repair()

    async def _hand_over(self, timeout: float) -> None:
        """A return to the registry pauses the node, also midway. It then catches up before it goes on."""
        while True:
            while self._node.paused and not await self._catch_up():
                await asyncio.sleep(_JOINING_DELAYS[-1])
            try:
                return await Copier(self._fleet, self._node, drain_timeout=timeout).drain()
            except PeerLostError:
                if not self._node.paused:
                    raise

    async def _flush(self) -> None:
        lowlevel, member = self._fleet.lowlevel, self._node.member
        peer = await self._fleet.reach(member, lowlevel.liveness)
        await lowlevel.ask_nodes([(peer, addressed(member, wire.request(wire.Verb.FLUSH)))], math.inf)

    async def _repeat(self, due: asyncio.Event, work: Callable[[], Awaitable[bool]], delay: float) -> None:
        """Do the work whenever it is due, and again until it says that it is done."""
        while self._fleet.lowlevel.usable:
            await due.wait()
            await asyncio.sleep(delay)
            due.clear()
            done = False
            with contextlib.suppress(KVFlowError):
                done = await work()
            if not done:
                await asyncio.sleep(_RETRY_DELAY)
                due.set()
