"""Move a KV cache between two processes and check every byte.

A decode process links to a prefill process, pulls blocks shaped like DeepSeek-R1's and pushes others back.
Then the two switch roles.
"""

from __future__ import annotations

import argparse
import os
import random
from statistics import median

import numpy as np

import kvflow
from kvflow.cli.bench.child import Channel, child
from kvflow.cli.bench.errors import explained
from kvflow.cli.bench.machine import available_memory
from kvflow.cli.bench.method.pool import Pool
from kvflow.cli.bench.method.sizes import MLA_BLOCK_TOKENS, MLA_LAYER, MLA_LAYERS, Shape

_BLOCK_NBYTES = MLA_LAYERS * sum(MLA_LAYER)
_POOL_FACTOR = 2  # spare blocks, so that those that move are scattered
_ROUNDS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--blocks",
        type=_block_count,
        default=16,
        help=f"blocks in a transfer, {_BLOCK_NBYTES / 1e6:.0f} MB each (default: %(default)s)",
    )
    parser.add_argument(
        "--transport", type=str.lower, choices=["local", "tcp"], help="use only this one (default: the best)"
    )


def _block_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    needed = 2 * _POOL_FACTOR * int(text) * _BLOCK_NBYTES
    if needed > (available := available_memory()):
        raise argparse.ArgumentTypeError(
            f"{text} blocks need {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB are available"
        )
    return int(text)


async def run(args: argparse.Namespace) -> int:
    print(
        f"DeepSeek-R1's KV cache: {MLA_LAYERS} layers, {MLA_BLOCK_TOKENS} tokens to a block. "
        f"Each transfer moves {args.blocks * MLA_BLOCK_TOKENS} tokens;\nrates are the median of {_ROUNDS}.\n",
        flush=True,
    )
    with explained():
        async with _engine("prefill", args) as engine, child(_decode, args) as decode:
            side = _Side("prefill", engine, decode, args.blocks)
            await side.serve()
            await side.drive()
            await decode.hear()
    print("\nEvery byte arrived intact.")
    return 0


async def _decode(prefill: Channel, args: argparse.Namespace) -> None:
    async with _engine("decode", args) as engine:
        side = _Side("decode", engine, prefill, args.blocks)
        await side.drive()
        print("\nThe roles switch.", flush=True)
        await side.serve()


def _engine(name: str, args: argparse.Namespace) -> kvflow.Engine:
    return kvflow.Engine(name, transports=[args.transport] if args.transport else None)


class _Side:
    """One process's part. The channel carries addresses and cues; only kvflow carries the cache."""

    def __init__(self, name: str, engine: kvflow.Engine, other: Channel, blocks: int) -> None:
        self._name, self._engine, self._other, self._blocks = name, engine, other, blocks
        shape = Shape(MLA_LAYER * MLA_LAYERS, _POOL_FACTOR * blocks, blocks)
        self._pool = Pool(kvflow.empty(shape.pool_nbytes, np.uint8), shape)
        # NumPy has no bfloat16; uint16 stands in.
        tensors = [
            tensor.view(np.uint16).reshape(shape.blocks, MLA_BLOCK_TOKENS, 1, -1)
            for tensor in self._pool.tensors
        ]
        layers = list(zip(tensors[::2], tensors[1::2], strict=True))
        self._cache = engine.register_cache("kv", layers, axes="block token head dim", access="rw")

    async def serve(self) -> None:
        """Listen, and fill or check blocks on cue until the other process has unlinked."""
        await self._engine.listen("127.0.0.1:0")
        print(f"{self._name} (pid {os.getpid()}) listens on {self._engine.address}", flush=True)
        await self._other.tell(self._engine.address)
        actions = {"fill": self._pool.fill, "check": self._pool.verify}
        while cue := await self._other.hear():
            action, blocks, seed = cue
            actions[action](blocks, seed)
            await self._other.tell("done")
        await self._engine.stop_listening()

    async def drive(self) -> None:
        """Link to the other process, pull from it, push to it and unlink."""
        peer = await self._engine.link(await self._other.hear())
        remote = await peer.cache("kv")
        print(f"{self._name} (pid {os.getpid()}) links to {peer.name}", flush=True)
        ours, theirs = (random.sample(range(_POOL_FACTOR * self._blocks), self._blocks) for _ in range(2))

        pulls = []
        for seed in _seeds():
            await self._cue("fill", theirs, seed)
            pulls.append(await self._engine.pull_blocks(remote, self._cache, theirs, ours))
            self._pool.verify(ours, seed)
        _report(f"pull  {peer.name} -> {self._name}", pulls)

        pushes = []
        for seed in _seeds():
            self._pool.fill(ours, seed)
            pushes.append(await self._engine.push_blocks(self._cache, remote, ours, theirs))
            await self._cue("check", theirs, seed)
        _report(f"push  {self._name} -> {peer.name}", pushes)

        await self._engine.unlink(peer)
        await self._other.tell(None)

    async def _cue(self, action: str, blocks: list[int], seed: int) -> None:
        await self._other.tell((action, blocks, seed))
        await self._other.hear()


def _seeds() -> list[int]:
    return [random.getrandbits(63) for _ in range(_ROUNDS)]


def _report(what: str, transfers: list[kvflow.Transfer]) -> None:
    last = transfers[-1]
    rate = median(transfer.nbytes / transfer.seconds for transfer in transfers)
    print(
        f"  {what}  {last.nbytes / 1e6:.0f} MB over {last.transport}  {rate / 1e9:5.1f} GB/s  checked",
        flush=True,
    )
