"""Builds and runs the C programs that show what the machine can do at best."""

import json
import os
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.results import Result
from benchmarks.rows import LIMITS

_SOURCES = {"paged": "throughput.c", "small": "throughput.c", "latency": "latency.c"}
_FLAGS = ["-O2", "-march=native", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-pthread"]


def measure(workload: str, rounds: int) -> Iterator[Result]:
    if workload not in _SOURCES:
        return
    source = Path(__file__).with_name(_SOURCES[workload])
    arguments = [] if workload == "latency" else [workload, str(rounds)]
    with TemporaryDirectory() as directory:
        program = Path(directory, source.stem)
        try:
            subprocess.run(
                [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, "-o", program, source], check=True
            )
            output = subprocess.check_output([program, *arguments])
        except (OSError, subprocess.CalledProcessError) as error:
            yield Result(LIMITS, workload, "FAILED", {"error": str(error)})
            return
    for figures in map(json.loads, output.splitlines()):
        yield Result(LIMITS, workload, figures.pop("case"), figures)
