"""The originals' SSD settings, on the store's disk tier."""

import random
import shutil
from contextlib import ExitStack, closing

import pytest
from support.disks import wait_until_written

from kvflow.blocking.shared_disk import SharedDisk
from kvflow.compat import memcache_hybrid
from kvflow.compat.mooncake.store import MooncakeDistributedStore

from .stores import mooncake

MEMORY = 1 << 20
# Four times what the memory of two members holds.
VALUES = {f"key {seed}": random.Random(seed).randbytes(1 << 17) for seed in range(64)}


@pytest.fixture
def disk(tmp_path):
    (path := tmp_path / "disk in use").mkdir()
    return path


def configure_memcache(master, path, folder, monkeypatch):
    lines = [
        f"ock.mmc.meta_service_url = tcp://{master}",
        f"ock.mmc.local_service.dram.size = {MEMORY}",
        "ock.mmc.local_service.storage.enabled = true",
        f"ubsio.disk.path = {path}",
        "ubsio.standalone.device_count = 2",
    ]
    (folder / "local.conf").write_text("\n".join(lines))
    monkeypatch.setenv("MMC_LOCAL_CONFIG_PATH", str(folder / "local.conf"))


def memcache_from_file():
    store = memcache_hybrid.DistributedObjectStore()
    assert store.init(0) == 0
    return store


@pytest.fixture(params=["mooncake's arguments", "mooncake's variables", "memcache"])
def join(request, master, disk, tmp_path, monkeypatch):
    if request.param == "memcache":
        configure_memcache(master, disk, tmp_path, monkeypatch)
        return memcache_from_file
    if request.param == "mooncake's arguments":
        return lambda: mooncake(master, MEMORY, enable_ssd_offload=True, ssd_offload_path=str(disk))
    monkeypatch.setenv("MOONCAKE_OFFLOAD_FILE_STORAGE_PATH", str(disk))
    monkeypatch.setenv("MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES", str(256 << 20))
    return lambda: mooncake(master, MEMORY, enable_ssd_offload=True)


def test_members_that_share_a_path_serve_from_it_after_eviction_and_a_restart(join, disk):
    for restarted in False, True:
        with ExitStack() as stack:
            first, second = (stack.enter_context(closing(join())) for _ in range(2))
            for count, (key, value) in enumerate({} if restarted else VALUES.items(), 1):
                assert first.put(key, value) == 0
                wait_until_written(count * len(value))
            assert [key for key, value in VALUES.items() if second.get(key) != value] == []
    assert sorted(folder.name[-2:] for folder in disk.iterdir()) == ["-0", "-1"]


def test_a_size_is_cut_to_a_share_of_the_disk(disk):
    assert SharedDisk([disk], 1 << 20, fit_among=1).capacity_in([disk]) == 1 << 20
    share = SharedDisk([disk], 1 << 60, fit_among=4).capacity_in([disk])
    assert 0 < share < shutil.disk_usage(disk).total / 4


def test_a_path_that_is_no_folder_is_refused_untouched(master, tmp_path, monkeypatch, caplog):
    (file := tmp_path / "device").write_text("kept")
    for path in file, tmp_path / "missing":
        arguments = "127.0.0.1", "P2PHANDSHAKE", MEMORY, 0, "tcp", "", master, None, True, str(path)
        assert MooncakeDistributedStore().setup(*arguments) == -600
        configure_memcache(master, path, tmp_path, monkeypatch)
        assert memcache_hybrid.DistributedObjectStore().init(0) == -3000
        assert caplog.text.count(f"must name a folder that exists, not '{path}'") == 2
    assert file.read_text() == "kept" and not (tmp_path / "missing").exists()
