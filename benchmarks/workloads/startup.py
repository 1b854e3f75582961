"""What comes before the first transfer: importing kvflow, and linking."""

import subprocess
import sys
from dataclasses import replace
from statistics import median

from benchmarks.environment import PACKAGE, caching_bytecode
from benchmarks.method.sizes import KIB
from benchmarks.pair import linked
from benchmarks.results import Cases, MeasurementError
from benchmarks.rows import Row
from benchmarks.sizes import Sizes

# Naming the engine counts whatever a lazy import would put off.
_IMPORT = """
import time, numpy
start = time.perf_counter()
import kvflow
kvflow.Engine
print(time.perf_counter() - start)
"""


def importing(_: Row, sizes: Sizes) -> Cases:
    command, environment = [sys.executable, "-c", _IMPORT], caching_bytecode()
    try:
        times = [
            float(subprocess.check_output(command, cwd=PACKAGE.parent, env=environment)) * 1e3
            for _ in range(2 * sizes.rounds + 1)
        ][1:]
    except subprocess.CalledProcessError as error:
        raise MeasurementError(str(error)) from error
    yield "beyond NumPy", {"ms": median(times), "min": min(times), "max": max(times)}


def link(row: Row, sizes: Sizes) -> Cases:
    with linked(replace(row, driver="kvflow_crowd"), replace(sizes.ping(4 * KIB), moved=1)) as pair:
        times = [pair.round("pull", ("from_new_peers",)).samples[0] * 1e3 for _ in range(8 * sizes.rounds)]
    yield "a new engine", {"ms": median(times), "max": max(times)}
