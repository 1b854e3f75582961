"""Builds the C++ core without Python, and runs the programs beside this file."""

import shutil
import subprocess

import pytest
from support import require

from .builds import FIXED_ADDRESSES, build

LAUNCHERS = {"address": FIXED_ADDRESSES, "thread": FIXED_ADDRESSES, "aarch64": ["qemu-aarch64"]}


@pytest.mark.heavy
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", LAUNCHERS)
def test_native_core(name):
    launcher = LAUNCHERS[name]
    require(shutil.which(launcher[0]), f"{launcher[0]} is not installed")
    done = subprocess.run([*launcher, build(name, "tests") / "tests-native"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr
