"""The builds that the Makefile beside this file makes. Tests that need one share its objects."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import require

ROOT = Path(__file__).parents[2]
# Between them they show both compilers' warnings, and those that only the optimiser finds.
COMPILERS = {"address": "clang++", "thread": "g++", "aarch64": "aarch64-linux-gnu-g++"}
# Older sanitizer runtimes cannot start under newer kernels' address randomisation.
FIXED_ADDRESSES = ["setarch", "--addr-no-randomize"]


def build(name, *goals):
    """Bring the goals up to date, and give their directory."""
    require(shutil.which(COMPILERS[name]), f"{COMPILERS[name]} is not installed")
    built = ROOT / "build" / "native" / name
    built.mkdir(parents=True, exist_ok=True)
    make = [
        "nice",
        "make",
        "--silent",
        f"--jobs={len(os.sched_getaffinity(0))}",
        "-f",
        "tests/native/Makefile",
    ]
    settings = [f"BUILD={name}", f"CXX={COMPILERS[name]}", f"PYTHON={sys.executable}"]
    with (built / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        done = subprocess.run([*make, *settings, *goals], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return built
