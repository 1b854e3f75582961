"""How many cores this process may use: its affinity, and the quotas of its cgroups."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path


def usable_cores(process: Path = Path("/proc/self")) -> int:
    """A part of a core counts as one."""
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _quotas(process))])


def _quotas(process: Path) -> Iterator[float]:
    with contextlib.suppress(OSError, ValueError):
        for folder in _cgroups(process):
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


def _cgroups(process: Path) -> Iterator[Path]:
    """The process's own in both versions, and their ancestors, whose quotas bind it too."""
    own = {}
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        if " - cgroup" not in line:
            continue
        fields = line.split(" ")
        root, mounted_at, kind, options = *map(_unescaped, fields[3:5]), fields[-3], fields[-1].split(",")
        if kind in own and (kind == "cgroup2" or "cpu" in options):
            # A container often has its own cgroup mounted as the root.
            inside = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            yield from (Path(mounted_at, each) for each in (inside, *inside.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), field)
