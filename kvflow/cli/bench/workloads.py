"""The steps of a run. Each allocates once, and gives the cases of one workload on one path."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import kvflow
from kvflow.cli.harness import workloads
from kvflow.cli.harness.engine import Rank
from kvflow.cli.harness.errors import NoPathError
from kvflow.cli.harness.pair import ONE_BY_ONE, OPS, Command, Pair, free_port
from kvflow.cli.harness.process import Process
from kvflow.cli.harness.sizes import KIB, PINGS, RANKS, Geometry, Sizes, size_label
from kvflow.cli.harness.timing import Timing, rate
from kvflow.cli.harness.worker import Request
from kvflow.cli.harness.workloads import Cases
from kvflow.control.address import Address

WORKLOADS = "paged", "small", "concurrent", "latency", "store", "sweep", "barrier"
MAX_ROUNDS = 1000
PROBE = Geometry((256 * KIB,), blocks=2, moved=1)  # too large to be sent inline with its request


class Path(NamedTuple):
    """One of --transports, and all that a step needs to use it. The ends hold the classes of `ends.py`."""

    name: str
    initiator: Process
    target: Process
    address: Address  # the target's
    remote: bool  # whether the target is a listener
    trust: dict[str, Any]  # `secret` and `insecure`
    rounds: int
    wait: float


class Step(NamedTuple):
    workload: str
    detail: str
    geometry: Geometry | None  # None if it moves no blocks, and so is the same on every path


class _Pair(Pair):
    def timed(self, op: str, requests: list[Request], command: Command = ONE_BY_ONE) -> Timing:
        """Adds the target's CPU time, which the initiator cannot read from another host."""
        before = self.target.call("cpu")
        timing = super().timed(op, requests, command)
        return replace(timing, cpu_seconds=timing.cpu_seconds + self.target.call("cpu") - before)


def steps(sizes: Sizes) -> list[Step]:
    return [
        Step("paged", "", sizes.paged),
        Step("small", "", sizes.small),
        Step("concurrent", "", sizes.concurrent),
        *(Step("latency", case, sizes.ping(nbytes)) for case, (_, nbytes) in PINGS.items()),
        Step("store", "", sizes.paged),
        *(Step("sweep", size_label(geometry.block_nbytes[0]), geometry) for geometry in sizes.sweep),
        *(Step("barrier", f"x{size}", None) for size in RANKS),
    ]


def measure(path: Path, step: Step) -> Cases:
    if not step.geometry:
        return _barrier(path, int(step.detail.removeprefix("x")))
    pair, fields = _Pair(step.geometry, path.initiator, path.target), astuple(step.geometry)
    transport, shared = ("local", True) if path.name == "shared" else (path.name, False)
    if step.workload == "store":
        port, node = path.target.call("node", fields, path.address.host)
        path.initiator.call("allocate", fields, shared)
        with _another_port():
            path.initiator.call(
                "join", f"tcp://{Address(path.address.host, port)}", node, transport, path.wait
            )
        return workloads.store(pair, path.rounds)
    pair.both("allocate", fields, shared)
    path.initiator.call("link", path.address, transport, path.wait)
    if step.workload == "latency":
        return [(step.detail, workloads.latency(pair, path.rounds, PINGS[step.detail][0]))]
    if step.workload == "concurrent":
        return [(op, workloads.concurrent(pair, path.rounds, op)) for op in OPS]
    return [(f"{op} {step.detail}".strip(), rate(pair.rounds(path.rounds, op))) for op in OPS]


def _barrier(path: Path, size: int) -> Cases:
    """A listener holds the first half of the ranks. The times are those of this host's."""
    with ExitStack() as stack:
        ours = range(size // 2 if path.remote else 0, size)
        ranks = [stack.enter_context(Process(Rank, rank, size, path.trust)) for rank in ours]
        for rank in ranks:
            rank.call("ready")
        port = path.target.call("group", size, path.rounds) if path.remote else free_port()
        for rank in ranks:
            rank.send("join", path.address.host, port, path.wait)
        with _another_port():
            for rank in ranks:
                rank.reply()
        yield from workloads.barrier(ranks, size, path.rounds)
        path.target.call("finish")


@contextmanager
def _another_port() -> Iterator[None]:
    try:
        yield
    except (kvflow.DeadlineError, kvflow.PeerLostError) as error:
        raise NoPathError(f"it needs another of the listener's ports to be open ({error})") from error
