"""An allocation above what the host or a cgroup has free is a CapacityError, and not a kill."""

import functools

import pytest
from support.leaks import descriptors

import kvflow
from kvflow._util.free_memory import FreeMemory
from kvflow.memory import shared

MiB = 1 << 20
V1 = "30 24 0:26 / {folder} rw - cgroup cgroup rw,memory", "4:memory:/pod/app"
V2 = "31 24 0:27 / {folder} rw - cgroup2 cgroup2 rw", "0::/pod/app"


def v1(folder, limit, used=0, cached=0):
    stat = f"hierarchical_memory_limit {limit * MiB}\ntotal_active_file 0\ntotal_inactive_file {cached * MiB}"
    return {f"{folder}/memory.usage_in_bytes": used * MiB, f"{folder}/memory.stat": stat}


def v2(folder, limit, used=0, cached=0):
    stat = f"file {used * MiB}\nactive_file {cached * MiB}\ninactive_file 0"
    files = {"max": limit * MiB if limit else "max", "current": used * MiB, "stat": stat}
    return {f"{folder}/memory.{name}": text for name, text in files.items()}


@pytest.fixture
def confine(tmp_path, monkeypatch):
    def confine(version, files):
        mount, membership = version
        proc = {
            "proc/meminfo": "MemTotal: 2097152 kB\nMemAvailable: 1048576 kB\nSwapFree: 0 kB",
            "proc/self/cgroup": membership,
            "proc/self/mountinfo": mount.format(folder=tmp_path),
        }
        for name, text in (proc | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return FreeMemory(tmp_path / "proc/self")

    monkeypatch.setattr(shared, "FreeMemory", functools.partial(FreeMemory, tmp_path / "proc/self"))
    return confine


@pytest.mark.parametrize(
    ("version", "files", "free"),
    [
        (V2, v2("pod/app", 500), 500),
        (V2, v2("pod/app", 500, used=300), 200),
        (V2, v2("pod/app", 500, used=490, cached=400), 410),
        (V2, v2("pod/app", None, used=10) | v2("pod", 600, used=450), 150),
        (V2, v2("pod/app", None), 1024),
        (V1, v1("pod/app", 500, used=490, cached=400), 410),
        (V1, v1("pod/app", 600, used=10) | v1("pod", 600, used=450), 150),
        (V1, v1("pod/app", 1 << 42), 1024),
        (V2, {}, 1024),
    ],
)
def test_the_tightest_limit_counts_less_what_cannot_be_reclaimed(confine, version, files, free):
    room = confine(version, files)
    room.check((free - 40) * MiB)
    with pytest.raises(kvflow.CapacityError, match=f"of which {free * MiB:,} are free"):
        room.check(free * MiB)


async def test_a_capacity_above_the_limit_is_refused(confine):
    confine(V2, v2("pod/app", 100))
    async with kvflow.Engine() as engine:
        with pytest.raises(
            kvflow.CapacityError, match=r"the memory limit of cgroup .*pod/app is 104,857,600"
        ):
            await kvflow.Store(engine, capacity="128MiB").start()


def test_memory_that_another_rank_takes_meanwhile_is_noticed(confine, monkeypatch):
    confine(V2, v2("pod/app", 200))
    check = FreeMemory.check

    def check_and_lose_room(*args):
        check(*args)
        confine(V2, v2("pod/app", 200, used=150))

    monkeypatch.setattr(FreeMemory, "check", check_and_lose_room)
    before = descriptors()
    with pytest.raises(kvflow.CapacityError, match="cannot allocate 104,857,600 bytes") as refusal:
        kvflow.empty(100 * MiB, "uint8")
    assert descriptors() == before, refusal
