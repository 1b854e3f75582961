"""A node's disk: it adds hits, outlives the node, and when it breaks costs only misses."""

import asyncio
import itertools
import logging
import random
import resource
import shutil
import signal
import stat
import subprocess
import sys
from logging.handlers import BufferingHandler

import pytest
from support import WAIT_TIMEOUT, Spec, any_transport, eventually, every_path, started

import kvflow
from kvflow import CapacityError, InvalidArgumentError

from .values import hits, keys_in, put, until_all_see, value_of, written

KEYS = keys_in(range(256))
NBYTES = 8192
MEMORY = 16 * NBYTES


def on(*folders, capacity="8MiB", **options):
    return {"disk": list(folders), "disk_capacity": capacity} | options


async def fill(store, keys=KEYS, **options):
    """Put no faster than the disk writes, so that none is evicted unwritten."""
    for first in range(0, len(keys), 8):
        assert "full" not in await put(store, keys[first : first + 8], NBYTES, **options)
        await written(store)


def files_in(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


@every_path
async def test_blocks_come_back_from_the_disk_in_another_layout(fleet, memory, tmp_path):
    node = await fleet.node(MEMORY, on(tmp_path))
    (store, near), keys = await fleet.client(), keys_in(range(1000, 1004))
    for rank in Spec(tp=2).ranks(near.engine):
        await store.put_blocks(keys, rank.compute().cache, rank.blocks)
    await node.run(lambda side: fill(side.store, KEYS[:32]))
    (whole,) = Spec().ranks(near.engine, memory.split("/")[0], "whole")
    assert all(await store.get_blocks(keys, whole.cache, whole.blocks)) and whole.holds()
    assert (await node.run(lambda side: side.store.stats()))["disk_read_nbytes"] > 0


@any_transport
async def test_many_readers_get_batches_far_larger_than_memory(fleet, tmp_path):
    store, _ = await fleet.client(MEMORY, on(tmp_path / "a", tmp_path / "b" / "deeper"))
    await fill(store)
    assert await store.match_prefix(KEYS) == 256
    batches = [random.Random(seed).sample(KEYS, 256) for seed in range(4)]
    assert await asyncio.gather(*(hits(store, keys, NBYTES) for keys in batches)) == [256] * 4
    assert await put(store, KEYS[:4], NBYTES) == ["exists"] * 4
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (tmp_path / "a").rglob("*")}
    assert modes == {(False, 0o600)} and stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o700


@any_transport
async def test_a_full_disk_drops_its_oldest_but_not_what_is_used_or_pinned(fleet, tmp_path):
    store, _ = await fleet.client(MEMORY, on(tmp_path, capacity="2MiB"))
    await fill(store, KEYS[:32])
    assert await put(store, KEYS[:1], NBYTES, pin=1000) == ["exists"]
    for first in range(1000, 1640, 32):
        await fill(store, keys_in(range(first, first + 32)))
        assert await hits(store, KEYS[1:2], NBYTES) == 1
    assert await hits(store, KEYS[:32], NBYTES) == 2
    assert await hits(store, keys_in(range(1540, 1640)), NBYTES) == 100
    assert sum(map(len, files_in(tmp_path).values())) <= 2 << 20
    await store.close()
    await store.start()
    assert await hits(store, KEYS[:2], NBYTES) == 2


@any_transport
async def test_a_put_never_waits_for_the_disk(fleet, tmp_path):
    store, _ = await fleet.client(MEMORY, on(tmp_path, disk_write_rate="1KiB/s", drain_timeout=0))
    for key in KEYS:
        assert await put(store, [key], NBYTES) == ["stored"]
    assert store.stats()["disk_skipped_nbytes"] > 128 * NBYTES
    assert sum(await store.exists(KEYS)) == await hits(store, KEYS, NBYTES) >= 16


