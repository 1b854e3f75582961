"""Run a registry, where engines and stores find each other.

It prints its URL and runs until SIGTERM. Members must prove the secret in KVFLOW_SECRET.
"""

import argparse
import asyncio
import signal

from kvflow.cli import serving
from kvflow.registry import Registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen",
        metavar="HOST:PORT",
        default="127.0.0.1:26500",
        help="port 0 picks a free one (default: %(default)s)",
    )
    parser.add_argument("--insecure", action="store_true", help="listen beyond loopback with no secret")
    serving.add_arguments(parser)


async def run(args: argparse.Namespace) -> int:
    stopped = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
    with serving.observed(args, args.listen) as announce:
        async with Registry(args.listen, insecure=args.insecure) as registry:
            announce(registry.url)
            await stopped.wait()
    return 0
