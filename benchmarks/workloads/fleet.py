"""Stores with many keys, and with many nodes. Each runs in this process."""

import mmap
import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import mean, median

import uvloop

import kvflow
from benchmarks.results import Cases, Figures
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from kvflow.cli.harness.errors import MeasurementError

_BATCH = 2000
_NODES = 32


def keys(_: Row, sizes: Sizes) -> Cases:
    # In a new process: memory that an earlier run left free would be reused, and not counted.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield from process.submit(_run_keys, sizes.stored_keys).result().items()


def _run_keys(count: int) -> dict[str, dict[str, float]]:
    return uvloop.run(_keys(count))


def spread(_: Row, sizes: Sizes) -> Cases:
    yield f"{_NODES} nodes", uvloop.run(_spread(min(sizes.stored_keys, 32768)))


def _resident_nbytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


async def _member(stack: AsyncExitStack, registry: str, capacity: int) -> kvflow.Store:
    engine = await stack.enter_async_context(kvflow.Engine(listen="127.0.0.1:0", registry=registry))
    return await stack.enter_async_context(kvflow.Store(engine, capacity=capacity))


async def _fill(store: kvflow.Store, count: int) -> None:
    for start in range(0, count, _BATCH):
        batch = [str(key) for key in range(start, min(start + _BATCH, count))]
        if set(await store.batch_put(batch, [b"value"] * len(batch))) != {"stored"}:
            raise MeasurementError("a put failed")


async def _keys(count: int) -> dict[str, Figures]:
    async with AsyncExitStack() as stack:
        stores, grown = {}, {}
        for case, held in ("a tenth", count // 10), ("all", count):
            registry = await stack.enter_async_context(kvflow.Registry("127.0.0.1:0"))
            store = await _member(stack, registry.url, 256 * held)
            await _fill(store, 1)
            await store.remove(["0"])
            before = _resident_nbytes()
            await _fill(store, held)
            stores[case], grown[case] = (store, held), (_resident_nbytes() - before) / held
        times: dict[str, list[float]] = {case: [] for case in stores}
        for _ in range(300):
            for case, (store, held) in stores.items():
                asked = [str(key) for key in random.sample(range(held), 256)]
                start = time.perf_counter()
                if await store.match_prefix(asked) != len(asked):
                    raise MeasurementError("a key was lost")
                times[case].append(time.perf_counter() - start)
    return {case: {"p50_us": median(times[case]) * 1e6, "nbytes_per_key": grown[case]} for case in stores}


async def _spread(count: int) -> Figures:
    async with AsyncExitStack() as stack:
        registry = await stack.enter_async_context(kvflow.Registry("127.0.0.1:0"))
        nodes = [await _member(stack, registry.url, 256 * count) for _ in range(_NODES)]
        client = await _member(stack, registry.url, 0)
        await _fill(client, count)
        held = [node.stats()["keys"] for node in nodes]
        figures = {"fullest": max(held) / mean(held), "emptiest": min(held) / mean(held)}
        for name, first, size in (
            ("one_hit", 0, 1),
            ("one_miss", count, 1),
            ("256_hits", 0, 256),
            ("256_misses", count, 256),
        ):
            before = client.stats()["messages"]
            for turn in range(50):
                await client.exists([str(first + turn * size + at) for at in range(size)])
            figures[name] = (client.stats()["messages"] - before) / 50
    return figures
