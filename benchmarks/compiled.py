"""Builds the benchmark's C programs, once in an invocation."""

import os
import shlex
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from kvflow.cli.harness.errors import MeasurementError

_FLAGS = ["-O3", "-march=native", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-pthread"]


@cache
def _directory() -> TemporaryDirectory[str]:
    return TemporaryDirectory()


@cache
def compiled(source: Path, *libraries: str) -> str:
    program = Path(_directory().name, source.stem)
    try:
        subprocess.run(
            [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, "-o", program, source, *libraries], check=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        raise MeasurementError(f"cannot build {source.name}: {error}") from error
    return str(program)
