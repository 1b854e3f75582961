"""Each of the two processes gets one core's worth of CPU."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import mkdtemp

from benchmarks.conditions.stage import Stage, UnavailableError

_PERIOD_US = 100_000  # as container runtimes set it


@contextmanager
def one_core() -> Iterator[Stage]:
    cores = sorted(os.sched_getaffinity(0))
    yield Stage(wrappers=(["taskset", "-c", str(cores[0])], ["taskset", "-c", str(cores[-1])]))


@contextmanager
def quota() -> Iterator[Stage]:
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
    parent = cpu_cgroup(Path("/proc/self/cgroup").read_text(), Path("/proc/self/mountinfo").read_text())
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


def cpu_cgroup(memberships: str, mounts: str) -> Path:
    """The directory of the cgroup that rules a process's CPU, given its `cgroup` and `mountinfo` files."""
    paths = {
        controller: path
        for _, controllers, path in (line.split(":", 2) for line in memberships.splitlines())
        for controller in controllers.split(",")
    }
    version_1 = "cpu" in paths
    path = Path(paths.get("cpu" if version_1 else "", "/"))
    for fields in map(str.split, mounts.splitlines()):
        root, point, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        rules_cpu = kind == "cgroup" and "cpu" in options if version_1 else kind == "cgroup2"
        if rules_cpu and path.is_relative_to(root):
            return point / path.relative_to(root)
    raise UnavailableError("no cgroup with the cpu controller is mounted")
