"""The `kvflow` command.

A subcommand is one module, listed in `_COMMANDS`. The first line of its docstring is its help, and it
defines `add_arguments(parser)` and `async run(args)`, which gives the exit status.
"""

import argparse
import inspect
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

import uvloop

from kvflow import KVFlowError
from kvflow.cli import bench, demo, doctor, proxy, registry, store

__all__ = ["main"]

_COMMANDS = {
    "demo": demo,
    "bench": bench,
    "doctor": doctor,
    "proxy": proxy,
    "registry": registry,
    "store": store,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand on uvloop and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    args = _parser(argv).parse_args(argv)
    try:
        status: int = uvloop.run(_COMMANDS[args.command].run(args))
    except KVFlowError as error:
        print(f"kvflow {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "kvflow", description="Move an LLM's KV cache between processes and hosts."
    )
    parser.add_argument("--version", action="version", version=f"kvflow {version('kvflow')}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, module in _COMMANDS.items():
        description = inspect.getdoc(module) or ""
        command = commands.add_parser(name, help=description.split("\n")[0], description=description)
        if name in argv[:1]:  # Only then, since it may import much to learn its defaults.
            module.add_arguments(command)
    return parser
