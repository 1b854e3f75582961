"""What this host is, and how much memory it can spare."""

import os
import platform
import re
from pathlib import Path
from typing import Any

import kvflow
from kvflow._util.cgroups import THIS_PROCESS, cgroups
from kvflow._util.cores import usable_cores
from kvflow.memory.shared import installed_nbytes


def describe(device: str) -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.+)", _read(Path("/proc/cpuinfo")), re.M)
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
    }


def available_memory(process: Path = THIS_PROCESS) -> int:
    """What the kernel can give without swapping, or less if a cgroup says so."""
    free = re.search(r"^MemAvailable:\s*(\d+)", _read(Path("/proc/meminfo")), re.M)
    return min([int(free[1]) * 1024 if free else installed_nbytes(), *_cgroup_limits(process)])


def require_memory(nbytes: int) -> None:
    if nbytes > (available := available_memory()):
        raise kvflow.CapacityError(
            f"this needs {nbytes / 1e9:.2f} GB of memory, and {platform.node()} has {available / 1e9:.2f} GB "
            "available; use --quick, or fewer --workloads"
        )


def _cgroup_limits(process: Path) -> list[int]:
    names = "memory.max", "memory.limit_in_bytes"  # in version 2, and in version 1
    limits = (_read(folder / name) for folder in cgroups("memory", process) for name in names)
    return [int(text) for text in limits if text.isdecimal()]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
