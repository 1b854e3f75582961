"""What this host is, and whether it has the memory for a run."""

import os
import platform
import re
from pathlib import Path
from typing import Any

import kvflow
from kvflow._util.cores import usable_cores
from kvflow._util.free_memory import FreeMemory
from kvflow.cli.harness.gpu import Gpu
from kvflow.memory.shared import installed_nbytes


def describe(device: str) -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M)
    return {
        "host": platform.node(),
        "processor": model[1] if model else platform.machine(),
        "architecture": platform.machine(),
        "cpus": usable_cores(),
        "memory_nbytes": installed_nbytes(),
        "load": os.getloadavg()[0],
        "kernel": platform.release(),
        "python": platform.python_version(),
        "kvflow": kvflow.__version__,
        "device": device,
        "gpu": Gpu(device).name if device.startswith("cuda") else None,
    }


def require_memory(nbytes: int, advice: str = "use --quick, or fewer --workloads") -> None:
    if nbytes > (available := FreeMemory().free_nbytes()):
        raise kvflow.CapacityError(
            f"this needs {nbytes / 1e9:.2f} GB of memory, and {platform.node()} has {available / 1e9:.2f} GB "
            f"available; {advice}"
        )
