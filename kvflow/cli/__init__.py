"""The `kvflow` command.

A subcommand is one module, listed in `_COMMANDS` and imported only when it is chosen. Its docstring is its
description, and it defines `add_arguments(parser)` and `run(args)`, which fails by raising a
KVFlowError. An async `run` is run on uvloop.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from kvflow import KVFlowError, __version__

__all__ = ["main"]

_COMMANDS = {
    "demo": "Move a KV cache between two processes",
    "bench": "Measure kvflow on this host, or between two",
    "doctor": "Say what works here, and what to change",
    "qualify": "Try every path of an Ascend machine, and report",
    "proxy": "Route requests to prefill and decode workers",
    "registry": "Run a registry, where engines and stores meet",
    "store": "Run a store node",
}
_ENCRYPT = (
    "on: TCP that leaves this host; off: only if the other end asks; always: loopback too, and no rdma or "
    "hixl (default: KVFLOW_ENCRYPT, or on)"
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    args = _parse(sys.argv[1:] if argv is None else argv)
    if args.encrypt:
        os.environ["KVFLOW_ENCRYPT"] = args.encrypt  # The command's other processes follow it too.
    try:
        if coroutine := args.run(args):
            import uvloop  # Only now, since `harness/` must import where there is only NumPy.

            uvloop.run(coroutine)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Exiting flushes it again.
        return 128 + signal.SIGPIPE
    except KVFlowError as error:
        print(f"kvflow {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "kvflow",
        description="Move an LLM's KV cache between processes and hosts.",
        epilog="`kvflow COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"kvflow {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name in argv[:1]:
            module = importlib.import_module(f".{name}", __name__)
            command.description = module.__doc__
            command.set_defaults(command=name, run=module.run)
            module.add_arguments(command)
            command.add_argument("--encrypt", type=str.lower, choices=["on", "off", "always"], help=_ENCRYPT)
            # Its own parser, so that a mistyped option is answered with the options that it has.
            return command.parse_args(argv[1:])
    parser.parse_args(argv)  # Gives the help or the version, or says what is wrong.
    parser.error("the command comes first")
