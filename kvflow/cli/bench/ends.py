"""What each end can be told to do. An end holds one step's things at a time, until `release`."""

import gc
import os
import platform
import time
from collections.abc import Callable, Sized
from contextlib import AsyncExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kvflow
from kvflow._util.sizes import whole_number
from kvflow.cli import machine
from kvflow.cli.bench.workloads import MAX_ROUNDS, PROBE, steps
from kvflow.cli.harness.engine import EngineWorker, Rank, StoreWorker, check_transport, transports_for
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.mirror import Mirror
from kvflow.cli.harness.pair import free_port
from kvflow.cli.harness.pool import BlockPool, ordinary_memory
from kvflow.cli.harness.process import Process
from kvflow.cli.harness.sizes import FULL, RANKS, SMOKE, Geometry
from kvflow.control.address import Address, nominal_address, parse_address

# Seconds for one call. It is long, for slow networks: an end that is gone is noticed by its link.
TIMEOUT = 600
# All that a peer can make a listener allocate.
_GEOMETRIES = {PROBE, *(step.geometry for sizes in (FULL, SMOKE) for step in steps(sizes))}


class _End:
    def __init__(self, device: str, trust: dict[str, Any]) -> None:
        Mirror(np.zeros(8, np.uint8), device)  # so that an unusable device is reported before any work
        self._device, self._trust, self._held = device, trust, AsyncExitStack()
        self._worker: EngineWorker | None = None

    def _holding(self, blocks: Sized = ()) -> EngineWorker:
        if not self._worker or len(blocks) > self._worker.pool.blocks:
            raise MeasurementError("those blocks are not allocated")
        return self._worker

    def hello(self, version: str) -> dict[str, Any]:
        if version != kvflow.__version__:
            raise MeasurementError(
                f"it runs kvflow {kvflow.__version__}, and its peer {version!s:.40}; use one version on both"
            )
        return machine.describe(self._device)

    async def allocate(self, fields: list[Any], shared: bool) -> None:
        self._worker = EngineWorker(
            await self._new_pool(fields, shared_memory if shared else ordinary_memory)
        )

    async def _new_pool(self, fields: list[Any], allocate: Callable[[int], NDArray[np.uint8]]) -> BlockPool:
        await self.release()
        geometry = _known(fields)
        machine.require_memory(geometry.pool_nbytes)
        return BlockPool(allocate(geometry.pool_nbytes), geometry)

    async def release(self) -> None:
        try:
            await self._held.aclose()
        finally:
            self._worker = None
            gc.collect()


class Initiator(_End):
    """It starts a new engine for each step. Commands that are not defined here go to its worker."""

    def __getattr__(self, command: str) -> Any:
        return getattr(self._holding(), command)

    async def link(self, address: Address, transport: str, wait: float) -> None:
        engine = await self._engine(transport, None, wait)
        self._holding().register(engine, self._device)
        await self._holding().use_peer(await engine.link(address, timeout=wait), transport)

    async def join(self, registry: str, node: str, transport: str, wait: float) -> None:
        engine = await self._engine(transport, registry, wait)
        worker = self._worker = StoreWorker(self._holding().pool)
        worker.store = await self._held.enter_async_context(kvflow.Store(engine, namespace="bench"))
        check_transport((await engine.link(node, timeout=wait)).transport, transport)
        worker.register(engine, self._device)

    async def _engine(self, transport: str, registry: str | None, wait: float) -> kvflow.Engine:
        transports = transports_for(transport)
        engine = kvflow.Engine(transports=transports, registry=registry, timeout=TIMEOUT, **self._trust)
        return await self._held.enter_async_context(await engine.start(timeout=wait))


class Target(_End):
    """It keeps one listening engine. Its arguments may come from another host, so it checks them."""

    program = "bench"
    finished = False  # A listener ends once this is set and its peer has left.

    async def listen(self, address: Address) -> Address:
        name, shown = f"{self.program}-{platform.node()}-{os.getpid()}", nominal_address(address)
        self.engine = kvflow.Engine(name, listen=address, advertise=shown, timeout=TIMEOUT, **self._trust)
        self._host, self._ranks = address.host, list[Process]()
        await self.engine.start()
        return parse_address(str(self.engine.address))

    def require(self, nbytes: int) -> None:
        machine.require_memory(nbytes)

    def cpu(self) -> float:
        return time.process_time()

    async def allocate(self, fields: list[Any], shared: bool) -> None:
        await super().allocate(fields, shared)
        self._register(self._device)

    def _register(self, device: str) -> None:
        self._holding().register(self.engine, device)
        self._held.push_async_callback(self.engine.unregister, self._holding().cache)

    def fill(self, blocks: list[int], seed: int) -> None:
        self._holding(blocks).fill(blocks, seed)

    def verify(self, blocks: list[int], seed: int) -> None:
        self._holding(blocks).verify(blocks, seed)

    async def node(self, fields: list[Any], dialed_host: str) -> tuple[int, str | None]:
        """Start a registry and a store node. Gives the registry's port and the node's address."""
        await self.release()
        geometry, anywhere, enter = _known(fields), Address(self._host, 0), self._held.enter_async_context
        machine.require_memory(capacity := 2 * geometry.moved_nbytes)
        registry = await enter(kvflow.Registry(anywhere, **self._trust))
        advertise = str(Address(dialed_host, 0))
        engine = await enter(
            kvflow.Engine(listen=anywhere, advertise=advertise, registry=registry.url, **self._trust)
        )
        await enter(kvflow.Store(engine, capacity=capacity))
        return parse_address(registry.url).port, engine.address

    async def group(self, size: int, rounds: int) -> int:
        """Start the first half of a group's ranks, and give rank 0's port."""
        await self.release()
        size = whole_number(size, "size", 2, max(RANKS))
        rounds = whole_number(rounds, "rounds", 1, MAX_ROUNDS)
        self._held.callback(self._ranks.clear)
        for number in range(size // 2):
            self._ranks.append(self._held.enter_context(Process(Rank, number, size, self._trust)))
        port = free_port(self._host)
        for rank in self._ranks:
            rank.send("ready")
            await rank.async_reply()
            rank.send("join", self._host, port, TIMEOUT)
            rank.send("collectives", rounds)
        return port

    async def finish(self) -> None:
        """Raise what the ranks raised, if anything: they too check the bytes."""
        for rank in 2 * self._ranks:  # `join`'s replies, then `collectives`'s
            await rank.async_reply()


def shared_memory(nbytes: int) -> NDArray[np.uint8]:
    memory: NDArray[np.uint8] = kvflow.empty(nbytes, np.uint8)
    return memory


def _known(fields: list[Any]) -> Geometry:
    block_nbytes, blocks, moved = fields
    if (geometry := Geometry(tuple(block_nbytes), blocks, moved)) not in _GEOMETRIES:
        raise MeasurementError("no workload has that shape")
    return geometry
