"""One engine and its memory, the same in the test's process and in a child."""

import kvflow

from . import hixl
from .pool import Pool
from .waiting import outcome


class Side:
    """Holds an engine, its pools and caches by name, and whatever attributes a test adds."""

    def __init__(self, seed, shape):
        self.seed = seed
        self.shape = shape
        self.engine = None
        self.pools = {}
        self.caches = {}
        self.issued = {}

    async def start(self, name, **options):
        if "hixl" in (options.get("transports") or ()):
            hixl.load()
        engine = kvflow.Engine(name, **options)
        await engine.start()
        self.engine = engine

    def add_cache(self, name="kv", *, access="rw", tag="", seed=None, **shape):
        """Register a new `Pool`, shaped as the lab's unless `shape` says otherwise."""
        self.pools[name] = Pool(seed or self.seed, **self.shape | shape)
        self.caches[name] = self.engine.register_cache(name, self.pools[name].layers, access=access, tag=tag)
        return self.caches[name]

    def add_paged_cache(self):
        """DeepSeek-R1's 61 layers as "kv", each a tensor of the pool "latent" and one of "rope"."""
        shape = self.shape | {"layers": 61, "blocks": 40}
        for name, kib in {"latent": 128, "rope": 16}.items():
            self.pools[name] = Pool(self.seed, **shape | {"block_nbytes": kib << 10})
        layers = zip(self.pools["latent"].layers, self.pools["rope"].layers, strict=True)
        self.caches["kv"] = self.engine.register_cache("kv", list(layers), access="r")

    def issue(self, call, blocks, name, options):
        self.issued[name] = getattr(self.engine, call)(self.cache.select(blocks), **options)
        return self.issued[name].ticket

    async def ending(self, name):
        await outcome(self.issued[name])
        return self.issued[name].outcome

    def received(self, name="kv"):
        return self.pools[name].received()

    async def connect(self, address, name="kv"):
        """Link, and keep the peer's cache as `remote`."""
        peer = await self.engine.link(address)
        self.remote = await peer.cache(name)

    @property
    def pool(self):
        return self.pools["kv"]

    @property
    def cache(self):
        return self.caches["kv"]

    @property
    def peer(self):
        [peer] = self.engine.peers.values()
        return peer

    async def close(self):
        """Close the engine and let go of everything, so that the leak check can run."""
        if self.engine:
            await self.engine.close()
        vars(self).clear()
