"""`--listen`: a `Target` that takes its commands from one peer at a time. `remote.py` has the protocol."""

import argparse
import logging
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import kvflow
from kvflow._util.log import child_log
from kvflow.cli.bench.ends import Target
from kvflow.cli.bench.remote import next_message
from kvflow.cli.harness.process import settle
from kvflow.cli.serving import until_terminated
from kvflow.control.address import Address

log = child_log("bench")

_COMMANDS = "hello", "require", "allocate", "fill", "verify", "cpu", "node", "group", "finish", "release"


@until_terminated
async def run(args: argparse.Namespace) -> None:
    await serve(Target(args.device, {"insecure": args.insecure}), args.listen, _COMMANDS)


async def serve(target: Target, address: Address, commands: Collection[str]) -> None:
    """Until the target is `finished`. `commands` are those of its methods that a peer may call."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    await target.listen(address)
    async with target.engine as engine:
        print(
            f"Listening. On the other host, run: kvflow {target.program} --peer {engine.address}", flush=True
        )
        while not target.finished:
            await _serve_one(engine, target, commands)


async def _serve_one(engine: kvflow.Engine, target: Target, commands: Collection[str]) -> None:
    peer = None
    try:
        peer, request = await engine.receive()
        log.info("serving %r", peer.name)
        message: tuple[kvflow.Peer, object] | None = peer, request
        while message:
            sender, request = message
            reply = await _answer(target, commands, request) if sender is peer else ["busy", peer.name]
            with suppress(kvflow.PeerLostError):
                await engine.send(sender, reply)
            message = await next_message(engine, peer)
    except kvflow.KVFlowError as error:
        log.info("%r", str(error))
    finally:
        await target.release()
    if peer:
        await engine.unlink(peer, force=True)
        log.info("done with %r", peer.name)


async def _answer(target: Target, commands: Collection[str], request: Any) -> list[object]:
    try:
        command, *arguments = request
        if command not in commands:
            raise ValueError(command)
        return ["ok", await settle(getattr(target, command)(*arguments))]
    except kvflow.KVFlowError as error:
        text = str(error)
    except Exception as error:  # no request may end the listener
        text = f"cannot do {request!r:.100}: {error!r:.200}"
    log.info("refused: %r", text)
    return ["error", text]
