"""Move a KV cache between two processes and check every byte.

A decode process links to a prefill process, pulls blocks shaped like DeepSeek-R1's and pushes others back.
Then the two switch roles.
"""

import argparse

import kvflow
from kvflow.cli.harness.engine import EngineWorker
from kvflow.cli.harness.mirror import DEVICES, parse_device
from kvflow.cli.harness.pair import Pair
from kvflow.cli.harness.pool import BlockPool
from kvflow.cli.harness.process import Process
from kvflow.cli.harness.sizes import MLA_BLOCK_TOKENS, MLA_LAYER, MLA_LAYERS, Geometry
from kvflow.cli.harness.timing import rate
from kvflow.cli.machine import require_memory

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
    parser.add_argument(
        "--device", type=parse_device, default="cpu", help=f"where both caches lie: {DEVICES} (default: cpu)"
    )


def _block_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    try:
        require_memory(2 * _POOL_FACTOR * int(text) * _BLOCK_NBYTES, "use fewer")
    except kvflow.CapacityError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return int(text)


def run(args: argparse.Namespace) -> None:
    where = "" if args.device == "cpu" else f" Both caches are on {args.device}."
    print(
        f"DeepSeek-R1's KV cache: {MLA_LAYERS} layers, {MLA_BLOCK_TOKENS} tokens to a block. "
        f"Each transfer moves {args.blocks * MLA_BLOCK_TOKENS} tokens;\n"
        f"rates are the median of {_ROUNDS}.{where}\n",
        flush=True,
    )
    geometry = Geometry(MLA_LAYER * MLA_LAYERS, _POOL_FACTOR * args.blocks, args.blocks)
    with (
        Process(_Side.started, "prefill", geometry, args.transport, args.device) as prefill,
        Process(_Side.started, "decode", geometry, args.transport, args.device) as decode,
    ):
        pair = Pair(geometry, decode, prefill)
        _pull_and_push(pair, "decode", "prefill")
        print("\nThe roles switch.", flush=True)
        pair.initiator, pair.target = prefill, decode
        _pull_and_push(pair, "prefill", "decode")
    print("\nEvery byte arrived intact.")


def _pull_and_push(pair: Pair, initiator: str, target: str) -> None:
    address = pair.target.call("listen")
    print(f"{target} (pid {pair.target.pid}) listens on {address}", flush=True)
    transport = pair.initiator.call("link", address)
    print(f"{initiator} (pid {pair.initiator.pid}) links to {target}", flush=True)
    for op, way in ("pull", f"{target} -> {initiator}"), ("push", f"{initiator} -> {target}"):
        timings = pair.rounds(_ROUNDS, op)
        moved = f"{timings[0].nbytes / 1e6:.0f} MB over {transport}"
        print(f"  {op}  {way}  {moved}  {rate(timings)['gb_s']:5.1f} GB/s  checked", flush=True)
    pair.initiator.call("unlink")


class _Side(EngineWorker):
    @classmethod
    async def started(cls, name: str, geometry: Geometry, transport: str | None, device: str) -> "_Side":
        side = cls(BlockPool(kvflow.empty(geometry.pool_nbytes, "uint8"), geometry))
        engine = await kvflow.Engine(name, transports=[transport] if transport else None).start()
        side.register(engine, device)
        return side

    async def listen(self) -> str | None:
        await self.engine.listen("127.0.0.1:0")
        return self.engine.address

    async def link(self, address: str) -> str:
        self._peer = await self.engine.link(address)
        await self.use_peer(self._peer, self._peer.transport)
        return self.transport

    async def unlink(self) -> None:
        await self.engine.unlink(self._peer)
