"""Each of the two processes gets one core's worth of CPU."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import mkdtemp

from benchmarks.conditions.stage import Stage, UnavailableError
from kvflow._util.cgroups import THIS_PROCESS, cgroups

_PERIOD_US = 100_000  # as container runtimes set it


@contextmanager
def one_core() -> Iterator[Stage]:
    cores = sorted(os.sched_getaffinity(0))
    yield Stage(wrappers=(["taskset", "-c", str(cores[0])], ["taskset", "-c", str(cores[-1])]))


@contextmanager
def quota() -> Iterator[Stage]:
    """It needs root. A round that is shorter than a period can burst on every core, as in a container."""
    with ExitStack() as stack:
        try:
            near, far = (stack.enter_context(_limited_cgroup()) for _ in range(2))
        except OSError as error:
            raise UnavailableError(f"cannot make a cgroup with a CPU quota: {error}") from error
        join = ["sh", "-ec", 'echo $$ > "$0"/cgroup.procs; exec "$@"']
        yield Stage(wrappers=([*join, str(near)], [*join, str(far)]))


@contextmanager
def _limited_cgroup() -> Iterator[Path]:
    """A new child of this process's cgroup. No other is changed, so the parent must delegate `cpu`."""
    parent = cpu_cgroup(THIS_PROCESS)
    child = Path(mkdtemp(prefix="kvflow-benchmark-", dir=parent))
    try:
        if (child / "cpu.max").exists():
            (child / "cpu.max").write_text(f"{_PERIOD_US} {_PERIOD_US}")
        elif (child / "cpu.cfs_quota_us").exists():
            (child / "cpu.cfs_period_us").write_text(str(_PERIOD_US))
            (child / "cpu.cfs_quota_us").write_text(str(_PERIOD_US))
        else:
            raise UnavailableError(f"{parent} does not give its children the cpu controller")
        yield child
    finally:
        child.rmdir()


def cpu_cgroup(process: Path) -> Path:
    """The process's own cgroup. Where both versions are mounted, the controller may be in either."""
    if not (folders := list(cgroups("cpu", process))):
        raise UnavailableError("no cgroup with the cpu controller is mounted")
    return next((folder for folder in folders if (folder / "cpu.cfs_quota_us").exists()), folders[0])
