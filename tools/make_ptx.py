"""Prints the CUDA kernel as PTX, in a C++ string. Its argument is the path of NVRTC's library."""

import ctypes
import re
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "kvflow/_native/device/cuda/kernel.h"
OPTIONS = [b"--gpu-architecture=compute_70", b"--std=c++17"]
# NVRTC stamps its own version, which an older driver would refuse. ptxas shows that this one is enough.
PTX_VERSION = "7.0"


def compiled(nvrtc: ctypes.CDLL) -> str:
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCE.read_bytes(), SOURCE.name.encode(), 0, None, None)

    def output(what: str) -> str:
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        getattr(nvrtc, f"nvrtcGet{what}")(program, text := ctypes.create_string_buffer(size.value))
        return text.value.decode()

    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)):
        sys.exit(output("ProgramLog"))
    return output("PTX")


if __name__ == "__main__":
    ptx = re.sub(r"(?s)\A.*?\.version \S+", f".version {PTX_VERSION}", compiled(ctypes.CDLL(sys.argv[1])))
    print(f'// Made from {SOURCE.name} by `make ptx`. Do not edit it.\nR"ptx(\n{ptx.strip()}\n)ptx"')
