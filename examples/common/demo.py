"""The command line of the examples that serve until Ctrl-C."""

import argparse
import contextlib
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

from .stack import Server


def run(serve: Callable[..., None], parser: argparse.ArgumentParser) -> None:
    """`serve` is given `port`, `logs`, and the options that `parser` has already."""
    parser.add_argument("--port", type=int, default=0, help="the proxy's (default: a free one)")
    parser.add_argument("--logs", type=Path, help="a directory (default: a new temporary one)")
    args = parser.parse_args()
    args.logs = args.logs or Path(tempfile.mkdtemp(prefix="kvflow-stack-"))
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        serve(**vars(args))


def show(prefill: Server, decode: Server, proxy: Server) -> None:
    for name, server in ("prefill", prefill), ("decode", decode), ("proxy", proxy):
        print(f"{name}: {server.url} (pid {server.pid})")
    question = '{"model": "model", "prompt": "The capital of France is", "max_tokens": 8}'
    curl = f"curl -H 'Content-Type: application/json' {proxy.url}/v1/completions -d '{question}'"
    print(f"Try: {curl}", flush=True)
    signal.pause()
