"""A run: rounds of load and faults, each followed by a rest in which everything is counted."""

import asyncio

from . import coverage, removing, rest
from .faults import Faults
from .findings import Finding, Watch
from .fleet import Fleet
from .growth import WARM_AFTER_TRANSFERS, Growth, fill_ended_keys
from .member import Member
from .paths import survives

# Seconds, before the path's pace, for which a round may go on without getting nearer to its end.
_MAX_STANDSTILL = 60
_MIN_TRANSFERS_PER_FAULT = 100


class Run:
    def __init__(self, path, seed):
        self._path = path
        self._watch = Watch(path.pace)
        self._fleet = Fleet(path, seed, self._watch)
        self._faults = Faults(self._fleet, seed, self._watch)
        self._growth = Growth()
        self._checked_before = 0
        self.tally = self._fleet.tally

    async def finish(self, transfers, faults, rounds):
        """Raises the first Finding, and leaves the processes as they are then."""
        running = self._watch.spawn(self._rounds(transfers, faults, rounds))
        await asyncio.wait([running, self._watch.failure], return_when=asyncio.FIRST_COMPLETED)
        if self._watch.failure.done():
            self._watch.failure.result()

    async def _rounds(self, transfers, faults, rounds):
        fleet = self._fleet
        await fleet.start(fleet.names[0])
        await asyncio.gather(*map(fleet.start, self._path.members))
        for number in range(1, rounds + 1):
            await fleet.tell_all(Member.begin_load)
            await self._storm(transfers * number // rounds, faults * number // rounds, number == rounds)
            await self._rest(f"round {number} of {rounds}", long=transfers >= WARM_AFTER_TRANSFERS)
        await fleet.close()

    async def _storm(self, transfers, faults, last):
        def lacking():
            quotas = {"transfers": transfers, "faults": faults}
            short = {name: quota - self.tally["checked", name] for name, quota in quotas.items()}
            unseen = coverage.missing(self._path, self.tally) if last else []
            return [(name, count) for name, count in short.items() if count > 0] + unseen

        before, since, told = None, self._watch.now, self._watch.now
        while left := lacking():
            if self._watch.now > told + 30:
                told = self._watch.now
                print(f"  after {told:.0f} s, the round lacks {left}", flush=True)
            if left != before:
                before, since = left, self._watch.now
            elif self._watch.now - since > _MAX_STANDSTILL * self._path.pace:
                raise Finding(f"standstill: the run still lacks {left}")
            await self._faults.next()
            await self._let_load_through()
        await self._faults.heal()

    async def _let_load_through(self):
        """On a slow machine the faults wait for the load, which they would otherwise drown."""
        enough, limit = (
            self._checked_before + _MIN_TRANSFERS_PER_FAULT // self._path.pace**2,
            self._watch.now + 2,
        )
        self._collect()
        while self.tally["checked", "transfers"] < enough and self._watch.now < limit:
            await asyncio.sleep(0.1)
            self._collect()
        self._checked_before = min(enough, self.tally["checked", "transfers"])

    def _collect(self):
        for name in self._path.members:
            if not self._faults.turns[name].locked():
                self._watch.spawn(self._collect_from(name))

    async def _collect_from(self, name):
        async with self._faults.turns[name]:
            await self._fleet.collect(name)

    async def _rest(self, title, *, long):
        async def stored():
            if not await fleet.tell("decode-0", removing.remove_all):
                return "no removal is confirmed"
            return await self._those_with(rest.stored)

        fleet, until_none = self._fleet, self._watch.until_none
        await fleet.tell_all(Member.end_load)
        await fleet.tell_all(lambda member: member.own_keys.check())
        await until_none("leak: with every key removed, the store still holds", stored)
        await until_none("no recovery: nothing comes from", lambda: self._those_with(Member.probe))
        await fleet.tell_all(rest.check_blocks)
        if long:
            await fleet.tell_all(fill_ended_keys, seconds=120)
        footprints = await fleet.tell_all(rest.footprint)
        await fleet.tell_all(rest.check_device)
        await asyncio.gather(*map(fleet.collect, self._path.members))
        lasting = {name: footprint for name, footprint in footprints.items() if survives(name)}
        self._print(title, lasting, await fleet.tell_all(lambda member: member.watch.longest_overrun))
        self._growth.note(self.tally["checked", "transfers"], lasting)

    async def _those_with(self, function):
        return {name: found for name, found in (await self._fleet.tell_all(function)).items() if found}

    def _print(self, title, footprints, overruns):
        transfers, faults = (self.tally["checked", name] for name in ("transfers", "faults"))
        print(
            f"{title}, after {self._watch.now:.0f} s: {transfers:,} transfers, {faults:,} faults; "
            f"longest overrun of a deadline {max(overruns.values()):.1f} s"
        )
        for name, (resident, allocated, objects, descriptors, threads) in footprints.items():
            print(
                f"  {name}: {resident / 2**20:.1f} MiB resident, {allocated / 2**20:.2f} MiB allocated, "
                f"{objects:,} Python objects, {descriptors} descriptors, {threads} threads",
                flush=True,
            )
