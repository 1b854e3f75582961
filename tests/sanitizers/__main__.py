"""Run the engine's suites under sanitizers. Other arguments go to pytest, in place of those suites."""

import argparse
import sys

from .runner import RUNTIMES, run
from .suites import arguments_for

SIDE_BY_SIDE = ["--numprocesses=3", "--dist=worksteal"]

parser = argparse.ArgumentParser(prog="python -m sanitizers", description=__doc__, allow_abbrev=False)
parser.add_argument("--only", choices=RUNTIMES, help="one build; `address` includes undefined behaviour")
parser.add_argument("--brief", action="store_true", help="the part of the suites that CI runs")
options, chosen = parser.parse_known_args()

failed = False
for name in [options.only] if options.only else RUNTIMES:
    code, reports = run(name, chosen or [*SIDE_BY_SIDE, *arguments_for(name, brief=options.brief)])
    print(*reports, f"{name}: pytest exited with {code}, and {len(reports)} processes reported", sep="\n")
    failed |= bool(code or reports)
sys.exit(failed)
