"""Threads and connections follow the cores that a process may use."""

import os

import pytest
from support import eventually, tcp_only
from support.leaks import descriptors, thread_names

import kvflow
from kvflow._util.cores import usable_cores

V1 = "30 24 0:26 {root} {folder} rw,relatime shared:9 - cgroup cgroup rw,cpu,cpuacct"
V2 = "31 24 0:27 {root} {folder} rw,relatime - cgroup2 cgroup2 rw"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("mount", "root", "membership", "files", "cores"),
    [
        (V2, "/", "0::/", {"cpu.max": "max 100000"}, 192),
        (V2, "/", "0::/", {"cpu.max": "250000 100000"}, 3),
        (V2, "/", "0::/", {"cpu.max": "10000 100000"}, 1),
        (V2, "/", "0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        (V2, "/", "0::/a:b", {"a:b/cpu.max": "99900000 100000"}, 192),
        (V2, "/", "0::/", {"cpu.max": "nonsense"}, 192),
        (V1, "/", "3:cpuset:/other\n2:cpu,cpuacct:/app", v1(".", -1) | v1("app", 200_000), 2),
        (V1, "/docker/abc", "2:cpu,cpuacct:/docker/abc", v1(".", 600_000), 6),
        (V1, "/docker/abc", "2:cpu,cpuacct:/", v1(".", 600_000), 6),
        ("", "/", "", {}, 192),
    ],
)
def test_the_tightest_quota_counts(tmp_path, monkeypatch, mount, root, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(192)))
    folder = tmp_path / "c groups"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(mount.format(root=root, folder=str(folder).replace(" ", "\\040")))
    assert usable_cores(tmp_path) == cores


def test_without_proc_the_affinity_counts(tmp_path):
    assert usable_cores(tmp_path) == len(os.sched_getaffinity(0))


@tcp_only
@pytest.mark.parametrize(("cores", "workers", "lanes"), [(1, 1, 1), (6, 6, 6), (24, 8, 8), (192, 48, 16)])
async def test_workers_and_lanes_follow_the_cores(lab, monkeypatch, cores, workers, lanes):
    monkeypatch.setattr("kvflow.engine.settings.usable_cores", lambda: cores)
    one, other = await lab.near("one"), await lab.near("other")
    assert thread_names().count("kvflow-worker") == 2 * workers
    before = len(descriptors())
    await other.engine.link(one.engine.address)
    await eventually(lambda: len(descriptors()) - before == 2 * (1 + lanes))


@pytest.mark.parametrize("workers", [1, 5, 256])
def test_an_engine_starts_the_workers_that_it_is_told_to(workers):
    with kvflow.blocking.Engine(workers=workers):
        assert thread_names().count("kvflow-worker") == workers


@pytest.mark.parametrize("workers", [0, -1, 257, 2.0, "2", True])
def test_a_bad_number_of_workers_is_refused(workers):
    with pytest.raises(kvflow.InvalidArgumentError, match="workers must be an integer from 1 to 256"):
        kvflow.Engine(workers=workers)
