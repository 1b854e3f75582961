"""Measure kvflow on this host, or between two.

Alone, it starts both ends. Between hosts, run it with --listen on one and --peer on the other, with
the same KVFLOW_SECRET. Every byte that moves is checked.
"""

import argparse
import math
import re
from collections.abc import Callable, Coroutine, Sequence

from kvflow import InvalidArgumentError
from kvflow._util.text import words_of
from kvflow.cli.bench import listener, runner
from kvflow.cli.bench.runner import TRANSPORTS
from kvflow.cli.bench.workloads import MAX_ROUNDS, WORKLOADS
from kvflow.control.address import Address, parse_address

_PORT = 26600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    role = parser.add_mutually_exclusive_group()
    role.add_argument(
        "--listen",
        type=_address,
        nargs="?",
        const=Address("0.0.0.0", _PORT),
        metavar="HOST[:PORT]",
        help="serve one peer after another until SIGTERM or Ctrl-C (given alone: %(const)s)",
    )
    role.add_argument("--peer", type=_address, metavar="HOST[:PORT]", help="measure against that listener")
    parser.add_argument(
        "--insecure", action="store_true", help="with no secret, trust other hosts and other users"
    )
    parser.add_argument(
        "--device", type=_device, default="cpu", help="where this end's blocks lie: cpu (default) or npu:N"
    )
    add = parser.add_argument_group("what to measure (not with --listen)").add_argument
    add("--workloads", type=_some_of(WORKLOADS), metavar="A,B", help=f"of {', '.join(WORKLOADS)} (all)")
    add(
        "--transports",
        type=_some_of(TRANSPORTS),
        metavar="A,B",
        help=f"of {', '.join(TRANSPORTS)} (all that work); shared is local on kvflow.empty memory",
    )
    add("--rounds", type=_rounds, metavar="N", help="timed rounds of each case, after one to warm up (3)")
    add("--quick", action="store_true", help="tiny sizes, to see that everything works")
    add("--wait", type=_seconds, metavar="SECONDS", help="for the listener to be reached and free (10)")
    add("--json", action="store_true", help="print JSON in place of the table")


def run(args: argparse.Namespace) -> Coroutine[None, None, None] | None:
    if not args.listen:
        runner.run(args)
        return None
    for flag in "workloads", "transports", "rounds", "quick", "wait", "json":
        if getattr(args, flag):
            raise InvalidArgumentError(f"--{flag} is for the end that has --peer, not for --listen")
    return listener.run(args)


def _address(text: str) -> Address:
    try:
        return parse_address(f":{text}" if text.isdecimal() else text, default_port=_PORT)
    except InvalidArgumentError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|npu(:[0-9]+)?", text := text.strip().lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is neither cpu nor npu:N")
    return "npu:0" if text == "npu" else text


def _some_of(known: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = words_of(text.lower()) or [text]
        for name in chosen:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not among {', '.join(known)}")
        return [name for name in known if name in chosen]

    return parse


def _rounds(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= MAX_ROUNDS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_ROUNDS}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
