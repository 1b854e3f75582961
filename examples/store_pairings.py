"""Blocks go into the store from the host or the device, and come back to either.

Another process holds them. With no --device, host memory stands in the device's place.
"""

import asyncio
import itertools
import sys

import numpy as np
from common import PagedMemory, parse_device

import kvflow

SHAPE = LAYERS, BLOCKS, _ = 61, 2, 144 << 10


async def round_trips(engine: kvflow.Engine, store: kvflow.Store, device: str) -> None:
    memories = {"host": PagedMemory(SHAPE, "uint8", "cpu"), "device": PagedMemory(SHAPE, "uint8", device)}
    caches = {place: engine.register_cache(place, memory.layers) for place, memory in memories.items()}
    store.declare_same(*caches.values())  # A host cache and a device cache would pair without this.
    rng, blocks = np.random.default_rng(), range(BLOCKS)
    for source, target in itertools.product(memories, repeat=2):
        keys, sent = [f"{source}/{target}/{block}" for block in blocks], rng.integers(0, 256, SHAPE, "uint8")
        memories[source].store(blocks, sent)
        stored = await store.put_blocks(keys, caches[source], blocks)
        memories[target].store(blocks, np.zeros_like(sent))
        found = await store.get_blocks(keys, caches[target], blocks)
        if not (all(found) and np.array_equal(memories[target].load(blocks), sent)):
            raise RuntimeError(f"{source} to {target} failed: the put gave {stored}, and the get {found}")
        print(f"From {source} to {target}: {sent.nbytes:,} bytes, all checked")


async def main(device: str) -> None:
    async with kvflow.Registry() as registry:
        command = "-m", "kvflow", "store", "--capacity", "32MiB", "--registry", registry.url
        node = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=asyncio.subprocess.PIPE)
        try:
            assert node.stdout
            await node.stdout.readline()  # It prints once it has joined.
            async with (
                kvflow.Engine(registry=registry.url, liveness=60) as engine,
                kvflow.Store(engine, namespace="pairings") as store,
            ):
                await round_trips(engine, store, device)
        finally:
            node.terminate()
            await node.wait()


if __name__ == "__main__":
    asyncio.run(main(parse_device(__doc__)))
