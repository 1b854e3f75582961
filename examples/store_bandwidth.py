"""Many processes put DeepSeek-R1's blocks into one store, and each gets its neighbour's.

A block of 128 tokens is 61 layers of 128 KiB and 16 KiB. It goes once by layers, from a paged cache, and once
flat, as one buffer. Every process gives memory to the store, and shows its own bandwidth.
"""

import argparse
import asyncio
import multiprocessing
import socket
import time
from collections.abc import Awaitable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from common import PagedMemory, device_parser

import kvflow

LAYERS, K_NBYTES, V_NBYTES = 61, 128 << 10, 16 << 10
BLOCK_NBYTES = LAYERS * (K_NBYTES + V_NBYTES)
# For each form, the shape of one block in each of its memories: tensors, and bytes in each.
FORMS = {"by layers": [(LAYERS, K_NBYTES), (LAYERS, V_NBYTES)], "flat": [(1, BLOCK_NBYTES)]}


def contents(rank: int, blocks: int, tensors: int, nbytes: int) -> np.ndarray:
    words = np.random.default_rng([rank, nbytes]).integers(0, 1 << 63, (tensors, blocks, nbytes // 8))
    return words.view("uint8")


async def exchange(
    engine: kvflow.Engine,
    store: kvflow.Store,
    group: kvflow.Group,
    rank: int,
    form: str,
    args: argparse.Namespace,
) -> str:
    async def timed(work: Awaitable[list], success: object) -> float:
        start = time.perf_counter()
        if set(results := await work) != {success}:
            raise RuntimeError(f"process {rank} got {results}")
        return args.blocks * BLOCK_NBYTES / (time.perf_counter() - start) / 1e9

    blocks, neighbour = range(args.blocks), (rank + 1) % args.processes
    memories = {
        shape: PagedMemory((shape[0], args.blocks, shape[1]), "uint8", args.device) for shape in FORMS[form]
    }
    for shape, memory in memories.items():
        memory.store(blocks, contents(rank, args.blocks, *shape))
    cache = engine.register_cache(
        form, list(zip(*(memory.layers for memory in memories.values()), strict=True))
    )
    ours, theirs = ([f"{owner}/{block}" for block in blocks] for owner in (rank, neighbour))

    await group.barrier()
    put = await timed(store.put_blocks(ours, cache, blocks), "stored")
    await group.barrier()
    get = await timed(store.get_blocks(theirs, cache, blocks), True)
    await group.barrier()

    for shape, memory in memories.items():
        if not np.array_equal(memory.load(blocks), contents(neighbour, args.blocks, *shape)):
            raise RuntimeError(f"process {rank} got wrong bytes")
    await store.remove(ours, layouts=[cache.layout])
    await engine.unregister(cache)
    return f"Process {rank}, {form}: put {put:.2f} GB/s, get {get:.2f} GB/s"


async def member(rank: int, registry: str, meeting: str, args: argparse.Namespace) -> list[str]:
    # Keys fall on the members by chance, and one that is full evicts. So each has room to spare.
    capacity = min(args.processes * args.blocks, 2 * args.blocks + 16) * BLOCK_NBYTES
    async with (
        kvflow.Engine(listen="127.0.0.1:0", registry=registry, liveness=60) as engine,
        kvflow.Store(engine, namespace="bandwidth", capacity=capacity) as store,
        kvflow.Group(meeting, rank=rank, size=args.processes, timeout=120) as group,
    ):
        lines = [await exchange(engine, store, group, rank, form, args) for form in FORMS]
        await group.barrier()
        return lines


def run_member(rank: int, registry: str, meeting: str, args: argparse.Namespace) -> list[str]:
    return asyncio.run(member(rank, registry, meeting, args))


async def main(args: argparse.Namespace) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    loop = asyncio.get_running_loop()
    async with kvflow.Registry() as registry:
        with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
            reports = await asyncio.gather(
                *(
                    loop.run_in_executor(pool, run_member, rank, registry.url, meeting, args)
                    for rank in range(args.processes)
                )
            )
    print(*(line for lines in reports for line in lines), "All bytes checked", sep="\n")


if __name__ == "__main__":
    parser = device_parser(__doc__)
    parser.add_argument("--processes", type=int, default=3, help="at least 2 (default: %(default)s)")
    parser.add_argument("--blocks", type=int, default=2, help="for each process (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.processes < 2 or arguments.blocks < 1:
        parser.error("it takes at least 2 processes and 1 block")
    asyncio.run(main(arguments))
