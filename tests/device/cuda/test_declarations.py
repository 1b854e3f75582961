"""Our declarations of libcuda agree with the headers of CUDA 12 and 13, and both assemble the kernel."""

import re
import subprocess
import sys

import pytest
from support import declarations, standin, wheels

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]  # may download the wheels
OURS = standin.KERNEL.parent
PTX = OURS / "kernel.ptx.inc"


def fetched(project, version, *names):
    """The first of those files, from NVIDIA's wheel. Its licence does not let us keep a copy here."""
    folder = wheels.unpacked(project, version, lambda path: path.rpartition("/")[2].startswith(names))
    return next(folder.rglob(names[0]))


def as_of(version, include):
    """For each call, the version of it that `cuGetProcAddress` gives when it is asked for `version`."""
    newest = {}
    for name, since in re.findall(r"\*PFN_(\w+)_v(\d+)\)", (include / "cudaTypedefs.h").read_text()):
        if newest.get(name, 0) < int(since) <= version:
            newest[name] = int(since)
    return newest


@pytest.mark.parametrize(
    "wheel", [("nvidia-cuda-runtime-cu12", "12.9.79"), ("nvidia-cuda-runtime", "13.5.76")], ids=["12", "13"]
)
def test_every_constant_field_and_function_matches(wheel):
    include = fetched(*wheel, "cudaTypedefs.h", "cuda.h").parent

    def complaints(header):
        types = as_of(int(re.search(r"kVersion = (\d+)", header)[1]), include)
        return declarations.complaints(
            header,
            "cudaTypedefs.h",
            flags=[f"-I{include}"],
            deep=True,
            opaque=[f"CU{name}_st" for name in ("ctx", "stream", "event", "mod", "func")],
            their_function=lambda name: f"PFN_{name}_v{types[name]}{{}}",
            extra="SAME_CALL((ours::GetProcAddress*)0, PFN_cuGetProcAddress_v12000{})",
        )

    header = (OURS / "driver.h").read_text()
    assert complaints(header) == ""
    for right, wrong in [
        ("kRelaxedCapture = 2", "kRelaxedCapture = 1"),
        ("reserved[64]", "reserved[32]"),
        ("// location.id", "// flags"),
        ("int(uint64_t*, size_t*, uint64_t)", "int(uint64_t*, unsigned*, uint64_t)"),
        ("void**, int, uint64_t, int*)", "void**, int, uint64_t)"),
    ]:
        assert "static assertion failed" in complaints(header.replace(right, wrong)), wrong


@pytest.mark.parametrize(
    ("wheel", "targets"),
    [
        (("nvidia-cuda-nvcc-cu12", "12.9.86"), [70, 90]),
        (("nvidia-cuda-nvcc", "13.5.79.post1"), [75, 90, 120]),
    ],
    ids=["12", "13"],
)
def test_the_ptx_assembles_and_a_block_fits_an_sm(wheel, targets, tmp_path):
    (source := tmp_path / "kernel.ptx").write_text(re.search(r'(?s)R"ptx\((.*)\)ptx"', PTX.read_text())[1])
    for target in targets:
        command = [
            fetched(*wheel, "ptxas"),
            "-v",
            f"-arch=sm_{target}",
            source,
            "-o",
            tmp_path / "kernel.cubin",
        ]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert int(re.search(r"Used (\d+) registers", done.stderr)[1]) <= 64
        assert " 0 bytes stack frame" in done.stderr


def test_the_ptx_is_what_its_source_compiles_to():
    project, version = re.search(
        r"(nvidia-cuda-nvrtc\S+)==(\S+)", (standin.ROOT / "Makefile").read_text()
    ).groups()
    nvrtc = fetched(project, version, "libnvrtc.so.12", "libnvrtc-builtins.so")
    made = subprocess.check_output([sys.executable, standin.ROOT / "tools" / "make_ptx.py", nvrtc], text=True)
    assert made == PTX.read_text(), "run `make ptx`"
