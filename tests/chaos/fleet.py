"""Starts, watches and kills the processes of a run."""

import asyncio
import contextlib
import functools
import os
from collections import Counter

import kvflow

from ..support import Child, standin
from ..support.child import ChildGoneError
from ..support.memory import vendors_of
from . import network
from .findings import Finding
from .member import Member
from .paths import REGISTRY


def _prepare(namespace, memory):
    network.enter(namespace)
    os.environ["KVFLOW_CUDA_IPC"] = "legacy,vmm"
    for vendor in vendors_of(memory):
        vendor.library()


async def _start_registry(side, address):
    side.engine = await kvflow.Registry(address).start()


async def _start_member(side, name, path, seed, *place):
    side.member = member = Member(name, path, seed)
    await member.start(*place)


class Fleet:
    def __init__(self, path, seed, watch):
        self.path, self.names = path, [REGISTRY, *path.members]
        self.network = (network.Network if path.partitions else network.Loopback)(self.names)
        self.children = {}  # Those that are up.
        self.tally = Counter()
        self._seed, self._watch = seed, watch
        self._starts = Counter()
        if path.has_accelerators:
            standin.build()

    async def start(self, name):
        outfits, addresses = self.path.outfits, self.network.addresses
        outfit = outfits[(self.names.index(name) - 1 + self._starts[name]) % len(outfits)]
        self._starts[name] += 1
        child = Child()
        await child.launch(0, {}, functools.partial(_prepare, self.network.namespaces[name], outfit.memory))
        # It waits for the registry, which other faults may keep from it for a while.
        with self._watch.bound(f"starting {name}", 30 * self.path.pace):
            if name == REGISTRY:
                await child.run(_start_registry, addresses[name])
            else:
                seed = self._seed, self._starts[name]
                await child.run(_start_member, name, self.path, seed, addresses, outfit)
        self.children[name] = child
        ending = child.run(lambda side: asyncio.Future() if name == REGISTRY else side.member.watch.failure)
        ending.add_done_callback(functools.partial(self._ended, name, child))

    async def kill(self, name):
        await self.collect(name)
        child = self.children.pop(name)
        while True:
            with contextlib.suppress(TimeoutError):  # This process was stopped meanwhile.
                await child.kill()
                break
        await child.close()

    async def tell(self, name, function, seconds=10):
        """Run `function(member)` in a member's process."""
        with self._watch.bound(f"the event loop of {name}", seconds * self.path.pace):
            return await self.children[name].run(lambda side: function(side.member))

    async def tell_all(self, function, **limit):
        results = await asyncio.gather(*(self.tell(name, function, **limit) for name in self.path.members))
        return dict(zip(self.path.members, results, strict=True))

    async def collect(self, name):
        if name != REGISTRY:
            self.tally.update(await self.tell(name, Member.take_tally))

    async def close(self):
        """Each process then has to hold no more than before it started."""
        children, self.children = self.children, {}
        for name, child in reversed(children.items()):
            with self._watch.bound(f"closing {name}", 10):
                if name != REGISTRY:
                    await child.run(lambda side: side.member.close())
            if left := await child.close():
                raise Finding(f"leak: {name} has closed, and {left}")

    def _ended(self, name, child, ending):
        error = None if ending.cancelled() else ending.exception()
        if isinstance(error, Finding):
            error.args = (f"{error}, in {name}",)
            self._watch.report(error)
        elif isinstance(error, ChildGoneError) and self.children.get(name) is child:
            self._watch.report(Finding(f"crash: {name} has died"))
