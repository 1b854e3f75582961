"""How much memory this process may still commit before the kernel would kill it."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from ..errors import CapacityError
from .cgroups import THIS_PROCESS, cgroups

# For the process to go on with, and for another that allocates at the same moment.
_SPARE_NBYTES = 32 << 20
_BYTES_PER_PAGE_TABLE_BYTE = 512


class FreeMemory:
    def __init__(self, process: Path = THIS_PROCESS) -> None:
        self._meminfo = process.parent / "meminfo"
        self._cgroups = list(cgroups("memory", process))

    def check(self, nbytes: int, committed: int = 0) -> None:
        """Raise CapacityError unless the rest of an allocation fits."""
        rest = nbytes - committed
        needed = rest + rest // _BYTES_PER_PAGE_TABLE_BYTE + min(nbytes, _SPARE_NBYTES)
        for free, limit in self._limits():
            if needed > free:
                raise CapacityError(
                    f"cannot allocate {nbytes:,} bytes: {limit}, of which {max(free + committed, 0):,} are "
                    "free; ask for less, or give the process more memory"
                )

    def free_nbytes(self) -> int:
        return min((free for free, _ in self._limits()), default=sys.maxsize)

    def _limits(self) -> Iterator[tuple[int, str]]:
        """What is free under each limit, and what that limit is."""
        with contextlib.suppress(OSError, KeyError):
            kib = _counters(self._meminfo)
            yield (kib["MemAvailable"] + kib["SwapFree"]) << 10, f"this host has {kib['MemTotal'] << 10:,}"
        for folder in self._cgroups:
            # There are no such files without the controller, and the limit is "max" if there is none.
            with contextlib.suppress(OSError, KeyError, ValueError):
                limit, used = _limit_and_use(folder)
                yield limit - used, f"the memory limit of cgroup {folder} is {limit:,}"


def _limit_and_use(folder: Path) -> tuple[int, int]:
    """What the kernel would reclaim does not count as used. Shared memory is not on its lists of files."""
    if (folder / "memory.max").exists():
        limit, used = (int((folder / f"memory.{name}").read_text()) for name in ("max", "current"))
        stat = _counters(folder / "memory.stat")
        return limit, used - stat["active_file"] - stat["inactive_file"] - stat.get("slab_reclaimable", 0)
    used, stat = int((folder / "memory.usage_in_bytes").read_text()), _counters(folder / "memory.stat")
    # This limit includes those of the ancestors that a container does not see.
    return stat["hierarchical_memory_limit"], used - stat["total_active_file"] - stat["total_inactive_file"]


def _counters(path: Path) -> dict[str, int]:
    rows = map(str.split, path.read_text().splitlines())
    return {name.removesuffix(":"): int(value) for name, value, *_ in rows}
