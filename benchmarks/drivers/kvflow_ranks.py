"""One side of a hand-off: all of its tensor-parallel ranks, in one process and on one engine."""

import asyncio
import random
import time
from statistics import median

import numpy as np

import kvflow
from benchmarks.drivers.base import Options
from benchmarks.drivers.kvflow_engine import Driver, check_unstaged
from benchmarks.sizes import Model, Split
from kvflow.cli.harness.engine import check_transport, transports_for
from kvflow.cli.harness.mirror import Mirror

_CANONICAL = ("kv", "block", "token", "head", "dim")


class _Rank:
    """A pool with room for the prompt twice. Its elements are words of four bfloat16 values."""

    def __init__(
        self, engine: kvflow.Engine, options: Options, model: Model, split: Split, rank: int
    ) -> None:
        self.model, self.block_size = model, split.block_size
        shard = kvflow.Shard(rank, split.tp, model.heads)
        self.heads = np.array(shard.held, np.uint64)
        counts = (
            2,
            2 * model.tokens // split.block_size,
            split.block_size,
            len(self.heads),
            model.head_size // 4,
        )
        sizes, axes = dict(zip(_CANONICAL, counts, strict=True)), split.axes.split()
        memory = Driver.allocate(8 * model.layers * int(np.prod(counts)), options)
        memory.fill(0)
        stored = memory.view(np.uint64).reshape(model.layers, *(sizes[axis] for axis in axes))
        self.layers = stored.transpose(0, *(1 + axes.index(axis) for axis in _CANONICAL))
        self.mirror = Mirror(memory, options.get("device", "cpu"))
        self.cache = engine.register_cache(
            f"kv{rank}", list(map(self.mirror.of, stored)), axes=split.axes, shard=shard
        )

    def pick(self, rng: random.Random) -> None:
        self.blocks = rng.sample(range(self.cache.num_blocks), self.cache.num_blocks // 2)

    def pattern(self, seed: int) -> np.ndarray:
        """The first layer's words, by kv, block, token, head and place. Each further layer adds one."""
        shape = 2, -1, self.block_size, self.model.heads, self.model.head_size // 4
        count = 2 * self.model.tokens * self.model.heads * self.model.head_size // 4
        return (
            np.random.default_rng(seed)
            .integers(1 << 62, size=count, dtype=np.uint64)
            .reshape(shape)[:, :, :, self.heads]
        )


class Side:
    def __init__(self) -> None:
        self._rng = random.Random()  # the two sides must not pick the same blocks

    async def open(self, options: Options, model: Model, split: Split) -> None:
        self._engine = await kvflow.Engine(
            listen="127.0.0.1:0", transports=transports_for(options["path"])
        ).start()
        self._options, self._model = options, model
        self._ranks = [_Rank(self._engine, options, model, split, rank) for rank in range(split.tp)]

    def pick(self) -> None:
        for rank in self._ranks:
            rank.pick(self._rng)

    def fill(self, seed: int) -> None:
        check_unstaged(self._engine, self._options)
        self.pick()
        for rank in self._ranks:
            pattern = rank.pattern(seed)
            for index, layer in enumerate(rank.layers):
                layer[:, rank.blocks] = pattern + np.uint64(index)
            rank.mirror.upload()

    def verify(self, seed: int) -> None:
        for rank in self._ranks:
            rank.mirror.download()
            pattern = rank.pattern(seed)
            for index, layer in enumerate(rank.layers):
                if not np.array_equal(layer[:, rank.blocks], pattern + np.uint64(index)):
                    raise AssertionError(f"wrong bytes in layer {index} of {rank.cache}")

    def offer(self) -> list[str]:
        return [self._engine.offer(rank.cache.select(rank.blocks)).ticket for rank in self._ranks]

    async def fetch(self, tickets: list[str]) -> float:
        """Every rank fetches at once. Gives GB/s."""
        self.pick()
        start = time.perf_counter()
        done = await asyncio.gather(
            *(self._engine.fetch(tickets, rank.cache.select(rank.blocks)) for rank in self._ranks)
        )
        seconds = time.perf_counter() - start
        for transfer in done:
            check_transport(transfer.transport, self._options["path"])
        return sum(transfer.nbytes for transfer in done) / seconds / 1e9

    def reserve(self) -> str:
        self.pick()
        (rank,) = self._ranks
        self._slot = self._engine.reserve(rank.cache.select(rank.blocks))
        return self._slot.ticket

    async def await_layers(self) -> float:
        for layer in range(self._model.layers):
            await self._slot.layer(layer)
        return time.monotonic()

    async def prefill(self, ticket: str, layer_seconds: float, by_layer: bool) -> tuple[float, float]:
        """Wait out each layer, as the host does for an accelerator. Gives when that began and ended."""
        (rank,), start = self._ranks, time.monotonic()
        async with asyncio.TaskGroup() as group:
            for layer in range(self._model.layers):
                await asyncio.sleep(start + (layer + 1) * layer_seconds - time.monotonic())
                if by_layer:
                    group.create_task(
                        self._engine.deliver(rank.cache.select(rank.blocks, layers=[layer]), ticket)
                    )
            computed = time.monotonic()
            if not by_layer:
                await self._engine.deliver(rank.cache.select(rank.blocks), ticket)
        return start, computed

    def hold(self, count: int) -> None:
        """Bring the live offers up to `count`."""
        selection = self._ranks[0].cache.select([0])
        for _ in range(count - self._engine.stats()["offers"]):
            self._engine.offer(selection, ttl=3600)

    def time_offers(self, count: int) -> tuple[float, list[str]]:
        cache, times, tickets = self._ranks[0].cache, [], []
        for _ in range(count):
            start = time.perf_counter()
            tickets.append(self._engine.offer(cache.select([0], tokens=range(1), layers=[0])).ticket)
            times.append(time.perf_counter() - start)
        return median(times) * 1e6, tickets

    async def time_fetches(self, tickets: list[str]) -> float:
        cache, times = self._ranks[0].cache, []
        for ticket in tickets:
            start = time.perf_counter()
            await self._engine.fetch(ticket, cache.select([0], tokens=range(1), layers=[0]))
            times.append(time.perf_counter() - start)
        return median(times) * 1e6
