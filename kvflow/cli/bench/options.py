"""Reads the options of `kvflow bench`, which `kvflow qualify` shares."""

import argparse
import math
from collections.abc import Callable, Sequence

from kvflow import InvalidArgumentError
from kvflow._util.text import words_of
from kvflow.cli.bench.workloads import MAX_ROUNDS
from kvflow.control.address import Address, parse_address

_PORT = 26600


def add_roles(parser: argparse.ArgumentParser, *, listening: str) -> None:
    role = parser.add_mutually_exclusive_group()
    role.add_argument(
        "--listen",
        type=_address,
        nargs="?",
        const=Address("0.0.0.0", _PORT),
        metavar="HOST[:PORT]",
        help=f"{listening} (given alone: %(const)s)",
    )
    role.add_argument("--peer", type=_address, metavar="HOST[:PORT]", help="measure against that listener")
    parser.add_argument(
        "--insecure", action="store_true", help="with no secret, trust other hosts and other users"
    )


def refuse_at_listener(args: argparse.Namespace, *flags: str) -> None:
    for flag in flags:
        if getattr(args, flag):
            raise InvalidArgumentError(f"--{flag} is for the end that has --peer, not for --listen")


def _address(text: str) -> Address:
    try:
        return parse_address(f":{text}" if text.isdecimal() else text, default_port=_PORT)
    except InvalidArgumentError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def some_of(known: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = words_of(text.lower()) or [text]
        for name in chosen:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not among {', '.join(known)}")
        return [name for name in known if name in chosen]

    return parse


def rounds(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= MAX_ROUNDS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_ROUNDS}")
    return int(text)


def seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
