"""Run a store node until SIGTERM, and then hand its values to the others.

It holds values for every namespace. It listens on the address that faces its registry, unless --listen says
otherwise. Beyond loopback it needs KVFLOW_SECRET, KVFLOW_SECRET_FILE or --insecure. On --metrics-port,
/health says whether it is ready.
"""

import argparse
import asyncio

import kvflow
from kvflow._util.sizes import nbytes_of
from kvflow.cli import serving
from kvflow.control.address import Address, parse_address
from kvflow.registry.routes import route_to_registry

_ROUTE_TIMEOUT = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--capacity", required=True, help="memory for values, such as 8GiB")
    parser.add_argument(
        "--disk", nargs="+", action="extend", metavar="PATH", help="folders that keep the values too"
    )
    parser.add_argument("--disk-capacity", default=0, metavar="SIZE", help="of all the folders, such as 2TiB")
    parser.add_argument("--disk-write-rate", metavar="SIZE", help="bytes a second; default: no bound")
    parser.add_argument(
        "--repair-rate",
        default="256MiB",
        metavar="SIZE",
        help="bytes a second, for remaking lost replicas; default: %(default)s",
    )
    parser.add_argument(
        "--drain-timeout",
        type=float,
        default=10,
        metavar="SECONDS",
        help="for handing values over on stopping; default: %(default)s",
    )
    parser.add_argument(
        "--registry", required=True, metavar="URL", help="tcp://host:port or etcd://host:port"
    )
    parser.add_argument(
        "--listen", metavar="HOST[:PORT]", help="default: the host that faces the registry, and a free port"
    )
    parser.add_argument("--advertise", metavar="HOST[:PORT]", help="the address that members link to")
    parser.add_argument("--insecure", action="store_true", help=serving.INSECURE_HELP)
    parser.add_argument("--workers", type=int, metavar="N", help="threads that copy; default: by the cores")
    serving.add_arguments(parser)


@serving.until_terminated
async def run(args: argparse.Namespace) -> None:
    listen = None if args.listen is None else parse_address(args.listen, default_port=0)
    if not nbytes_of(args.capacity, "--capacity"):
        raise kvflow.InvalidArgumentError("a node needs a capacity above 0")
    engine = kvflow.Engine(
        advertise=args.advertise, insecure=args.insecure, registry=args.registry, workers=args.workers
    )
    store = kvflow.Store(
        engine,
        capacity=args.capacity,
        disk=args.disk,
        disk_capacity=args.disk_capacity,
        disk_write_rate=args.disk_write_rate,
        repair_rate=args.repair_rate,
        drain_timeout=args.drain_timeout,
    )
    # Metrics have no password, so they leave loopback only when asked to.
    with serving.observed(args, listen or "127.0.0.1:0", store._why_not_ready) as announce:
        async with engine:
            listen = listen or Address((await route_to_registry(args.registry, _ROUTE_TIMEOUT)).source, 0)
            await engine.listen(listen)
            async with store:
                announce(f"Store node with {args.capacity} at {engine.address}")
                await asyncio.Event().wait()
