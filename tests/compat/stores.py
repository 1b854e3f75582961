"""Members of the two compatible stores, in this process or in a child."""

import itertools
import subprocess
import sys
from contextlib import contextmanager

from support.memory import new_memory

from kvflow.compat import memcache_hybrid
from kvflow.compat.mooncake.store import MooncakeDistributedStore


@contextmanager
def registry():
    """`kvflow registry`, by its host and port."""
    command = [sys.executable, "-m", "kvflow", "registry", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip().removeprefix("tcp://")
        finally:
            process.terminate()


def mooncake(master, capacity=4 << 20, protocol="tcp", name="127.0.0.1:12345", **options):
    store = MooncakeDistributedStore()
    assert store.setup(name, "P2PHANDSHAKE", capacity, 0, protocol, "", master, **options) == 0
    return store


def memcache(meta, capacity=4 << 20, protocol="host_shm", **options):
    store, config = memcache_hybrid.DistributedObjectStore(), memcache_hybrid.LocalConfig(**options)
    config.meta_service_url, config.protocol, config.dram_size = meta, protocol, str(capacity)
    assert store.setup(config) == store.init(0) == 0
    return store


def join(side, library, *args):
    side.store = library(*args)


def call(side, name, *args):
    return getattr(side.store, name)(*args)


def nodes_seen(store):
    return store._client._member().store.stats()["nodes"]


class Paged:
    """Layers of unequal blocks, each layer an allocation of its own, known by addresses.

    With a `memory` such as "npu+host", the layers take turns.
    """

    def __init__(self, sizes, blocks, memory):
        self.sizes = list(sizes)
        kinds = zip(sizes, itertools.cycle(memory.split("+")))
        self.layers = [new_memory((blocks, nbytes), "uint8", kind) for nbytes, kind in kinds]
        self.bases = [layer.address() for layer in self.layers]

    def register(self, store):
        return {
            store.register_buffer(base, layer.array.nbytes)
            for base, layer in zip(self.bases, self.layers, strict=True)
        }

    def pieces(self, blocks):
        pairs = list(zip(self.bases, self.sizes, strict=True))
        return [[base + block * nbytes for base, nbytes in pairs] for block in blocks], [self.sizes] * len(
            blocks
        )

    def fill(self, rng):
        for layer in self.layers:
            layer.array[:] = rng.integers(0, 256, layer.array.shape, "uint8")
            layer.upload()

    def blocks(self):
        layers = [layer.download() for layer in self.layers]
        return [b"".join(layer[block].tobytes() for layer in layers) for block in range(len(layers[0]))]
