"""The passive end: it holds blocks, a store node or ranks for one peer at a time."""

import argparse
import gc
import inspect
import logging
import os
import platform
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import kvflow
from kvflow._util.log import child_log
from kvflow._util.sizes import whole_number
from kvflow.cli.bench import machine, ranks
from kvflow.cli.bench.blocks import Blocks, check_device
from kvflow.cli.bench.child import Channel
from kvflow.cli.bench.choices import MAX_ROUNDS
from kvflow.cli.bench.conversation import PATIENCE, Trust, next_message
from kvflow.cli.bench.errors import BenchError, explained
from kvflow.cli.bench.method.sizes import FULL, RANKS, SMOKE, Shape
from kvflow.cli.bench.workloads import PROBE, node_capacity, steps
from kvflow.cli.serving import until_terminated
from kvflow.control.address import Address, nominal_address, parse_address

log = child_log("bench")

# All that a peer can have allocated here.
_SHAPES = {PROBE, *(step.shape for sizes in (FULL, SMOKE) for step in steps(sizes))}


async def run(args: argparse.Namespace) -> None:
    async def announce(address: str) -> None:
        print(f"Listening. On the other host, run: kvflow bench --peer {address}", flush=True)

    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    await _listen(args.listen, Trust(secret=None, insecure=args.insecure), args.device, announce)


async def run_as_child(parent: Channel, trust: Trust, device: str) -> None:
    await _listen(Address("127.0.0.1", 0), trust, device, parent.tell)


async def _listen(
    address: Address, trust: Trust, device: str, announce: Callable[[str], Awaitable[None]]
) -> None:
    async def serve() -> None:
        await announce(str(engine.address))
        await _serve(engine, lambda: Session(engine, address.host, trust, device))

    check_device(device)
    name = f"bench-{platform.node()}-{os.getpid()}"
    shown = nominal_address(address)
    async with kvflow.Engine(name, listen=address, advertise=shown, timeout=PATIENCE, **trust) as engine:
        await until_terminated(serve())


async def _serve(engine: kvflow.Engine, new_session: Callable[[], "Session"]) -> None:
    while True:
        session, peer = new_session(), None
        try:
            peer, request = await engine.receive()
            log.info("serving %r", peer.name)
            await _converse(engine, session, peer, request)
        except kvflow.KVFlowError as error:
            log.info("%r", str(error))
        finally:
            await session.release()
        if peer:
            await engine.unlink(peer, force=True)
            log.info("done with %r", peer.name)


async def _converse(engine: kvflow.Engine, session: "Session", peer: kvflow.Peer, request: object) -> None:
    message: tuple[kvflow.Peer, object] | None = peer, request
    while message:
        sender, request = message
        reply = await session.answer(request) if sender is peer else ["busy", peer.name]
        with suppress(kvflow.PeerLostError):
            await engine.send(sender, reply)
        message = await next_message(engine, peer)


class Session:
    """What one peer has asked for. It holds one thing at a time: blocks, a store node or ranks."""

    _REQUESTS = "hello", "require", "allocate", "fill", "verify", "cpu", "node", "group", "finish", "release"

    def __init__(self, engine: kvflow.Engine, host: str, trust: Trust, device: str) -> None:
        self._engine, self._host, self._trust, self._device = engine, host, trust, device
        self._held = AsyncExitStack()
        self._blocks: Blocks | None = None
        self._ranks: ranks.Ranks | None = None

    async def answer(self, request: Any) -> list[object]:
        try:
            with explained():
                name, *arguments = request
                if name not in self._REQUESTS:
                    raise ValueError(name)
                result = getattr(self, name)(*arguments)
                return ["ok", await result if inspect.isawaitable(result) else result]
        except kvflow.KVFlowError as error:
            text = str(error)
        except Exception as error:  # no request may end the listener
            text = f"cannot do {request!r:.100}: {error!r:.200}"
        log.info("refused: %r", text)
        return ["error", text]

    def hello(self, version: str) -> dict[str, Any]:
        if version != kvflow.__version__:
            raise BenchError(
                f"it runs kvflow {kvflow.__version__}, and its peer {version!s:.40}; use one version on both"
            )
        return machine.describe(self._device)

    def require(self, nbytes: int) -> None:
        machine.require_memory(nbytes)

    async def allocate(self, shape: list[Any], shared: bool) -> None:
        await self.release()
        known = _known(shape)
        machine.require_memory(known.pool_nbytes)
        self._blocks = Blocks(self._engine, known, shared=shared, device=self._device)
        self._held.push_async_callback(self._engine.unregister, self._blocks.cache)

    def fill(self, blocks: list[int], seed: int) -> None:
        self._holding(blocks).fill(blocks, seed)

    def verify(self, blocks: list[int], seed: int) -> None:
        self._holding(blocks).verify(blocks, seed)

    def cpu(self) -> float:
        return time.process_time()

    async def node(self, shape: list[Any], dialed_host: str) -> tuple[int, str | None]:
        """Start a registry and a store node. Gives the port of the one and the address of the other."""
        await self.release()
        capacity, anywhere = node_capacity(_known(shape)), Address(self._host, 0)
        machine.require_memory(capacity)
        enter = self._held.enter_async_context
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
        size, rounds = (
            whole_number(size, "size", 2, max(RANKS)),
            whole_number(rounds, "rounds", 1, MAX_ROUNDS),
        )
        self._ranks = await self._held.enter_async_context(
            ranks.spawned(range(size // 2), size, rounds, self._trust)
        )
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        with socket.create_server((self._host, 0), family=family) as probe:
            port: int = probe.getsockname()[1]
        await self._ranks.start(str(Address(self._host, port)), PATIENCE)
        return port

    async def finish(self) -> None:
        """Wait for the ranks, which may have seen wrong bytes."""
        if self._ranks:
            await self._ranks.joined()
            await self._ranks.times()

    async def release(self) -> None:
        try:
            await self._held.aclose()
        finally:
            self._blocks = self._ranks = None
            gc.collect()

    def _holding(self, blocks: list[int]) -> Blocks:
        if not self._blocks or len(blocks) > self._blocks.pool.blocks:
            raise BenchError("those blocks are not allocated")
        return self._blocks


def _known(fields: list[Any]) -> Shape:
    block_nbytes, blocks, moved = fields
    if (shape := Shape(tuple(block_nbytes), blocks, moved)) not in _SHAPES:
        raise BenchError("no workload has that shape")
    return shape
