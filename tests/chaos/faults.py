"""What is done to the fleet. The seed decides which fault hits whom, and for how long."""

import asyncio
import os
import random
import signal
import time
from collections import defaultdict

from . import disks
from .paths import REGISTRY, WITH_DISKS, survives

PER_SECOND = 2.5
KINDS = [
    "kill",
    "freeze",
    "partition",
    "registry restart",
    "blocked loop",
    "forced unlink",
    "drain",
    "damage",
]
_EXTRAS = ["kill", "freeze", "partition"]


def kinds_of(path):
    needs = {"partition": path.partitions, "drain": path.restarted_nodes, "damage": path.restarted_nodes}
    return [kind for kind in KINDS if needs.get(kind, True)]


class Faults:
    def __init__(self, fleet, seed, watch):
        self._fleet, self._watch = fleet, watch
        self._rng = random.Random(seed)
        self._deck = []
        self._running = set()
        # A process has one fault at a time, apart from partitions.
        self.turns = defaultdict(asyncio.Lock)

    async def next(self):
        """Begin a fault, which overlaps with those before it, and wait until another is due."""
        path = self._fleet.path
        if not self._deck:
            self._deck = [kind for kind in KINDS + _EXTRAS if kind in kinds_of(path)]
            self._rng.shuffle(self._deck)
        kind, rng = self._deck.pop(), random.Random(self._rng.random())
        seconds = rng.choice([0.05, 0.15, 0.4, 1.7]) * rng.uniform(0.7, 1.3) * path.pace
        fault = self._watch.spawn(self._inflict(kind, rng, seconds))
        self._running.add(fault)
        fault.add_done_callback(self._running.discard)
        await asyncio.sleep(self._rng.uniform(0, 2) / PER_SECOND * path.pace)
        # On a slow machine they would queue up without end.
        if len(self._running) >= len(path.members):
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)

    async def heal(self):
        if self._running:
            await asyncio.wait(self._running)

    async def _inflict(self, kind, rng, seconds):
        if await getattr(self, "_" + kind.replace(" ", "_"))(rng, seconds) is not False:
            self._fleet.tally["fault", kind] += 1
            self._fleet.tally["checked", "faults"] += 1

    async def _kill(self, rng, seconds):
        name = rng.choice([name for name in self._fleet.path.members if not survives(name)])
        async with self.turns[name]:
            await self._restart(name, seconds)
            await self._fleet.tell(name, lambda member: member.begin_load())

    async def _registry_restart(self, rng, seconds):
        async with self.turns[REGISTRY]:
            await self._restart(REGISTRY, seconds)

    async def _damage(self, rng, seconds):
        name = rng.choice([name for name in WITH_DISKS if not survives(name)])
        async with self.turns[name]:
            await self._restart(name, seconds, lambda: disks.damage(name, rng, self._fleet.tally))

    async def _restart(self, name, seconds, meanwhile=lambda: None):
        await self._fleet.kill(name)
        meanwhile()
        await asyncio.sleep(seconds / 4)
        await self._fleet.start(name)

    async def _drain(self, rng, seconds):
        async with self.turns[name := rng.choice(self._fleet.path.restarted_nodes)]:
            await self._fleet.tell(name, lambda member: member.store.close())
            await asyncio.sleep(seconds / 4)
            await self._fleet.tell(name, lambda member: member.start_store(), seconds=30)

    async def _freeze(self, rng, seconds):
        async with self.turns[name := rng.choice(self._fleet.names)]:
            os.kill(self._fleet.children[name].pid, signal.SIGSTOP)
            await asyncio.sleep(seconds)
            self._fleet.children[name].thaw()

    async def _partition(self, rng, seconds):
        one, *others = rng.sample(self._fleet.names, rng.randint(2, len(self._fleet.names)))
        outward, inward = [(one, other) for other in others], [(other, one) for other in others]
        with self._fleet.network.cut(rng.choice([outward, inward, outward + inward])):
            await asyncio.sleep(seconds)
        self._fleet.tally["network", "dropped packets"] = self._fleet.network.dropped()

    async def _blocked_loop(self, rng, seconds):
        async with self.turns[name := rng.choice(self._fleet.path.members)]:
            await self._fleet.tell(name, lambda _: time.sleep(seconds))

    async def _forced_unlink(self, rng, seconds):
        def unlink(member):
            names = sorted(member.engine.peers)
            return bool(names) and member.unlink(names[choice % len(names)], force=True)

        name, choice = rng.choice(self._fleet.path.members), rng.randrange(1000)
        async with self.turns[name]:
            return await self._fleet.tell(name, unlink)
