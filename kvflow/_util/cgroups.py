"""Finds the cgroups whose limits bind this process."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

THIS_PROCESS = Path("/proc/self")


def cgroups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of the process's own, in both versions, and of their ancestors. Without /proc, none."""
    with contextlib.suppress(OSError, ValueError):
        yield from _mounted(controller, process)


def _mounted(controller: str, process: Path) -> Iterator[Path]:
    own = {}
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        if " - cgroup" not in line:
            continue
        fields = line.split(" ")
        root, mounted_at, kind, options = *map(_unescaped, fields[3:5]), fields[-3], fields[-1].split(",")
        if kind in own and (kind == "cgroup2" or controller in options):
            # A container often has its own cgroup mounted as the root.
            inside = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            yield from (Path(mounted_at, each) for each in (inside, *inside.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), field)
