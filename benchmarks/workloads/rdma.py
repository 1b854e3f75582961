"""What holds on any RDMA device: the work that a transfer gives it, and what that costs to build."""

import os
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.environment import PACKAGE
from benchmarks.pair import linked
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from kvflow.cli.harness.errors import MeasurementError

_NATIVE = PACKAGE.parent / "kvflow" / "_native"
_SOURCES = [
    Path(__file__).with_name("requests.cpp"),
    *(_NATIVE / name for name in ("backends/rdma/chain.cpp", "core/cursor.cpp", "core/plan.cpp")),
]


def requests(_: Row, sizes: Sizes) -> Cases:
    """Builds the work requests of `paged` and `small`, with a registration for each tensor and no device."""
    with TemporaryDirectory() as directory:
        program, compiler = Path(directory, "requests"), shlex.split(os.environ.get("CXX", "c++"))
        try:
            subprocess.run(
                [*compiler, "-std=c++17", "-O2", f"-I{_NATIVE}", "-o", program, *_SOURCES], check=True
            )
            for case, geometry in ("paged", sizes.paged), ("small", sizes.small):
                arguments = map(str, (geometry.blocks, geometry.moved, *geometry.block_nbytes))
                yield case, {"ns_per_piece": float(subprocess.check_output([program, *arguments]))}
        except (OSError, subprocess.CalledProcessError) as error:
            raise MeasurementError(str(error)) from error


def doorbells(row: Row, sizes: Sizes) -> Cases:
    """Counts one `paged` and one `small` pull. A cold start is a doorbell that found its queue empty."""
    for case, geometry in ("paged", sizes.paged), ("small", sizes.small):
        # Soft-RoCE does not register the whole of the usual pool.
        with linked(row, replace(geometry, blocks=3 * geometry.moved)) as pair:
            before = pair.initiator.call("stats")
            pair.round("pull")
            after = pair.initiator.call("stats")
        counts = {
            name: after[f"rdma_{name}"] - before[f"rdma_{name}"]
            for name in ("requests", "doorbells", "cold_starts")
        }
        yield (
            case,
            {
                "pieces": len(geometry.block_nbytes) * geometry.moved,
                **counts,
                "most_slots": after["rdma_most_slots"],
            },
        )
