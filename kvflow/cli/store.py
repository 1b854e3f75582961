"""Run a store node until SIGTERM.

It holds values for every namespace. Beyond loopback it needs KVFLOW_SECRET, or --insecure.
"""

import argparse
import asyncio
from collections.abc import Callable

import kvflow
from kvflow.cli import serving


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--capacity", required=True, help="memory for values, such as 8GiB")
    parser.add_argument(
        "--registry", required=True, metavar="URL", help="tcp://host:port or etcd://host:port"
    )
    parser.add_argument("--listen", default="127.0.0.1:0", metavar="HOST:PORT", help="default: %(default)s")
    parser.add_argument("--advertise", metavar="HOST[:PORT]", help="the address that members link to")
    parser.add_argument("--insecure", action="store_true", help="listen beyond loopback with no secret")
    serving.add_arguments(parser)


async def run(args: argparse.Namespace) -> int:
    with serving.observed(args, args.listen) as announce:
        await serving.until_terminated(_serve(args, announce))
    return 0


async def _serve(args: argparse.Namespace, announce: Callable[[str], None]) -> None:
    engine = kvflow.Engine(
        listen=args.listen, advertise=args.advertise, insecure=args.insecure, registry=args.registry
    )
    store = kvflow.Store(engine, capacity=args.capacity)
    async with engine, store:
        if "keys" not in store.stats():
            raise kvflow.InvalidArgumentError("a node needs a capacity above 0")
        announce(f"Store node with {args.capacity} at {engine.address}")
        await asyncio.Event().wait()
