"""Move a KV cache between two processes and check every byte.

A decode process links to a prefill process, pulls blocks shaped like DeepSeek-R1's and pushes others back.
Then the two switch roles.
"""

from __future__ import annotations

import argparse
import asyncio
import multiprocessing
import os
import random
import signal
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import numpy as np
import uvloop
from numpy.typing import NDArray

import kvflow

# DeepSeek-R1 caches a latent and a rope vector for each token. NumPy has no bfloat16; uint16 stands in.
_LAYERS = 61
_BLOCK_TOKENS = 128
_DIMS = (512, 64)
_BLOCK_NBYTES = _LAYERS * _BLOCK_TOKENS * sum(_DIMS) * 2
_POOL_FACTOR = 2  # spare blocks, so that those that move are scattered
_ROUNDS = 3


class _DemoError(kvflow.KVFlowError):
    """Wrong bytes arrived, or the other process is gone."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--blocks",
        type=_block_count,
        default=16,
        help=f"blocks in a transfer, {_BLOCK_NBYTES / 1e6:.0f} MB each (default: %(default)s)",
    )
    parser.add_argument("--transport", choices=["local", "tcp"], help="use only this one (default: the best)")


def _block_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    needed = 2 * _POOL_FACTOR * int(text) * _BLOCK_NBYTES
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise argparse.ArgumentTypeError(
            f"{text} blocks need {needed / 1e9:.1f} GB of memory, and this host has {installed / 1e9:.1f} GB"
        )
    return int(text)


async def run(args: argparse.Namespace) -> int:
    print(
        f"DeepSeek-R1's KV cache: {_LAYERS} layers, {_BLOCK_TOKENS} tokens to a block. Each transfer moves "
        f"{args.blocks * _BLOCK_TOKENS} tokens;\nrates are the median of {_ROUNDS}.\n",
        flush=True,
    )
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    decode = context.Process(target=_decode_main, args=(theirs, args), daemon=True)
    with theirs:
        decode.start()
    with ours:
        async with _engine("prefill", args) as engine:
            try:
                side = _Side("prefill", engine, ours, args.blocks)
                await side.serve()
                await side.drive()
            except BaseException:
                decode.kill()  # or it would report this process's failure as its own
                raise
    decode.join()
    if decode.exitcode:
        raise _DemoError(f"the decode process exited with status {decode.exitcode}")
    print("\nEvery byte arrived intact.")
    return 0


def _decode_main(pipe: Connection, args: argparse.Namespace) -> None:
    async def decode() -> None:
        async with _engine("decode", args) as engine:
            side = _Side("decode", engine, pipe, args.blocks)
            await side.drive()
            print("\nThe roles switch.", flush=True)
            await side.serve()

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C, and ends this process
    try:
        uvloop.run(decode())
    except kvflow.KVFlowError as error:
        sys.exit(f"kvflow demo: decode: {error}")


def _engine(name: str, args: argparse.Namespace) -> kvflow.Engine:
    return kvflow.Engine(name, transports=[args.transport] if args.transport else None)


class _Side:
    """One process's part. The pipe carries addresses and cues; only kvflow carries the cache."""

    def __init__(self, name: str, engine: kvflow.Engine, pipe: Connection, blocks: int) -> None:
        self._name, self._engine, self._pipe, self._blocks = name, engine, pipe, blocks
        self._pool = _Pool(_POOL_FACTOR * blocks)
        self._cache = engine.register_cache("kv", self._pool.layers, axes="block token head dim", access="rw")

    async def serve(self) -> None:
        """Listen, and fill or check blocks on cue until the other process has unlinked."""
        await self._engine.listen("127.0.0.1:0")
        print(f"{self._name} (pid {os.getpid()}) listens on {self._engine.address}", flush=True)
        self._tell(self._engine.address)
        actions = {"fill": self._pool.fill, "check": self._pool.check}
        while cue := await self._hear():
            action, blocks, seed = cue
            actions[action](blocks, seed)
            self._tell("done")
        await self._engine.stop_listening()

    async def drive(self) -> None:
        """Link to the other process, pull from it, push to it and unlink."""
        peer = await self._engine.link(await self._hear())
        remote = await peer.cache("kv")
        print(f"{self._name} (pid {os.getpid()}) links to {peer.name}", flush=True)
        ours, theirs = (random.sample(range(_POOL_FACTOR * self._blocks), self._blocks) for _ in range(2))

        pulls = []
        for seed in _seeds():
            await self._cue("fill", theirs, seed)
            pulls.append(await self._engine.pull_blocks(remote, self._cache, theirs, ours))
            self._pool.check(ours, seed)
        _report(f"pull  {peer.name} -> {self._name}", pulls)

        pushes = []
        for seed in _seeds():
            self._pool.fill(ours, seed)
            pushes.append(await self._engine.push_blocks(self._cache, remote, ours, theirs))
            await self._cue("check", theirs, seed)
        _report(f"push  {self._name} -> {peer.name}", pushes)

        await self._engine.unlink(peer)
        self._tell(None)

    async def _cue(self, action: str, blocks: list[int], seed: int) -> None:
        self._tell((action, blocks, seed))
        await self._hear()

    def _tell(self, value: object) -> None:
        try:
            self._pipe.send(value)
        except ConnectionError as error:
            raise _DemoError("the other process ended early") from error

    async def _hear(self) -> Any:
        loop, fd, readable = asyncio.get_running_loop(), self._pipe.fileno(), asyncio.Event()
        loop.add_reader(fd, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(fd)
        os.set_blocking(fd, True)  # uvloop makes whatever it watches non-blocking
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError) as error:
            raise _DemoError("the other process ended early") from error


