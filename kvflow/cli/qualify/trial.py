"""Tries one path between two ends, and judges it."""

from dataclasses import astuple
from statistics import median
from typing import NamedTuple

from kvflow.cli.harness.errors import MeasurementError, NoPathError
from kvflow.cli.harness.pair import OPS, Pair
from kvflow.cli.harness.process import Process
from kvflow.cli.harness.sizes import Geometry
from kvflow.cli.harness.timing import rate
from kvflow.cli.qualify.ends import Evidence
from kvflow.cli.qualify.paths import Path
from kvflow.cli.qualify.report import Result
from kvflow.control.address import Address

# When a pull is cancelled, as a part of its usual time. The first that interrupts it ends the search.
_CANCEL_AT = 0.5, 0.25, 0.1, 0


class Trial(NamedTuple):
    """All that a path needs. The processes hold the classes of `ends.py`, or the target a `RemoteTarget`."""

    initiator: Process
    target: Process
    address: Address  # The target's.
    remote: bool
    geometry: Geometry
    rounds: int
    wait: float

    def run(self, path: Path, result: Result) -> None:
        """Fills in `result`. Raises NoPathError if the path does not apply, and another error if it fails."""
        fields, initiator = astuple(self.geometry), self.initiator
        initiator.call("hold", fields, path.transports or ["tcp"])
        if not path.transports:
            result.speeds = initiator.call("copies", self.geometry, self.rounds)
            return _judge(path, result, [initiator.call("evidence")])
        if path.expandable and not initiator.call("has_expandable_segments"):
            raise NoPathError("torch_npu makes no expandable segments here")
        self.target.call("hold", fields, path.memory)
        linked_over = initiator.call("dial", self.address, self.wait)
        if self.remote and path.carriers == ("local",) and linked_over != "local":
            raise NoPathError("it is for two ends on one host")

        pair = Pair(self.geometry, initiator, self.target)
        # An earlier path's bytes may still lie in a staging buffer, and must not pass for this one's.
        pair.rng.seed()
        pulls, pushes = (pair.rounds(self.rounds, op) for op in OPS)
        result.speeds = [rate(pulls)["gb_s"], rate(pushes)["gb_s"]]
        _judge(path, result, pair.both("evidence"))
        result.cancelled = _cancel_a_pull(pair, median(pull.seconds for pull in pulls))
        pair.rounds(0, "pull")  # The path must outlive a cancellation.
        _judge(path, result, pair.both("evidence"))


def _cancel_a_pull(pair: Pair, usual: float) -> bool:
    for part in _CANCEL_AT:
        local, remote = pair.pick(), pair.pick()
        pair.target.call("fill", remote, pair.rng.getrandbits(63))  # So that a late write changes something.
        if pair.initiator.call("cancel_pull", local, remote, part * usual, usual):
            return True
    return False


def _judge(path: Path, result: Result, ends: list[Evidence]) -> None:
    result.carriers = ends[0]["carriers"]
    if others := [name for name in result.carriers if name not in path.carriers]:
        raise MeasurementError(f"it fell back to {' and '.join(others)}, where the bytes arrived intact")
    if path.direct and (nbytes := sum(end["packed_nbytes"] for end in ends)):
        raise MeasurementError(f"it fell back to host memory for {nbytes:,} bytes, which arrived intact")
