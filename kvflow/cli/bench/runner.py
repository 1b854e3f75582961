"""The end that measures: it finds the paths that work, and takes each step on each."""

import argparse
import gc
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import replace

import kvflow
from kvflow.cli.bench import listener, machine
from kvflow.cli.bench.blocks import check_device
from kvflow.cli.bench.child import child
from kvflow.cli.bench.choices import TRANSPORTS, WORKLOADS
from kvflow.cli.bench.conversation import PATIENCE, Remote, Trust
from kvflow.cli.bench.errors import BenchError, UnavailableError
from kvflow.cli.bench.method.sizes import FULL, SMOKE
from kvflow.cli.bench.pair import Path
from kvflow.cli.bench.progress import progress
from kvflow.cli.bench.report import Report, Result
from kvflow.cli.bench.workloads import Step, probe, steps
from kvflow.control.address import Address, parse_address

_ROUNDS = 3
_WAIT = 10
_PROCESS_NBYTES = 100_000_000  # Python, NumPy and the engines


async def run(args: argparse.Namespace) -> None:
    sizes = SMOKE if args.quick else FULL
    chosen = [step for step in steps(sizes) if step.workload in (args.workloads or WORKLOADS)]
    nbytes = _PROCESS_NBYTES + max(step.shape.pool_nbytes if step.shape else 0 for step in chosen)
    machine.require_memory(nbytes if args.peer else 2 * nbytes)
    check_device(args.device)
    wait, rounds = args.wait or _WAIT, args.rounds or min(sizes.rounds, _ROUNDS)

    async with (
        _listener(args) as (address, trust),
        kvflow.Engine(transports=["tcp"], timeout=PATIENCE, **trust) as engine,
    ):
        remote = Remote(engine, await engine.link(address, timeout=wait))
        theirs = await remote.greet(wait)
        await remote.call("require", nbytes)
        report = Report(machine.describe(args.device), theirs if args.peer else None, args.quick, rounds)
        tcp = Path("tcp", address, remote, trust, args.device, rounds, wait)

        paths = []
        if any(step.shape for step in chosen):
            for name in args.transports or TRANSPORTS:
                with _skippable(report, name, required=bool(args.transports)):
                    if name == "shared" and {args.device, theirs["device"]} != {"cpu"}:
                        raise UnavailableError("it is for host memory")
                    await probe(replace(tcp, name=name, rounds=1))
                    paths.append(replace(tcp, name=name))
        plan = [(path, step) for path in paths for step in chosen if step.shape]
        plan += [(tcp, step) for step in chosen if not step.shape]
        await _measure(plan, report, may_skip=bool(args.peer and not args.workloads))
    print(report.json() if args.json else report.table())


async def _measure(plan: list[tuple[Path, Step]], report: Report, *, may_skip: bool) -> None:
    with closing(
        progress([f"{path.name} {step.workload} {step.detail}".strip() for path, step in plan])
    ) as bar:
        for _, (path, step) in zip(bar, plan, strict=True):
            if step.workload not in report.skipped:
                with _skippable(report, step.workload, required=not may_skip):
                    cases = await step.measure(path)
                    report.results += [Result(path.name, step.workload, *case) for case in cases.items()]
                await path.remote.call("release", meanwhile=gc.collect)


@asynccontextmanager
async def _listener(args: argparse.Namespace) -> AsyncIterator[tuple[Address, Trust]]:
    if args.peer:
        yield args.peer, Trust(secret=None, insecure=args.insecure)
        return
    trust = Trust(secret=secrets.token_hex(), insecure=False)  # keeps the host's other users out
    async with child(listener.run_as_child, trust, args.device) as other:
        yield parse_address(await other.hear()), trust


@contextmanager
def _skippable(report: Report, what: str, *, required: bool) -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        if required:
            raise BenchError(f"cannot measure {what}: {error}") from error
        report.skipped[what] = str(error)
