"""How many cores this process may use: its affinity, and the quotas of its cgroups."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from .cgroups import THIS_PROCESS, cgroups


def allowed_cores() -> int:
    """Those that it may run on, whatever its quota."""
    return len(os.sched_getaffinity(0))


def usable_cores(process: Path = THIS_PROCESS) -> int:
    """A part of a core counts as one."""
    return min([allowed_cores(), *map(math.ceil, _quotas(process))])


def _quotas(process: Path) -> Iterator[float]:
    for folder in cgroups("cpu", process):
        # There is no such file without the controller, and "max" or -1 without a quota.
        with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
            if (quota := _quota_of(folder)) > 0:
                yield quota


def _quota_of(folder: Path) -> float:
    if (folder / "cpu.max").exists():
        quota, period = (folder / "cpu.max").read_text().split()
    else:
        quota, period = ((folder / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period"))
    return int(quota) / int(period)
