"""What the servers have in common: their log, and their port for metrics."""

import argparse
import contextlib
import logging
from collections.abc import Callable, Iterator

from kvflow import Metrics
from kvflow._log import make_safe
from kvflow.control.address import AddressLike, parse_address

_LEVELS = ["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--metrics-port",
        metavar="[HOST:]PORT",
        help="serve Prometheus metrics there, with no password; the host defaults to the server's own",
    )
    parser.add_argument(
        "--log-level", type=str.upper, choices=_LEVELS, default="WARNING", help="default: %(default)s"
    )


@contextlib.contextmanager
def observed(args: argparse.Namespace, listen: AddressLike) -> Iterator[Callable[[str], None]]:
    """Give a function that prints the server's first line, and after it the metrics' URL."""
    handler = logging.StreamHandler()
    handler.addFilter(make_safe)  # aiohttp's records quote the requests that it could not parse.
    logging.basicConfig(
        level=args.log_level, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler]
    )
    if (given := args.metrics_port) is None:
        yield lambda line: print(line, flush=True)
        return
    from kvflow.metrics.server import serving  # It imports prometheus_client.

    address = parse_address(given if ":" in given else (parse_address(listen).host, given))
    with serving(Metrics(), address) as url:
        yield lambda line: print(f"{line}\nMetrics at {url}", flush=True)
