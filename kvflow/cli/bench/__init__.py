"""Measure kvflow on this host, or between two.

Alone, it starts both ends. Between hosts, run it with --listen on one and --peer on the other, with
the same KVFLOW_SECRET. Every byte that moves is checked.
"""

import argparse
from collections.abc import Coroutine

from kvflow.cli.bench import listener, options, runner
from kvflow.cli.bench.runner import TRANSPORTS
from kvflow.cli.bench.workloads import WORKLOADS
from kvflow.cli.harness.mirror import DEVICES, parse_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_roles(parser, listening="serve one peer after another until SIGTERM or Ctrl-C")
    parser.add_argument(
        "--device",
        type=parse_device,
        default="cpu",
        help=f"where this end's blocks lie: {DEVICES} (default: cpu)",
    )
    add = parser.add_argument_group("what to measure (not with --listen)").add_argument
    add(
        "--workloads", type=options.some_of(WORKLOADS), metavar="A,B", help=f"of {', '.join(WORKLOADS)} (all)"
    )
    add(
        "--transports",
        type=options.some_of(TRANSPORTS),
        metavar="A,B",
        help=f"of {', '.join(TRANSPORTS)} (all that work); shared is local on kvflow.empty memory",
    )
    add(
        "--rounds",
        type=options.rounds,
        metavar="N",
        help="timed rounds of each case, after one to warm up (3)",
    )
    add("--quick", action="store_true", help="tiny sizes, to see that everything works")
    add(
        "--wait", type=options.seconds, metavar="SECONDS", help="for the listener to be reached and free (10)"
    )
    add("--json", action="store_true", help="print JSON in place of the table")


def run(args: argparse.Namespace) -> Coroutine[None, None, None] | None:
    if not args.listen:
        runner.run(args)
        return None
    options.refuse_at_listener(args, "workloads", "transports", "rounds", "quick", "wait", "json")
    return listener.run(args)
