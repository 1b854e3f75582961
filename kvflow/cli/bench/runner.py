"""A run: it starts the two ends, finds the paths that work, and takes each step on each."""

import argparse
import json
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import kvflow
from kvflow.cli import machine
from kvflow.cli.bench.ends import Initiator, Target
from kvflow.cli.bench.remote import RemoteTarget
from kvflow.cli.bench.report import Report, Result
from kvflow.cli.bench.workloads import PROBE, WORKLOADS, Path, Step, measure, steps
from kvflow.cli.harness.errors import MeasurementError, NoPathError
from kvflow.cli.harness.process import Process
from kvflow.cli.harness.sizes import FULL, SMOKE
from kvflow.control.address import Address

TRANSPORTS = "tcp", "local", "shared", "rdma"
_ROUNDS = 3
_WAIT = 10
_PROCESS_NBYTES = 100_000_000  # Python, NumPy and the engines


def run(args: argparse.Namespace) -> None:
    sizes = SMOKE if args.quick else FULL
    chosen = [step for step in steps(sizes) if step.workload in (args.workloads or WORKLOADS)]
    nbytes = _PROCESS_NBYTES + max(step.geometry.pool_nbytes if step.geometry else 0 for step in chosen)
    machine.require_memory(nbytes if args.peer else 2 * nbytes)
    wait, rounds = args.wait or _WAIT, args.rounds or min(sizes.rounds, _ROUNDS)
    # Alone, a new secret keeps the host's other users out.
    trust = {"insecure": args.insecure} if args.peer else {"secret": secrets.token_hex()}

    with (
        Process(Initiator, args.device, trust) as initiator,
        Process(RemoteTarget, args.peer, trust, wait)
        if args.peer
        else Process(Target, args.device, trust) as target,
    ):
        ours, theirs = (end.call("hello", kvflow.__version__) for end in (initiator, target))
        target.call("require", nbytes)
        address = args.peer or target.call("listen", Address("127.0.0.1", 0))
        report = Report(ours, theirs if args.peer else None, args.quick, rounds)
        tcp = Path("tcp", initiator, target, address, bool(args.peer), trust, rounds, wait)

        plan: list[tuple[Path, Step]] = []
        if moving := [step for step in chosen if step.geometry]:
            for path in (tcp._replace(name=name) for name in args.transports or TRANSPORTS):
                with _attempt(path, report, path.name, required=bool(args.transports)):
                    _probe(path, on_host=ours["device"] == theirs["device"] == "cpu")
                    plan += [(path, step) for step in moving]
        plan += [(tcp, step) for step in chosen if not step.geometry]

        for number, (path, step) in enumerate(plan, 1):
            print(
                f"[{number}/{len(plan)}] {path.name} {step.workload} {step.detail}".strip(), file=sys.stderr
            )
            if step.workload not in report.skipped:
                with _attempt(path, report, step.workload, required=bool(args.workloads or not args.peer)):
                    report.results += [
                        Result(path.name, step.workload, *case) for case in measure(path, step)
                    ]
    print(json.dumps(asdict(report), indent=2) if args.json else report.table())


def _probe(path: Path, *, on_host: bool) -> None:
    """Raise `NoPathError` unless blocks cross both ways."""
    if path.name == "shared" and not on_host:
        raise NoPathError("it is for host memory")
    try:
        measure(path._replace(rounds=1), Step("probe", "", PROBE))
    except (kvflow.DeviceError, kvflow.InvalidArgumentError, kvflow.CapacityError) as error:
        raise NoPathError(str(error)) from error


@contextmanager
def _attempt(path: Path, report: Report, what: str, *, required: bool) -> Iterator[None]:
    """Skip what cannot run between these ends, unless it is `required`. Then free what the ends hold."""
    try:
        yield
    except NoPathError as error:
        if required:
            raise MeasurementError(f"cannot measure {what}: {error}") from error
        report.skipped[what] = str(error)
    path.initiator.call("release")
    path.target.call("release")
