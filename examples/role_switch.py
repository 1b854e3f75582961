"""Two processes swap roles: the one that pulled ends up listening, and pushes.

    first                                   second
      registers, listens          <-------    registers, links, pulls blocks 0, 1 into 0, 2
      stops listening             <-------    listens, sends its address, unlinks
      links back                  ------->    pushes layers 1 and 2 over that link

Each waits for the other by a message or by the end of the link, so there is no barrier and no sleep.
"""

import asyncio
import multiprocessing

import numpy as np
from common import PagedMemory, parse_device

import kvflow

SHAPE = (4, 3, 10)  # layers, blocks, values in a block
BLOCKS, PUSHED_LAYERS = range(3), range(1, 3)


def computed(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random(SHAPE, np.float32)


def after_the_pull() -> np.ndarray:
    values = computed(2)
    values[:, [0, 2]] = computed(1)[:, [0, 1]]
    return values


def register(engine: kvflow.Engine, seed: int, device: str) -> tuple[PagedMemory, kvflow.Cache]:
    memory = PagedMemory(SHAPE, "float32", device)
    memory.store(BLOCKS, computed(seed))
    # Reading back also waits for the device, whose streams a peer's plain pull does not follow.
    assert np.array_equal(memory.load(BLOCKS), computed(seed))
    return memory, engine.register_cache("kv", memory.layers, access="rw")


async def second(address: str, device: str) -> None:
    async with kvflow.Engine("second") as engine:
        memory, cache = register(engine, 2, device)
        peer = await engine.link(address)
        await engine.pull_blocks(await peer.cache("kv"), cache, [0, 1], [0, 2])
        assert np.array_equal(memory.load(BLOCKS), after_the_pull())

        await engine.listen("127.0.0.1:0")
        await engine.send(peer, engine.address)
        await engine.unlink(peer)

        peer, _ = await engine.receive(timeout=60)
        remote = await peer.cache("kv")
        await engine.push_blocks(cache, remote, BLOCKS, BLOCKS, src_layers=PUSHED_LAYERS, notify="pushed")
        await engine.unlink(peer)


def run_second(address: str, device: str) -> None:
    asyncio.run(second(address, device))


async def first(device: str) -> None:
    async with kvflow.Engine("first", listen="127.0.0.1:0") as engine:
        memory, _ = register(engine, 1, device)
        process = multiprocessing.get_context("spawn").Process(
            target=run_second, args=(engine.address, device)
        )
        process.start()

        peer, address = await engine.receive(timeout=60)
        await peer.closed(timeout=60)
        await engine.stop_listening()
        print("The second process pulled blocks 0, 1 into 0, 2, and unlinked")

        peer = await engine.link(address)
        await engine.send(peer, "linked")
        await engine.receive(timeout=60)
        await peer.closed(timeout=60)

    expected = computed(1)
    expected[PUSHED_LAYERS] = after_the_pull()[PUSHED_LAYERS]
    assert np.array_equal(memory.load(BLOCKS), expected)
    process.join()
    assert process.exitcode == 0
    print("It pushed layers 1 and 2 back after the switch; all bytes checked")


if __name__ == "__main__":
    asyncio.run(first(parse_device(__doc__)))
