"""What a released format holds must open, whole, in every later release. The samples never change."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import kvflow
from kvflow.store import wire
from kvflow.store.catalogue import Catalogue, PutOptions
from kvflow.store.keys import digests
from kvflow.store.values import Buffers

SAMPLE = Path(__file__).with_name("disk-v1")
BLOCK_KEYS = kvflow.block_keys(range(8), 4, salt="adapter")
# Layers, blocks, tokens, heads, and the values of a head.
KV = np.arange(2 * 2 * 4 * 2 * 3, dtype=np.float16).reshape(2, 2, 4, 2, 3)


def store_on(engine, folder):
    return kvflow.Store(engine, namespace="sample", capacity="1MiB", disk=folder, disk_capacity="1MiB")


def register(engine, name, layers, shard=None):
    return engine.register_cache(
        name, dict(enumerate(layers)), axes="block token head dim", shard=shard, tag="a"
    )


async def write_sample(folder):
    async with kvflow.Engine() as engine, store_on(engine, folder) as store:
        await store.batch_put(
            ["text é", b"\xff\0bytes", "removed"], [b"one", b"two" * 100, b"three"], replicas=2
        )
        for rank in range(2):
            cache = register(
                engine, f"rank {rank}", KV[:, :, :, rank : rank + 1].copy(), kvflow.Shard(rank, 2, 2)
            )
            await store.put_blocks(BLOCK_KEYS, cache, [0, 1])
        await Catalogue(store).put([b"named"], Buffers([b"four"], False, None), [0], PutOptions())
        await store._service._flush()
        await store.remove(["removed"])


@pytest.fixture(params=["kept", "written now"])
async def folder(request, tmp_path):
    if request.param == "kept":
        shutil.copytree(SAMPLE, tmp_path / "disk")
    else:
        await write_sample(tmp_path / "disk")
    return tmp_path / "disk"


async def test_a_sample_opens_whole(folder):
    async with kvflow.Engine() as engine, store_on(engine, folder) as store:
        assert store.stats()["keys"] == 7
        values = [await store.get(key) for key in ("text é", b"\xff\0bytes", "removed")]
        assert values == [b"one", b"two" * 100, None]
        whole = np.zeros_like(KV)
        assert await store.get_blocks(BLOCK_KEYS, register(engine, "whole", whole), [0, 1]) == [True, True]
        assert np.array_equal(whole, KV)
        removals = store._node.ask(wire.Verb.UNHEARD, (0, 0), b"")
        assert digests("sample", ["removed"]).tobytes() in removals
        assert await Catalogue(store).get([b"named"]) == [b"four"]
        assert await Catalogue(store).names_to_remove() == [b"named"]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return (crc ^ 0xFFFFFFFF).to_bytes(4, "little")


async def test_a_later_format_is_refused_untouched(folder):
    header = bytearray((folder / "kvflow.header").read_bytes())
    header[8] += 1
    header[20:24] = crc32c(header[:20])
    (folder / "kvflow.header").write_bytes(header)
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}
    async with kvflow.Engine() as engine:
        with pytest.raises(kvflow.InvalidArgumentError, match="version 2"):
            await store_on(engine, folder).start()
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()} == before
