"""Stores with many keys, and with many nodes. Each runs in this process."""

import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import mean, median

import numpy as np
import uvloop

import kvflow
from benchmarks.results import Cases, Figures
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from kvflow.cli.harness.errors import MeasurementError

FEW, MANY = "a hundredth", "all"
CALLS = "match", "get", "put"  # in this order, since the puts evict what the others ask for
_VALUE_NBYTES = 256  # the least that a value takes
_ASKED = 256
_BATCH = 2000
_NODES = 32


def keys(_: Row, sizes: Sizes) -> Cases:
    """Two full nodes, one with a hundred times the other's keys, take turns to match, get and put.

    The memory for a key is the growth of proportional resident memory, beyond its value.
    """
    # In a new process: memory that an earlier run left free would be reused, and not counted.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield from process.submit(_run_keys, sizes.stored_keys, 40 * sizes.rounds).result().items()


def _run_keys(count: int, turns: int) -> dict[str, Figures]:
    return uvloop.run(_keys(count, turns))


def spread(_: Row, sizes: Sizes) -> Cases:
    """How evenly keys fall on the nodes, and how many messages a look-up takes."""
    yield f"{_NODES} nodes", uvloop.run(_spread(min(sizes.stored_keys, 32768)))


def _resident_nbytes() -> int:
    """Proportional, since a node's pages are mapped a second time for its own client."""
    fields = Path("/proc/self/smaps_rollup").read_text().split()
    return sum(1024 * int(fields[fields.index(name) + 1]) for name in ("Pss_Anon:", "Pss_Shmem:"))


async def _member(stack: AsyncExitStack, registry: str, capacity: int) -> kvflow.Store:
    engine = await stack.enter_async_context(kvflow.Engine(listen="127.0.0.1:0", registry=registry))
    return await stack.enter_async_context(kvflow.Store(engine, capacity=capacity))


class _FullNode:
    """A node that is just full of the smallest values. Key `n` holds the number `n`, over and over."""

    async def fill(self, stack: AsyncExitStack, count: int) -> None:
        registry = await stack.enter_async_context(kvflow.Registry("127.0.0.1:0"))
        engine = await stack.enter_async_context(kvflow.Engine(listen="127.0.0.1:0", registry=registry.url))
        self._pool = np.ones((_BATCH, _VALUE_NBYTES // 8), np.uint64)
        self._cache, self._count, self._next = engine.register_cache("pool", [self._pool]), count, 0
        capacity = count * _VALUE_NBYTES
        self._store = await stack.enter_async_context(
            kvflow.Store(engine, namespace="keys", capacity=capacity)
        )
        while self._next < count:
            await self._put(min(_BATCH, count - self._next))

    async def match(self) -> float:
        keys = list(map(str, random.sample(range(self._count), _ASKED)))
        start = time.perf_counter()
        if await self._store.match_prefix(keys, [self._cache.layout]) != _ASKED:
            raise MeasurementError("a key was lost")
        return time.perf_counter() - start

    async def get(self) -> float:
        numbers = random.sample(range(self._count), _ASKED)
        keys, start = list(map(str, numbers)), time.perf_counter()
        loaded = await self._store.get_blocks(keys, self._cache, range(_ASKED))
        seconds = time.perf_counter() - start
        if not all(loaded) or (numbers != self._pool[:_ASKED].T).any():
            raise MeasurementError("a key was lost, or wrong bytes arrived")
        return seconds

    async def put(self) -> float:
        before = self._store.stats()["evictions"]
        seconds = await self._put(_ASKED)
        if self._store.stats()["evictions"] < before + _ASKED:
            raise MeasurementError("the node was not full")
        return seconds

    async def _put(self, count: int) -> float:
        numbers, self._next = range(self._next, self._next + count), self._next + count
        self._pool[:count] = np.arange(numbers.start, numbers.stop)[:, None]
        keys, start = list(map(str, numbers)), time.perf_counter()
        if set(await self._store.put_blocks(keys, self._cache, range(count))) != {"stored"}:
            raise MeasurementError("a put failed")
        return time.perf_counter() - start


async def _keys(count: int, turns: int) -> dict[str, Figures]:
    nodes = {FEW: _FullNode(), MANY: _FullNode()}
    figures: dict[str, dict[str, float]] = {case: {} for case in nodes}
    async with AsyncExitStack() as stack:
        await nodes[FEW].fill(stack, count // 100)
        before = _resident_nbytes()
        await nodes[MANY].fill(stack, count)
        for call in CALLS:
            times = [[await getattr(node, call)() for node in nodes.values()] for _ in range(turns)]
            for case, seconds in zip(nodes, zip(*times, strict=True), strict=True):
                figures[case][f"{call}_us"] = median(seconds) * 1e6
        # Only now, since eviction keeps tables of its own.
        figures[MANY]["nbytes_per_key"] = (_resident_nbytes() - before) / count - _VALUE_NBYTES
    return figures


async def _spread(count: int) -> Figures:
    async with AsyncExitStack() as stack:
        registry = await stack.enter_async_context(kvflow.Registry("127.0.0.1:0"))
        nodes = [await _member(stack, registry.url, 256 * count) for _ in range(_NODES)]
        client = await _member(stack, registry.url, 0)
        if set(await client.batch_put(list(map(str, range(count))), [b"value"] * count)) != {"stored"}:
            raise MeasurementError("a put failed")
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
