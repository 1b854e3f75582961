"""Run a fleet under constant load and constant faults, and check every byte. It needs no root."""

import argparse
import asyncio
import itertools
import multiprocessing.forkserver
import os
import sys
import traceback

from . import sandbox
from .paths import PATHS


def positive(text):
    if (number := int(text.replace(",", ""))) < 1:
        raise ValueError
    return number


def arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument(
        "--path", choices=PATHS, default="mixed", help="memory and transport (default: mixed)"
    )
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    parser.add_argument("--transfers", type=positive, default=10_000, help="at least (default: 10,000)")
    parser.add_argument("--faults", type=positive, default=12, help="at least (default: 12)")
    parser.add_argument("--rounds", type=positive, default=2, help="each ends with an audit (default: 2)")
    parser.add_argument("--loop", choices=["uvloop", "asyncio"], default="uvloop", help="(default: uvloop)")
    args = parser.parse_args()
    if args.path == "rdma" and "RDMA_VM" not in os.environ:
        parser.error("--path rdma runs only in the guest; put tests/backends/rdma/vm before this command")
    return args


async def supervise(args):
    from .findings import Finding
    from .run import Run

    run = Run(PATHS[args.path], args.seed)
    try:
        await run.finish(args.transfers, args.faults, args.rounds)
        verdict = "passed: no wrong byte, late write or read, hang, leak or growth"
    except Finding as finding:
        traceback.print_exception(finding)
        verdict = f"FAILED: {finding}"
    for group, counts in itertools.groupby(sorted(run.tally.items()), lambda item: item[0][0]):
        print(f"{group}: {'; '.join(f'{name} {count:,}' for (_, name), count in counts)}")
    print(verdict, flush=True)
    # After a finding, processes may be frozen or hung. They end with this one.
    os._exit(int(verdict.startswith("FAILED")))


def main():
    args = arguments()
    if not sandbox.inside():
        sys.exit(sandbox.rerun())
    # Imports are slow under emulation. So the outer process has few, and the members' run beside this one's.
    multiprocessing.set_forkserver_preload(
        [f"{__package__}.fleet", "kvflow.blocking", "kvflow.registry.server"]
    )
    multiprocessing.forkserver.ensure_running()
    from ..support import LOOPS

    asyncio.Runner(loop_factory=LOOPS[args.loop]).run(supervise(args))


if __name__ == "__main__":
    main()
