"""What this host is, and how much memory it can spare."""

import os
import platform
import re
from pathlib import Path
from typing import Any

import kvflow

_CGROUPS = Path("/sys/fs/cgroup")


def describe(device: str) -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.+)", _read(Path("/proc/cpuinfo")), re.M)
    return {
        "host": platform.node(),
        "processor": model[1] if model else platform.machine(),
        "architecture": platform.machine(),
        "cpus": len(os.sched_getaffinity(0)),
        "memory_nbytes": _installed(),
        "load": os.getloadavg()[0],
        "kernel": platform.release(),
        "python": platform.python_version(),
        "kvflow": kvflow.__version__,
        "device": device,
    }


def available_memory() -> int:
    """What the kernel can give without swapping, or less if a cgroup says so."""
    free = re.search(r"^MemAvailable:\s*(\d+)", _read(Path("/proc/meminfo")), re.M)
    return min([int(free[1]) * 1024 if free else _installed(), *_cgroup_limits()])


def require_memory(nbytes: int) -> None:
    if nbytes > (available := available_memory()):
        raise kvflow.CapacityError(
            f"this needs {nbytes / 1e9:.2f} GB of memory, and {platform.node()} has {available / 1e9:.2f} GB "
            "available; use --quick, or fewer --workloads"
        )


def _installed() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _cgroup_limits() -> list[int]:
    """Those of this process's cgroup and its ancestors, in either version of cgroups."""
    files = []
    for version_1, path in re.findall(r"^\d+:(memory)?:/(.*)", _read(Path("/proc/self/cgroup")), re.M):
        name = "memory.limit_in_bytes" if version_1 else "memory.max"
        files += [_CGROUPS / version_1 / group / name for group in (Path(path), *Path(path).parents)]
    return [int(text) for text in map(_read, files) if text.isdecimal()]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
