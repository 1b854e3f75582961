"""One process's TransferEngine of either library, with memory whose bytes a test can compare."""

import numpy as np
from support import torch_device
from support.memory import new_memory

from kvflow.compat import memfabric_hybrid
from kvflow.compat.mooncake import engine as mooncake

NBYTES = 1 << 20


def pattern(seed, nbytes=NBYTES):
    return np.random.default_rng(seed).integers(256, size=nbytes, dtype=np.uint8)


def process(lab, *, torch_npu=False):
    return lab.process(prepare=torch_device.import_torch_npu if torch_npu else None)


class Host:
    """`library` is "memfabric", or Mooncake's protocol. Its memory, at `base`, begins as `pattern(seed)`."""

    def __init__(self, library, seed, memory="ordinary", *, name="127.0.0.1", registry="P2PHANDSHAKE"):
        if library == "memfabric":
            self.engine = memfabric_hybrid.TransferEngine()
            assert self.engine.initialize("tcp://127.0.0.1", name, "Decode") == 0
        else:
            self.engine = mooncake.TransferEngine()
            assert self.engine.initialize(name, registry, library, "") == 0
        self.name = f"127.0.0.1:{self.engine.get_rpc_port()}"
        self.memory = new_memory((NBYTES,), np.uint8, memory)
        self.base = self.memory.address()
        self.fill(seed)

    def fill(self, seed):
        self.memory.array[:] = pattern(seed)
        self.memory.upload()

    def bytes(self):
        return self.memory.download().copy()

    def register(self, offset=0, nbytes=NBYTES):
        return self.engine.register_memory(self.base + offset, nbytes)

    def unregister(self, offset=0):
        return self.engine.unregister_memory(self.base + offset)

    async def close(self):
        del self.engine  # Mooncake's has no other way to close.
        del self.memory


class FarHost:
    """A `Host` in a child. Its methods are awaited."""

    @classmethod
    async def start(cls, lab, *args, **options):
        def begin(side):
            side.host = Host(*args, **options)
            return side.host.name, side.host.base

        self = cls()
        self.child = await process(lab)
        self.name, self.base = await self.child.run(begin)
        return self

    def __getattr__(self, method):
        return lambda *args: self.child.run(lambda side: getattr(side.host, method)(*args))

    def call(self, method, *args):
        return self.child.run(lambda side: getattr(side.host.engine, method)(*args))


async def two(lab, library, memory="ordinary", *, register=True):
    """A host here that holds `pattern(1)`, and one in a child that holds `pattern(2)`."""
    near_memory, _, far_memory = memory.partition("/")
    far = await FarHost.start(lab, library, 2, far_memory or near_memory)
    near = lab._own(Host(library, 1, near_memory))
    if register:
        assert (near.register(), await far.register()) == (0, 0)
    return near, far


def scattered(seed, count, most=NBYTES):
    """Offsets here, offsets there and lengths, of pieces that lie each in a slot of its own."""
    rng, slot = np.random.default_rng(seed), most // count
    lengths = rng.integers(1, slot + 1, count)
    ours, theirs = (rng.permutation(count) * slot + rng.integers(slot - lengths + 1) for _ in range(2))
    return ours, theirs, lengths


def copied(src, dst, src_offsets, dst_offsets, lengths):
    result = dst.copy()
    for start, to, nbytes in zip(src_offsets, dst_offsets, lengths, strict=True):
        result[to : to + nbytes] = src[start : start + nbytes]
    return result
