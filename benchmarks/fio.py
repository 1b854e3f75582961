"""What the disk can do at best: direct reads of 1 MiB, by fio.

Its buffers are reused, and not checked.
"""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.conditions.stage import UnavailableError
from benchmarks.rows import Row
from kvflow.cli.harness.sizes import MIB, Geometry


def reads(row: Row, folder: Path, geometry: Geometry, count: int) -> Iterator[float]:
    """GB/s, for each of `count` parts of a file. A part is as large as what a store's round moves."""
    jobs = int(row.options.get("jobs", 1))
    share = max(1, geometry.moved_nbytes // jobs // MIB) * MIB
    _run(folder, f"--rw=write --size={count * jobs * share} --refill_buffers --end_fsync=1")
    for turn in range(count):
        where = f"--offset={turn * jobs * share} --offset_increment={share} --size={share} --numjobs={jobs}"
        yield _run(folder, f"{row.options['flags']} {where}")["read"]["bw_bytes"] / 1e9


def _run(folder: Path, flags: str) -> dict[str, dict[str, float]]:
    fixed = "--name=disk --filename=data --bs=1m --direct=1 --thread --group_reporting --output-format=json"
    try:
        done = subprocess.run(
            ["fio", *f"{fixed} {flags}".split()], cwd=folder, capture_output=True, text=True
        )
    except FileNotFoundError:
        raise UnavailableError("fio is not installed") from None
    if done.returncode:  # as where a container forbids io_uring, or the file system has no direct I/O
        raise UnavailableError(" ".join(done.stderr.split()))
    return json.loads(done.stdout)["jobs"][0]
