"""Run a registry, where engines and stores find each other.

It prints its URL and runs until SIGTERM. Members must prove the secret in KVFLOW_SECRET or
KVFLOW_SECRET_FILE. With none, it serves only its own OS user.
"""

import argparse
import asyncio

from kvflow.cli import serving
from kvflow.control.address import parse_address
from kvflow.registry import Registry

_PORT = 26500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen",
        metavar="HOST[:PORT]",
        default=f"127.0.0.1:{_PORT}",
        help="port 0 picks a free one (default: %(default)s)",
    )
    parser.add_argument("--insecure", action="store_true", help=serving.INSECURE_HELP)
    serving.add_arguments(parser)


@serving.until_terminated
async def run(args: argparse.Namespace) -> None:
    listen = parse_address(args.listen, default_port=_PORT)
    with serving.observed(args, listen) as announce:
        async with Registry(listen, insecure=args.insecure) as registry:
            announce(registry.url)
            await asyncio.Event().wait()
