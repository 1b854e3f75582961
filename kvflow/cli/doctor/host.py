"""What decides this host's speed: huge pages and cores."""

import contextlib
import mmap
import os

import kvflow
from kvflow._util.cores import allowed_cores, usable_cores

from .finding import Finding
from .kernel import field, setting

_NBYTES = 8 << 20
_HUGE = "/sys/kernel/mm/transparent_hugepage"


def examine() -> list[Finding]:
    return [_huge_pages(), _cores()]


def _huge_pages() -> Finding:
    always, on_request, shared = _ordinary_is_huge(False), _ordinary_is_huge(True), _shared_is_huge()
    ordinary = "yes" if always else "only on request" if on_request else "no"
    text = f"ordinary memory: {ordinary}; kvflow.empty: {'yes' if shared else 'no'}"
    if field("/proc/self/status", "THP_enabled") == "0":
        note = "what started this process switched them off with PR_SET_THP_DISABLE; start it without that"
        return Finding("huge pages", "no", text, [note])
    notes = []
    if on_request and not always:
        notes.append("NumPy asks for them; for torch set THP_MEM_ALLOC_ENABLE=1, or use kvflow.empty")
    elif not always:
        notes.append(_how_to_get("enabled", "always"))
    if not shared:
        notes.append(_how_to_get("shmem_enabled", "advise"))
    return (
        Finding.working("huge pages", text, notes)
        if on_request or shared
        else Finding("huge pages", "no", text, notes)
    )


def _how_to_get(name: str, wanted: str) -> str:
    mode = setting(f"{_HUGE}/{name}").partition("[")[2].partition("]")[0]
    if not mode:
        return f"there is no {_HUGE}/{name}; use a kernel with transparent huge pages"
    if mode in ("never", "deny"):
        return f"{_HUGE}/{name} is {mode}; write `{wanted}` to it"
    return f"{name} is {mode}, so none may be free; write 1 to /proc/sys/vm/compact_memory"


def _mapped_kib(kind: str) -> int:
    return int(field("/proc/self/smaps_rollup", kind) or 0)


def _ordinary_is_huge(asking: bool) -> bool:
    before = _mapped_kib("AnonHugePages")
    with mmap.mmap(-1, _NBYTES, mmap.MAP_PRIVATE) as memory:
        if asking:
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(_NBYTES // mmap.PAGESIZE)
        return _mapped_kib("AnonHugePages") > before


def _shared_is_huge() -> bool:
    before = _mapped_kib("ShmemPmdMapped")
    try:
        memory = kvflow.empty(_NBYTES, "uint8")
    except kvflow.KVFlowError:
        return False
    memory.fill(0)
    return _mapped_kib("ShmemPmdMapped") > before


def _cores() -> Finding:
    usable, workers = usable_cores(), kvflow.Engine()._settings.workers
    notes = []
    if usable < (allowed := allowed_cores()):
        notes.append(f"the process may run on {allowed}, but its cgroup's CPU quota is lower")
    if usable == 1:
        notes.append("transfers and the application take turns on it; allow this process a second core")
    return Finding.working("cores", f"{usable} of {os.cpu_count()} usable; worker threads: {workers}", notes)
