"""Fuzz targets one after another, or replay an input that failed."""

import argparse
import subprocess
import sys

from .runner import NATIVE, PYTHON, ROOT, fuzz, program

TARGETS = (*NATIVE, *PYTHON)

parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
parser.add_argument("targets", nargs="*", help=f"some of {', '.join(TARGETS)}; by default all")
parser.add_argument("--seconds", type=float, default=600, help="of CPU time for each target")
parser.add_argument("--replay", metavar="FILE", help="run this one input, and fuzz nothing")
arguments = parser.parse_args()
if unknown := set(arguments.targets) - set(TARGETS):
    parser.error(f"there is no target {min(unknown)!r}")
if arguments.replay and len(arguments.targets) != 1:
    parser.error("--replay needs the one target that the input is for")

for target in arguments.targets or TARGETS:
    if arguments.replay:
        sys.exit(subprocess.run([*program(target), arguments.replay]).returncode)
    seconds, executions, _, edges = fuzz(target, arguments.seconds, ROOT / "build" / "fuzz" / target)
    print(f"{target}: {executions:,} inputs in {seconds:.0f} s of CPU time, over {edges:,} edges", flush=True)
