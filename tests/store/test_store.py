"""One client and one node: what goes in comes out, and the rest is refused or missed."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest
from support import (
    NEAR,
    REUSED,
    Spec,
    any_transport,
    both_sizes,
    every_path,
    moved,
    noise,
    outcome,
)

import kvflow
from kvflow import InvalidArgumentError

KEYS = [f"block-{number}" for number in range(8)]


@every_path
@both_sizes
async def test_blocks_come_back_into_other_blocks(fleet):
    await fleet.node()
    store, near = await fleet.client()
    cache = near.add_cache(access="private")
    assert await store.put_blocks(KEYS[:3], cache, [2, 0, 1]) == ["stored"] * 3
    assert await store.put_blocks([KEYS[0], KEYS[3], KEYS[3]], cache, [2, 3, 3]) == [
        "exists",
        "stored",
        "exists",
    ]
    assert await store.match_prefix(KEYS, [cache.layout]) == 4
    assert await store.get_blocks([KEYS[2], KEYS[7], KEYS[0]], cache, [9, 10, 11]) == [True, False, True]
    assert near.received() == moved(NEAR, [1, 2], [9, 11])
    assert await store.get(KEYS[0]) is None
    assert await store.remove(KEYS[1::6], layouts=[cache.layout]) == [True, False]
    assert await store.exists(KEYS[:3], layouts=[cache.layout]) == [True, False, True]
    assert await store.remove(KEYS[:2]) == [True, False]
    assert (
        await store.exists(KEYS[:3])
        == await store.get_blocks(KEYS[:3], cache, [0, 1, 2])
        == [False, False, True]
    )


@every_path
async def test_a_value_is_its_pieces_end_to_end(fleet):
    await fleet.node()
    store, near = await fleet.client()
    near.add_cache(block_nbytes=64 << 10, blocks=2)
    assert await store.batch_put([b"layers"], [near.pool.layers]) == ["stored"]
    near.pool.fill(REUSED)
    assert await store.batch_get([b"layers", "absent"], [near.pool.layers, []]) == [True, False]
    assert near.received() == moved(NEAR, [0, 1], [0, 1])
    assert len(await store.get("layers")) == 256 << 10


async def test_buffers_of_every_kind_and_size(fleet):
    await fleet.node()
    store, _ = await fleet.client()
    grid = noise(1, 600 * 500).reshape(600, 500)
    values = [b"", b"x", [b"ab", bytearray(b"cd"), memoryview(b"ef")], grid, grid.T, [grid[::-2, 3], grid[5]]]
    expected = [
        b"",
        b"x",
        b"abcdef",
        grid.tobytes(),
        grid.T.tobytes(),
        grid[::-2, 3].tobytes() + grid[5].tobytes(),
    ]
    assert await store.batch_put(KEYS[:6], values) == ["stored"] * 6
    assert [await store.get(key) for key in KEYS[:7]] == [*expected, None]
    into = np.zeros((500, 600), np.uint8)
    assert await store.batch_get([KEYS[3]], [into.T]) == [True]
    assert np.array_equal(into.T, grid)
    assert await store.batch_put([], []) == await store.batch_get([], []) == await store.remove([]) == []
    assert await store.match_prefix([]) == 0


@any_transport
async def test_a_store_with_no_registry_works_alone_and_keeps_namespaces_apart(lab):
    engine = (await lab.near(listen=None)).engine
    async with kvflow.Store(engine, namespace="a") as client:
        assert await client.put("key", b"nowhere") == "failed"
        async with kvflow.Store(engine, namespace="b", capacity="1 MiB") as node:
            assert await client.put("key", b"of a") == await node.put("key", b"of b") == "stored"
            assert (await client.get("key"), await node.get(b"key")) == (b"of a", b"of b")
        assert await client.get("key") is None
    with pytest.raises(kvflow.ClosedError):
        await client.get("key")
    assert engine.stats()["grants"] == 0


async def test_a_block_counts_only_if_every_shard_is_there(fleet):
    await fleet.node()
    store, near = await fleet.client()
    ranks, empty = (
        Spec(tp=4, tokens=range(128)).ranks(near.engine),
        Spec(tp=4, tokens=range(128)).ranks(near.engine, name="other"),
    )
    layouts = [rank.cache.layout for rank in ranks]
    for rank, into in zip(ranks, empty, strict=True):
        store.declare_same(rank.cache, into.cache)
        assert set(await store.put_blocks(KEYS, rank.compute().cache, rank.blocks)) == {"stored"}
        assert all(await store.get_blocks(KEYS, into.cache, into.blocks)) and into.holds()
    await store.remove([KEYS[3]], layouts=layouts[2:3])
    assert (await store.match_prefix(KEYS, layouts), await store.match_prefix(KEYS, layouts[:2])) == (3, 8)
    assert await store.get_blocks(KEYS, empty[2].cache, empty[2].blocks) == [key != KEYS[3] for key in KEYS]


async def test_equal_layouts_share_values_whatever_their_strides(fleet):
    await fleet.node()
    store, near = await fleet.client()
    plain, turned = (
        noise(2, 2 * 30 * 40).reshape(2, 30, 40),
        np.zeros((40, 5, 30), np.uint8).transpose(1, 2, 0),
    )
    source, into = (
        near.engine.register_cache("plain", [plain]),
        near.engine.register_cache("turned", [turned]),
    )
    store.declare_same(source, into)
    await store.put_blocks(["key"], source, [1])
    assert await store.get_blocks(["key"], into, [4]) == [True]
    assert np.array_equal(turned[4], plain[1])


async def test_mixed_sizes_strand_no_space(fleet):
    await fleet.node(capacity=64 * 256)
    store, _ = await fleet.client()
    keys = list(map(str, range(64)))
    await store.batch_put(keys, [bytes([number]) * 256 for number in range(64)])
    await store.remove(keys[::2])
    assert await store.put("scattered", value := noise(3, 32 * 256 - 5).tobytes()) == "stored"
    assert await store.get("scattered") == value
    assert [await store.get(key) for key in keys[1::2]] == [
        bytes([number]) * 256 for number in range(1, 64, 2)
    ]


@any_transport
async def test_bad_input_stores_nothing(fleet):
    node = await fleet.node()
    store, near = await fleet.client()
    cache, four = near.add_cache(), bytearray(b"....")
    await store.put("held", b"12345")
    for call, cause in [
        (lambda: store.batch_put(["a", "b"], [b"1"]), "2 keys and 1 values"),
        (lambda: store.put_blocks(["a"], cache, [0, 1]), "differ in length"),
        (lambda: store.put_blocks(["a"], cache, [16]), "out of range"),
        (lambda: store.put_blocks(["a"], "kv", [0]), "a registered cache"),
        (lambda: store.get_blocks(["a", "b"], cache, [0, 0]), "named twice"),
        (lambda: store.batch_put(["a", ""], [b"1", b"2"]), "1 to 1,024 bytes"),
        (lambda: store.put("k" * 1025, b"1"), "1 to 1,024 bytes"),
        (lambda: store.put(7, b"1"), "text or bytes"),
        (lambda: store.exists("held"), "a list"),
        (lambda: store.exists(["k"] * 65537), "65,536"),
        (lambda: store.put("a", "text"), "not str"),
        (lambda: store.put("a", b"1", replicas=0), "replicas"),
        (lambda: store.put("a", b"1", pin=-1), "pin"),
        (lambda: store.batch_get(["held"], [b"12345"]), "read-only"),
        (lambda: store.batch_get(["held"], [four]), "has 5 bytes, but its destination 4"),
        (lambda: store.match_prefix(["a"], []), "layouts"),
        (lambda: store.match_prefix(["a"], [cache]), "layout"),
        (lambda: kvflow.Store(near.engine, capacity="4 parsecs"), "capacity"),
        (lambda: kvflow.Store(near.engine, namespace=""), "namespace"),
        (lambda: kvflow.Store(near.engine, repair_rate=0), "repair_rate"),
        (lambda: kvflow.Store(near.engine, drain_timeout=-1), "drain_timeout"),
        (lambda: kvflow.block_keys([0.5], 1), "token ids"),
        (lambda: kvflow.block_keys([1], 0), "block size"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            await call()
    await near.engine.unregister(cache)
    with pytest.raises(kvflow.NotFoundError, match="cache 'kv' was unregistered"):
        await store.put_blocks(["a"], cache, [0])
    assert four == b"...." and (await node.run(lambda side: side.store.stats()))["keys"] == 1


@any_transport
async def test_a_node_with_a_registry_must_listen(fleet):
    near = await fleet.lab.near(listen=None, registry=fleet.url)
    with pytest.raises(InvalidArgumentError, match="listen="):
        await kvflow.Store(near.engine, capacity="1MiB").start()


async def test_a_cancelled_get_writes_nothing_afterwards(fleet):
    node = await fleet.node()
    store, near = await fleet.client()
    cache = near.add_cache(block_nbytes=1 << 20)
    await store.put_blocks(KEYS, cache, range(8))
    for turns in range(12):
        getting = asyncio.ensure_future(store.get_blocks(KEYS, cache, range(8, 16)))
        await asyncio.sleep(turns * 0.0004)
        getting.cancel()
        await outcome(getting)
        near.pool.fill(REUSED)
        await store.exists(KEYS)
        assert near.received() == {}
    assert await store.remove(KEYS, layouts=[cache.layout]) == [True] * 8
    await fleet.until_empty(node)


def test_block_keys_chain_and_are_the_same_in_every_process():
    keys = kvflow.block_keys(range(50), 16)
    assert len(set(keys)) == 3 and kvflow.block_keys(np.arange(33, dtype=np.int32), 16) == keys[:2]
    assert not set(keys) & {
        *kvflow.block_keys([1, *range(1, 50)], 16),
        *kvflow.block_keys(range(50), 16, salt="x"),
    }
    program = "import kvflow; print(kvflow.block_keys(range(50), 16))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == str(keys)


def test_the_blocking_twin():
    with (
        kvflow.blocking.Engine() as engine,
        kvflow.blocking.Store(engine, namespace="model", capacity="1MiB") as store,
    ):
        rows = np.arange(32, dtype=np.uint8).reshape(4, 8)
        cache = engine.register_cache("kv", [rows])
        assert store.submit(store.put_blocks, ["a"], cache, [1]).result() == ["stored"]
        assert store.match_prefix(["a", "b"], [cache.layout]) == 1
        assert store.get_blocks(["a"], cache, [3]) == [True] and rows[3, 0] == 8
        assert (store.put("key", b"value"), store.get("key"), store.remove(["key"])) == (
            "stored",
            b"value",
            [True],
        )
