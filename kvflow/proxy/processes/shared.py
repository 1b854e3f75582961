"""The memory that a proxy's processes share."""

import mmap
import os

from ..._native import PrefixTable, SharedCounters

MAX_WORKERS = 4096
# Counters come in slots of this many. The first slot is the proxy's own, and each worker has another.
SLOT_SIZE = 1024
IN_FLIGHT, BODY_NBYTES, CALLBACK_NBYTES, DRAINING = range(4)

_TABLE_NBYTES = 16 << 20
_ROW_SIZE = (1 + MAX_WORKERS) * SLOT_SIZE
_ROW_NBYTES = 8 * _ROW_SIZE  # Only the pages that are used take memory.


def new_file(processes: int) -> int:
    fd = os.memfd_create("kvflow-proxy")
    os.ftruncate(fd, _TABLE_NBYTES + processes * _ROW_NBYTES)
    return fd


class Shared:
    """With no `fd`, it is this process's alone."""

    def __init__(self, processes: int = 1, index: int = 0, fd: int = -1) -> None:
        self._rows = mmap.mmap(fd, processes * _ROW_NBYTES, offset=0 if fd < 0 else _TABLE_NBYTES)
        self.counters = SharedCounters(memoryview(self._rows).cast("q", (processes, _ROW_SIZE)), index)
        # Populated now, or the first long prompts would each wait for thousands of page faults.
        table = mmap.mmap(fd, _TABLE_NBYTES, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.prefixes = PrefixTable(memoryview(table).cast("Q"))

    def clear(self, index: int) -> None:
        """Take away what a process that has died had counted."""
        self._rows.madvise(mmap.MADV_REMOVE, index * _ROW_NBYTES, _ROW_NBYTES)