@any_transport
async def test_a_node_that_closes_leaves_all_on_its_disk_but_what_was_removed(fleet, tmp_path):
    store, _ = await fleet.client("4MiB", on(tmp_path))
    await put(store, KEYS, NBYTES)
    await store.remove(KEYS[::2])
    await store.close()
    await store.start()
    assert (store.stats()["keys"], store.stats()["disk_read_nbytes"]) == (128, 0)
    assert await store.exists(KEYS) == [False, True] * 128 and await hits(store, KEYS, NBYTES) == 128


@any_transport
@pytest.mark.parametrize("first_back", ["the node that removed", "the node that was away"])
async def test_a_key_that_was_removed_meanwhile_does_not_come_back_from_a_disk(fleet, tmp_path, first_back):
    away, other = [(await fleet.client("4MiB", on(tmp_path / name)))[0] for name in "ab"]
    await until_all_see(2, away, other)
    await put(other, KEYS, replicas=2)
    await away.close()
    await until_all_see(1, other)
    with pytest.raises(kvflow.PeerLostError, match="could not make sure"):
        await other.remove(KEYS[::2])
    await other.close()
    for node in (other, away) if first_back == "the node that removed" else (away, other):
        await node.start()
    await eventually(lambda: away.stats()["keys"] == 128)
    assert await away.exists(KEYS) == [False, True] * 128


@any_transport
async def test_a_folder_that_was_left_out_for_a_run_brings_no_removed_key_back(fleet, tmp_path):
    engine = (await fleet.client())[1].engine

    def node(names):
        return kvflow.Store(engine, capacity="4MiB", **on(*(tmp_path / name for name in names)))

    async with node("ab") as store:
        await put(store, KEYS)
        await store.remove(KEYS[:8])
        await put(store, KEYS[:8])
    async with node("a") as store:
        await store.remove(KEYS[128:])
    for again in KEYS[128:130], []:
        async with node("ab") as store:
            await put(store, again)
            assert await store.exists(KEYS) == [True] * 130 + [False] * 126


def damage(folder, draw):
    for path in draw.sample(files := sorted(files_in(folder)), min(len(files), 6)):
        data = bytearray(path.read_bytes())
        at = draw.randrange(len(data) or 1)
        match draw.choice(["cut", "zero", "flip"]):
            case "cut":
                del data[at:]
            case "zero":
                data[at : at + 4096] = bytes(len(data[at : at + 4096]))
            case "flip" if data:
                data[at] ^= 1 << draw.randrange(8)
        path.write_bytes(data)


@any_transport
async def test_a_node_that_is_killed_as_it_writes_starts_again_with_no_wrong_byte(
    fleet, tmp_path, monkeypatch
):
    monkeypatch.setattr("kvflow.store.fleet.ABSENCE", 0)  # With a damaged header, it returns as another node.
    (store, _), draw, numbers = await fleet.client(), random.Random(19), itertools.count(1000)
    safe, removed, keys = [], [], []

    async def keep_putting():
        while True:
            keys.extend(fresh := keys_in(itertools.islice(numbers, 4)))
            if "failed" in await put(store, fresh, NBYTES):
                return

    for turn in range(6):
        node = await fleet.node(MEMORY, on(tmp_path, capacity="64MiB"))
        await until_all_see(1, store)
        found = await hits(store, safe, NBYTES)
        assert found == len(safe) or turn > 3
        await hits(store, keys, NBYTES)
        assert not any(await store.exists(removed))
        fresh = keys_in(itertools.islice(numbers, 24))
        await node.run(lambda side, fresh=fresh: fill(side.store, fresh))
        safe, removed = safe + fresh[8:], removed + fresh[:8]
        goal, putting = len(keys) + draw.randrange(8, 200), await started(keep_putting())
        await eventually(lambda goal=goal: len(keys) > goal, every=0)
        assert all(await store.remove(fresh[:8]))
        await node.kill()
        await putting
        await until_all_see(0, store)
        if turn >= 3:
            damage(tmp_path, draw)
    assert found > 0


