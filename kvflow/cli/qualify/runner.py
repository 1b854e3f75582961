"""A run: it tries each path, whatever became of the one before, and prints the report."""

import argparse
import sys
from contextlib import suppress

from kvflow import KVFlowError
from kvflow.cli.doctor import hixl
from kvflow.cli.harness.errors import MeasurementError, NoPathError
from kvflow.cli.qualify.paths import PATHS
from kvflow.cli.qualify.report import Report, Result
from kvflow.cli.qualify.rig import Rig


def run(args: argparse.Namespace) -> None:
    rig, names = Rig(args), args.paths or list(PATHS)
    try:
        rig.trial(expandable=PATHS[names[0]].expandable and not args.peer)
        report = Report(rig.ours, rig.theirs, bool(args.peer), rig.sizes.paged, args.quick)
        for number, name in enumerate(names, 1):
            print(f"[{number}/{len(names)}] {name}", file=sys.stderr)
            report.results.append(_try(rig, name, args))
        print(report.text(), flush=True)
        if args.peer:
            with suppress(KVFlowError), rig.deadline():
                rig.dismiss_listener()
    finally:
        rig.stop()
    if failed := report.paths("FAILED"):
        raise MeasurementError(f"these paths should work, and do not: {', '.join(failed)}")


def _try(rig: Rig, name: str, args: argparse.Namespace) -> Result:
    path, result = PATHS[name], Result(name)
    try:
        if path.expandable and args.peer:
            raise NoPathError("only a run alone tries it; here each end keeps its PYTORCH_NPU_ALLOC_CONF")
        for whose, end in ("this end", rig.ours), ("the other end", rig.theirs):
            if why := end["lacks"].get(name):
                raise NoPathError(f"{whose} lacks it: {why}")
        trial = rig.trial(expandable=path.expandable)
        with rig.deadline(args.timeout):
            trial.run(path, result)
    except KVFlowError as error:
        result.verdict = "skipped" if isinstance(error, NoPathError) and not args.paths else "FAILED"
        result.notes.append(str(error))
    try:
        with rig.deadline():
            result.notes += rig.release()
    except KVFlowError as error:
        rig.stop()
        if result.verdict != "FAILED":
            result.verdict = "FAILED"
            result.notes.append(f"while letting go of the memory: {error}")
    if name == "hixl" and result.verdict == "FAILED":
        result.notes += hixl.advice(" ".join(result.notes))
    return result
