"""Builds the C++ core without Python, and runs the programs beside this file."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import require

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "kvflow" / "_native"
FLAGS = ["-std=c++17", "-g1", "-pthread", "-Wall", "-Wextra", "-Werror", f"-I{NATIVE}"]
ADDRESS = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"]
# The sanitizer does not model the fences around the witness table, and says so.
THREAD = ["-O0", "-fsanitize=thread", "-Wno-tsan"]
# Older sanitizer runtimes cannot start under newer kernels' address randomisation.
FIXED_ADDRESSES = ["setarch", "--addr-no-randomize"]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.heavy
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("compiler", "flags", "launcher"),
    [
        pytest.param("g++", ADDRESS, FIXED_ADDRESSES, id="address"),
        pytest.param("g++", THREAD, FIXED_ADDRESSES, id="thread"),
        pytest.param(
            "aarch64-linux-gnu-g++",
            ["-O2", "-static"],
            ["qemu-aarch64"],
            id="aarch64",
        ),
    ],
)
def test_native_core(tmp_path, compiler, flags, launcher):
    for program in [compiler, *launcher[:1]]:
        require(shutil.which(program), f"{program} is not installed")

    def build(source):
        built = tmp_path / f"{source.parent.name}-{source.stem}.o"
        run("nice", compiler, *FLAGS, *flags, "-c", source, "-o", built)
        return built

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as builders:
        objects = list(builders.map(build, [*NATIVE.glob("*/*.cpp"), *HERE.glob("*.cpp")]))
    run(compiler, *FLAGS, *flags, *objects, "-o", tmp_path / "native")
    assert run(*launcher, tmp_path / "native") == "passed\n"