@any_transport
async def test_a_flipped_bit_is_a_miss(fleet, tmp_path):
    store, _ = await fleet.client(MEMORY, on(tmp_path))
    await fill(store, KEYS[:64])
    for path, data in files_in(tmp_path).items():
        if (at := data.find(value_of("3", NBYTES))) >= 0:
            with path.open("r+b") as file:
                file.seek(at + 100)
                file.write(bytes([data[at + 100] ^ 4]))
    assert await hits(store, KEYS[:64], NBYTES) == sum(await store.exists(KEYS)) == 63
    assert store.stats()["disk_checksum_errors"] == 1


@any_transport
@pytest.mark.parametrize("fate", ["vanished", "full"])
async def test_a_disk_that_fails_costs_misses_a_metric_and_one_log_line(fleet, tmp_path, fate):
    async def use_a_failing_disk(side):
        store, log = side.store, BufferingHandler(1000)
        logging.getLogger("kvflow").addHandler(log)
        await fill(store, KEYS[:32])
        if fate == "vanished":
            shutil.rmtree(tmp_path / "disk")
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        async with asyncio.timeout(WAIT_TIMEOUT):
            for key in map(str, itertools.count(1000)):
                assert await put(store, [key], NBYTES) == ["stored"] and await hits(store, [key], NBYTES) == 1
                if int(key) > 1200 and log.buffer:
                    break
        await hits(store, KEYS, NBYTES)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        return store.stats()["disk_write_errors"], [record.getMessage() for record in log.buffer]

    node = await fleet.node(MEMORY, on(tmp_path / "disk"))
    errors, (line,) = await node.run(use_a_failing_disk)
    assert errors > 0 and str(tmp_path / "disk") in line


@any_transport
async def test_a_folder_that_cannot_be_used_is_refused_and_left_alone(fleet, tmp_path):
    _, near = await fleet.client(MEMORY, on(tmp_path / "taken"))
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "thesis.tex").write_text("mine")
    before = files_in(tmp_path)
    for options, error, cause in [
        (on(tmp_path / "new", tmp_path / "taken"), InvalidArgumentError, "taken.*in use"),
        (on(tmp_path / "new", tmp_path / "other"), InvalidArgumentError, "other"),
        (on(tmp_path / "other" / "thesis.tex"), InvalidArgumentError, "thesis.tex"),
        (on(tmp_path / "new", tmp_path / "new"), InvalidArgumentError, "twice"),
        (on(tmp_path / "new", capacity="900000TiB"), CapacityError, "new"),
        (on(tmp_path / "new", capacity=0), InvalidArgumentError, "needs a disk_capacity"),
        (on(tmp_path / "new") | {"capacity": 0}, InvalidArgumentError, "needs a capacity"),
        (on(tmp_path / "new", disk_write_rate=0), InvalidArgumentError, "disk_write_rate"),
        ({"disk_capacity": "1GiB"}, InvalidArgumentError, "need a disk"),
        *((on() | {"disk": disk}, InvalidArgumentError, "a folder's path") for disk in ([], "", 7, "a\0b")),
    ]:
        with pytest.raises(error, match=cause):
            await kvflow.Store(near.engine, **{"capacity": MEMORY} | options).start()
    assert files_in(tmp_path) == before and not (tmp_path / "new").exists()
    assert near.engine.stats()["grants"] == 1


@any_transport
async def test_the_command_keeps_its_values_through_a_restart(fleet, tmp_path):
    command = [sys.executable, "-m", "kvflow", "store", "--capacity", "4MiB", "--registry", fleet.url]
    command += ["--disk", tmp_path / "a b", tmp_path / "ü", "--disk-capacity", "16 MiB"]
    store, _ = await fleet.client()
    for expected in "stored", "exists":
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as node:
            try:
                await until_all_see(1, store)
                assert set(await put(store, KEYS)) == {expected} and await hits(store, KEYS) == 256
                node.send_signal(signal.SIGTERM)
                await eventually(lambda: node.poll() is not None and store.stats()["nodes"] == 0)
                assert (node.returncode, node.stderr.read()) == (0, "")
            finally:
                node.kill()
