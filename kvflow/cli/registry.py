"""Run a registry, where engines and stores find each other.

It prints its URL and runs until SIGTERM. Members must prove the secret in KVFLOW_SECRET. With none, it serves
only its own OS user.
"""

import argparse
import asyncio
from collections.abc import Callable

from kvflow.cli import serving
from kvflow.registry import Registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen",
        metavar="HOST:PORT",
        default="127.0.0.1:26500",
        help="port 0 picks a free one (default: %(default)s)",
    )
    parser.add_argument("--insecure", action="store_true", help=serving.INSECURE_HELP)
    serving.add_arguments(parser)


async def run(args: argparse.Namespace) -> int:
    with serving.observed(args, args.listen) as announce:
        await serving.until_terminated(_serve(args, announce))
    return 0


async def _serve(args: argparse.Namespace, announce: Callable[[str], None]) -> None:
    async with Registry(args.listen, insecure=args.insecure) as registry:
        announce(registry.url)
        await asyncio.Event().wait()
