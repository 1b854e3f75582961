"""Builds a target, seeds it, and fuzzes it for some CPU time. All that it makes goes into `build/`."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from native.builds import FIXED_ADDRESSES, ROOT, build

NATIVE, PYTHON = ("frames", "plans", "segments", "slices"), ("messages", "texts")
PACKAGES = ROOT / "build" / "fuzz" / "packages"
# The time limit is for hangs. It is in wall time, so it leaves room for a busy machine.
FLAGS = ["-max_len=2048", "-timeout=300", "-rss_limit_mb=3072", "-print_final_stats=1"]


class Result(NamedTuple):
    seconds: float
    executions: int
    seeded_edges: int
    edges: int


def program(target):
    if target in NATIVE:
        return [*FIXED_ADDRESSES, build("address", "fuzzers") / f"fuzz-{target}"]
    if not (PACKAGES / "atheris").exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", PACKAGES]
        subprocess.run([*install, "atheris>=3"], check=True)
    paths = f"PYTHONPATH={PACKAGES}:{ROOT / 'tests'}"
    return ["env", paths, sys.executable, "-m", "fuzz.python_target", target]


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def fuzz(target, seconds, directory, *flags):
    """`directory` keeps the corpus for the next run, the log, and any input that fails."""
    command, corpus, log = program(target), directory / "corpus", directory / "log"
    corpus.mkdir(parents=True, exist_ok=True)
    subprocess.run([*command, f"--seeds={corpus}"], check=True)
    command = ["nice", *command, *FLAGS, *flags, f"-artifact_prefix={directory}/", corpus]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as fuzzer:
        started, spent = None, 0.0
        while fuzzer.poll() is None and spent < seconds:
            if started is not None:
                spent = cpu_seconds(fuzzer.pid) - started
            elif b"INITED" in log.read_bytes():
                started = cpu_seconds(fuzzer.pid)
            time.sleep(0.2)
        fuzzer.send_signal(signal.SIGUSR1)
    said = log.read_text(errors="replace")
    assert fuzzer.returncode == 0, f"{said[-8000:]}\n{target} failed; the log is {log}"
    edges = list(map(int, re.findall(r" cov: (\d+)", said.partition("INITED")[2])))
    return Result(spent, int(re.search(r"executed_units: (\d+)", said)[1]), edges[0], edges[-1])
