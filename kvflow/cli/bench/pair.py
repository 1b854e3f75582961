"""The two ends on one path, and rounds of checked transfers between them."""

import os
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import NamedTuple

import kvflow
from kvflow.cli.bench.blocks import CACHE, Blocks
from kvflow.cli.bench.conversation import PATIENCE, Remote, Trust
from kvflow.cli.bench.errors import UnavailableError
from kvflow.cli.bench.method import clocks
from kvflow.cli.bench.method.sizes import Shape
from kvflow.cli.bench.method.timing import Timing
from kvflow.control.address import Address


@dataclass(frozen=True)
class Path:
    """A way to the listener: one of --transports, and all that a workload needs to take it."""

    name: str
    address: Address
    remote: Remote
    trust: Trust
    device: str
    rounds: int
    wait: float

    @property
    def transport(self) -> str:
        return "local" if self.name == "shared" else self.name

    def engine(self, registry: str | None = None) -> kvflow.Engine:
        transports = ["local", "tcp"] if self.transport == "local" else [self.transport]
        return kvflow.Engine(transports=transports, registry=registry, timeout=PATIENCE, **self.trust)

    def blocks(self, engine: kvflow.Engine, shape: Shape) -> Blocks:
        return Blocks(engine, shape, shared=self.name == "shared", device=self.device)

    def expect(self, transport: str) -> None:
        """A fallback must not pass for this path."""
        if transport != self.transport:
            raise UnavailableError(f"these two processes cannot use it, and fall back to {transport}")


def pick(shape: Shape) -> list[int]:
    return random.sample(range(shape.blocks), shape.moved)


def new_seed() -> int:
    return random.getrandbits(63)


class _Turn(NamedTuple):
    local: list[int]
    remote: list[int]
    seed: int


class Pair:
    """This end makes the calls. Each has a pool of the same shape."""

    def __init__(
        self, path: Path, shape: Shape, engine: kvflow.Engine, ours: Blocks, theirs: kvflow.Cache
    ) -> None:
        self._path, self._shape, self._engine, self._ours, self._theirs = path, shape, engine, ours, theirs

    async def rounds(self, op: str, *, block_by_block: bool = False, at_once: bool = False) -> list[Timing]:
        """One round to warm up, then those that are returned.

        A round fills random blocks afresh, moves them under the clock, then checks every byte.
        """
        turns = [
            _Turn(pick(self._shape), pick(self._shape), new_seed()) for _ in range(self._path.rounds + 1)
        ]
        timings = []
        for moved, coming in zip([None, *turns], [*turns, None], strict=True):
            await self._between_rounds(op, moved, coming)
            if coming:
                local, remote, _ = coming
                singly = [([ours], [theirs]) for ours, theirs in zip(local, remote, strict=True)]
                requests = singly if block_by_block else [(local, remote)]
                clock = clocks.all_at_once if at_once else clocks.one_by_one
                timing = partial(clock, self._transfer, op, requests, self._ours.pool, [os.getpid()])
                timings.append(await with_listeners_cpu(self._path.remote, timing))
        return timings[1:]

    async def _between_rounds(self, op: str, moved: _Turn | None, coming: _Turn | None) -> None:
        """The sink checks the last round while the source fills the next."""
        if op == "push":
            work, here, request, there = self._ours.fill, coming, "verify", moved
        else:
            work, here, request, there = self._ours.verify, moved, "fill", coming
        ours = partial(work, here.local, here.seed) if here else None
        if there:
            await self._path.remote.call(request, there.remote, there.seed, meanwhile=ours)
        elif ours:
            ours()

    async def _transfer(self, op: str, local: list[int], remote: list[int]) -> None:
        if op == "pull":
            done = await self._engine.pull_blocks(self._theirs, self._ours.cache, remote, local)
        else:
            done = await self._engine.push_blocks(self._ours.cache, self._theirs, local, remote)
        self._path.expect(done.transport)


async def with_listeners_cpu(remote: Remote, measure: Callable[[], Awaitable[Timing]]) -> Timing:
    before = await remote.call("cpu")
    timing = await measure()
    return replace(timing, cpu_seconds=timing.cpu_seconds + await remote.call("cpu") - before)


@asynccontextmanager
async def linked(path: Path, shape: Shape) -> AsyncIterator[Pair]:
    async with path.engine() as engine:
        peer = await engine.link(path.address, timeout=path.wait)
        ours: list[Blocks] = []
        await path.remote.call(
            "allocate",
            astuple(shape),
            path.name == "shared",
            meanwhile=lambda: ours.append(path.blocks(engine, shape)),
        )
        yield Pair(path, shape, engine, ours[0], await peer.cache(CACHE))