class _Pool:
    """A paged cache whose blocks can be filled from a seed, and checked against it."""

    def __init__(self, blocks: int) -> None:
        stacks = [
            np.asarray(kvflow.empty((_LAYERS, blocks, _BLOCK_TOKENS, 1, dim), np.uint16)) for dim in _DIMS
        ]
        self.layers = list(zip(*stacks, strict=True))

    def fill(self, blocks: list[int], seed: int) -> None:
        for _, _, words, expected in self._pattern(blocks, seed):
            words[:] = expected

    def check(self, blocks: list[int], seed: int) -> None:
        for layer, block, words, expected in self._pattern(blocks, seed):
            if not np.array_equal(words, expected):
                raise _DemoError(
                    f"wrong bytes arrived in block {block} of layer {layer}; this is a bug in kvflow"
                )

    def _pattern(
        self, blocks: list[int], seed: int
    ) -> Iterator[tuple[int, int, NDArray[np.uint64], NDArray[np.uint64]]]:
        """Each piece, and words that depend on the seed, tensor, place in `blocks` and offset."""
        rng = np.random.default_rng(seed)
        ramp = rng.integers(1 << 64, size=_BLOCK_TOKENS * max(_DIMS) // 4, dtype=np.uint64)
        for layer, tensors in enumerate(self.layers):
            for tensor in tensors:
                salts = rng.integers(1 << 64, size=len(blocks), dtype=np.uint64)
                for block, salt in zip(blocks, salts, strict=True):
                    words = tensor[block].reshape(-1).view(np.uint64)
                    yield layer, block, words, ramp[: words.size] + salt


def _seeds() -> list[int]:
    return [random.getrandbits(63) for _ in range(_ROUNDS)]


def _report(what: str, transfers: list[kvflow.Transfer]) -> None:
    last = transfers[-1]
    rate = median(transfer.nbytes / transfer.seconds for transfer in transfers)
    print(
        f"  {what}  {last.nbytes / 1e6:.0f} MB over {last.transport}  {rate / 1e9:5.1f} GB/s  checked",
        flush=True,
    )
