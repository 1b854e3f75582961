"""A prefill, decode or store process. All of this runs in that process."""

import asyncio
import contextlib
import itertools
import logging
import random
import time
import zlib
from collections import Counter

import kvflow
from kvflow.engine.lowlevel import LowLevel

from ..support import hixl
from ..support.memory import is_on_device
from . import handoffs, loans, removing, rest, storing
from .blocks import SIZES, Blocks, NoRoom
from .calls import LIVENESS, Calls
from .findings import Finding, Watch
from .paths import PREFILLS, REGISTRY, STORES

EAGER_NBYTES = 64 << 10
_WIDTH = 6
_SPELL = 0.5
_EVEN_DRAWS = 100
_READ_FAULTS = 0.5  # Of a member's rounds. They spend its buffers, so only restarted members keep using HIXL.
_SERVICES = {
    service.__name__: service for service in (handoffs.fetch, handoffs.deliver, loans.borrow, loans.give_back)
}


class _Errors(logging.Handler):
    def __init__(self, watch):
        super().__init__(logging.ERROR)
        self._watch = watch

    def emit(self, record):
        self._watch.report(Finding(f"logged error: {record.getMessage()}"))


class Member:
    def __init__(self, name, path, seed):
        self.name, self.path = name, path
        self.rng = random.Random(f"{seed} {name}")
        self.watch = Watch(path.pace)
        self.tally = Counter()
        self.calls = Calls(self.watch, self.rng, self.tally, path)
        self.pools = {}
        self.loans = {}
        self.own_keys = removing.OwnKeys(self)
        self.tickets = itertools.count()  # Those that peers have sent it.
        self._unheard = set()
        self.serving = self._loading = False
        self._drivers = []
        self._draws = 0
        self._totals = Counter()
        self._errors = _Errors(self.watch)

    async def start(self, addresses, outfit):
        address, registry, self.keeper = addresses[self.name], addresses[REGISTRY], addresses[STORES[0]]
        removing.catch_up_only_with(self.keeper)
        self.outfit = outfit
        logging.getLogger("kvflow").addHandler(self._errors)
        if "hixl" in outfit.transports:
            hixl.load()
        cable_end = "rxe0" if self.name in PREFILLS else "rxe1"
        self.engine = await kvflow.Engine(
            self.name,
            listen=address,
            registry=registry,
            encrypt=outfit.encrypt,
            transports=outfit.transports,
            rdma=kvflow.RdmaOptions(devices=[cable_end]) if "rdma" in outfit.transports else None,
            staging=rest.STAGING_NBYTES,
            timeout=None,
            liveness=LIVENESS * self.path.pace,
        ).start()
        if self.name in STORES:
            # A node reads its own values through a link to itself, which lasts as long as the engine.
            await LowLevel(self.engine).reach(None, self.engine._settings.incarnation, "itself")
        else:
            self.pools = {size: Blocks(self.engine, size, outfit.memory) for size in self.path.sizes}
        self.idle_grants = self.engine.stats()["grants"] + (self.name in STORES)
        self._server = asyncio.create_task(self._serve())
        self.first_holdings = rest.holdings()  # Before the store, which links to its nodes at once.
        await self.start_store()

    async def start_store(self):
        self.store = await storing.start(self)

    def begin_load(self):
        self.serving = self._loading = True
        if "hixl" in self.outfit.transports and self.rng.random() < _READ_FAULTS:
            self.rng.choice([hixl.fail_reads, hixl.fail_submits, hixl.hang_reads])()
        if self.pools:
            drivers = [self._use_store(), self._use_store(), self._use_own_keys()]
            drivers += [
                self._use_peer(name, at) for name in self.path.peers_of(self.name) for at in range(_WIDTH)
            ]
            self._drivers = list(map(self.watch.spawn, drivers))

    async def end_load(self):
        self._loading = False
        if self._drivers:
            await asyncio.wait(self._drivers)
        self._unheard = {"store", *self.path.peers_of(self.name)} if self.pools else set()

    async def probe(self):
        """Try each source that has sent nothing since the load ended, and give those that are left."""

        async def one(source):
            pool = self.pools["small"]
            if source == "store":
                await storing.put(self, pool, 1, label=0)
                await storing.get(self, pool, 1, label=0)
            elif peer := await self.calls.make("link", None, self.engine.link, source):
                await loans.lend(self, peer, pool, 1, way="push")

        await asyncio.gather(*map(one, self._unheard))
        return self._unheard

    async def close(self):
        self._server.cancel()
        await self.store.close()
        await self.engine.close()
        self.watch.close()
        logging.getLogger("kvflow").removeHandler(self._errors)

    def take_tally(self):
        """What it has counted since this was last asked."""
        totals = storing.node_totals(self)
        totals["members", "CPU milliseconds"] = round(1000 * time.process_time())
        tally, self._totals = self.tally + (totals - self._totals), totals
        self.tally.clear()
        return tally

    def new_label(self):
        return self.rng.getrandbits(62)

    def ask(self, peer, service, *arguments):
        """Have the peer run a function of `_SERVICES`. Nothing waits for this, so no wait delays a canary."""
        self.watch.spawn(
            self.calls.make("send", None, self.engine.send, peer, [service.__name__, *arguments])
        )

    def received(self, load, source, pool, blocks, label):
        pool.check(blocks, label, load)
        self.count(load, source, len(blocks) * pool.block_nbytes)

    def count(self, load, source, nbytes):
        """A transfer counts where it landed, once every byte has been checked."""
        self.tally["eager" if nbytes <= EAGER_NBYTES else "bulk", load] += 1
        self.tally["checked", "transfers"] += 1
        self.tally["checked", "bytes"] += nbytes
        self._unheard.discard(source)

    async def unlink(self, name, *, force):
        if peer := self.engine.peers.get(name):
            await self.calls.make("unlink", None, self.engine.unlink, peer, force=force)
        return bool(peer)

    async def _use_peer(self, name, at):
        own = handoffs.offer if self.name in PREFILLS else handoffs.reserve
        while self._loading:
            if at < self._width(name) and (
                peer := await self.calls.make("link", None, self.engine.link, name)
            ):
                await self._with_room(self.rng.choice([own, own, loans.lend])(self, peer, *self._draw()))
            else:
                await asyncio.sleep(_SPELL / 4)

    async def _use_store(self):
        loads = [storing.put, storing.put, storing.get] if self.name in PREFILLS else [storing.get]
        while self._loading:
            pool, count = self._draw()
            label = storing.draw_label(self, pool, count)
            await self._with_room(self.rng.choice(loads)(self, pool, count, label))
            await asyncio.sleep(0.01 * self.path.pace)  # With no node in reach, a call does not wait at all.

    async def _use_own_keys(self):
        while self._loading:
            await self._with_room(self.own_keys.step())
            await asyncio.sleep(0.1 * self.path.pace)

    def _width(self, name):
        """Both ends of a link agree, by the clock, on spells in which it has just one call at a time."""
        ends = sorted([self.name, name])
        spell = zlib.crc32(f"{ends} {time.monotonic() // (_SPELL * self.path.pace)}".encode()) % 4
        most = _WIDTH // 2 if is_on_device(self.outfit.memory) else _WIDTH  # The stand-in is slow.
        return most if spell > 1 else int(ends[spell] == self.name)

    def _draw(self):
        """A member's first sizes are drawn evenly, so that a short run soon sees them all."""
        self._draws += 1
        weights = [SIZES[size].weight for size in self.path.sizes] if self._draws > _EVEN_DRAWS else None
        [size] = self.rng.choices(self.path.sizes, weights)
        return self.pools[size], self.rng.randint(1, SIZES[size].most)

    async def _with_room(self, load):
        with contextlib.suppress(NoRoom):
            await load

    async def _serve(self):
        while True:
            self._take(*await self.engine.receive())

    def _take(self, peer, message):
        service, size, *arguments = message
        if self.serving:
            self.watch.spawn(self._with_room(_SERVICES[service](self, peer, self.pools[size], *arguments)))
