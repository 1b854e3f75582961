"""What comes before the first transfer: importing kvflow, and linking."""

import subprocess
import sys
from dataclasses import replace
from statistics import median

from benchmarks.environment import PACKAGE, caching_bytecode
from benchmarks.pair import linked
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.sizes import KIB

# `import kvflow` puts nearly everything off until it is named, so the engine is timed too.
_IMPORT = """
import time, numpy
start = time.perf_counter()
import kvflow
imported = time.perf_counter()
import asyncio
with_asyncio = time.perf_counter()
kvflow.Engine
print(imported - start, time.perf_counter() - start, with_asyncio - imported)
"""
_IMPORT_CASES = "beyond NumPy", "up to the engine", "asyncio's share"


def importing(_: Row, sizes: Sizes) -> Cases:
    """In a fresh process that has imported NumPy, with bytecode cached."""
    command, environment = [sys.executable, "-c", _IMPORT], caching_bytecode()
    try:
        lines = [
            subprocess.check_output(command, cwd=PACKAGE.parent, env=environment).split()
            for _ in range(2 * sizes.rounds + 1)
        ][1:]
    except subprocess.CalledProcessError as error:
        raise MeasurementError(str(error)) from error
    for case, column in zip(_IMPORT_CASES, zip(*lines, strict=True), strict=True):
        times = [float(seconds) * 1e3 for seconds in column]
        yield case, {"ms": median(times), "min": min(times), "max": max(times)}


def link(row: Row, sizes: Sizes) -> Cases:
    """A started engine links to a listening one for the first time. A pull then proves the link."""
    with linked(replace(row, driver="kvflow_crowd"), replace(sizes.ping(4 * KIB), moved=1)) as pair:
        times = [pair.round("pull", ("from_new_peers",)).samples[0] * 1e3 for _ in range(8 * sizes.rounds)]
    yield "a new engine", {"ms": median(times), "max": max(times)}
