"""What the servers have in common: logging, the metrics port, and stopping on SIGTERM."""

import argparse
import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable, Coroutine, Iterator

from kvflow import Metrics
from kvflow._util.log import make_safe
from kvflow.control.address import AddressLike, parse_address

_Run = Callable[[argparse.Namespace], Coroutine[None, None, None]]

_LEVELS = ["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]
INSECURE_HELP = "with no secret, serve anyone: other hosts, and this host's other users"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--metrics-port",
        metavar="[HOST:]PORT",
        help="serve Prometheus metrics there, with no password; the host defaults to the server's own",
    )
    parser.add_argument(
        "--log-level", type=str.upper, choices=_LEVELS, default="WARNING", help="default: %(default)s"
    )


def set_up_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(make_safe)  # Other libraries' records may quote what a peer sent.
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])


@contextlib.contextmanager
def observed(
    args: argparse.Namespace, listen: AddressLike, why_not_ready: Callable[[], str | None] | None = None
) -> Iterator[Callable[[str], None]]:
    """Give a function that prints the server's first line, and after it the metrics' URL."""
    set_up_logging(args.log_level)
    if (given := args.metrics_port) is None:
        yield lambda line: print(line, flush=True)
        return
    from kvflow.metrics.server import serving  # It imports prometheus_client.

    address = parse_address(given if ":" in given else (parse_address(listen).host, given))
    with serving(Metrics(), address, why_not_ready) as url:
        yield lambda line: print(f"{line}\nMetrics at {url}", flush=True)


def until_terminated(run: _Run) -> _Run:
    """Decorates a command's `run`: SIGTERM cancels it, and is no error."""

    async def stoppable(args: argparse.Namespace) -> None:
        task = asyncio.create_task(run(args))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        try:
            await task
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise

    return stoppable
