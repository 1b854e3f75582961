"""A hit is never another model's KV, nor another cache's."""

import itertools

import numpy as np
import pytest
from support import NEAR, REUSED, any_transport, moved, on_npu

import kvflow
from kvflow import InvalidArgumentError

pytestmark = any_transport

BOTH_REMEDIES = "different tags.*declare_same"


@pytest.fixture
async def side(lab):
    return await lab.near()


@pytest.fixture
async def store(side):
    async with kvflow.Store(side.engine, namespace="model", capacity="1MiB") as made:
        yield made


async def test_block_calls_need_the_model_named(side):
    nameless, tagged = side.add_cache("nameless"), side.add_cache(tag="model")
    async with kvflow.Store(side.engine, capacity="1MiB") as store:
        for call in (
            lambda: store.put_blocks(["key"], nameless, [0]),
            lambda: store.get_blocks(["key"], nameless, [0]),
            lambda: store.match_prefix(["key"], [tagged.layout, nameless.layout]),
            lambda: store.exists(["key"], layouts=[nameless.layout]),
            lambda: store.remove(["key"], layouts=[nameless.layout]),
        ):
            with pytest.raises(InvalidArgumentError, match=r"namespace=.*tag="):
                await call()
        assert await store.put("key", b"plain") == "stored" and await store.get("key") == b"plain"
        assert await store.put_blocks(["key"], tagged, [0]) == ["stored"]
        assert await store.get_blocks(["key"], tagged, [1]) == [True]
    assert side.received() == moved(NEAR, [0], [1])


async def test_caches_that_cannot_be_told_apart_share_nothing(side, store):
    k, v = side.add_cache("k"), side.add_cache("v", seed=REUSED)
    assert await store.put_blocks(["key"], k, [0]) == ["stored"]
    async with kvflow.Store(side.engine, namespace="model") as second:
        await side.engine.unregister(k)
        for call in (store.put_blocks, store.get_blocks, second.put_blocks, second.get_blocks):
            with pytest.raises(InvalidArgumentError, match=f"'v' from cache 'k'.*{BOTH_REMEDIES}"):
                await call(["key"], v, [1])
    assert side.received("v") == {}
    assert await store.get_blocks(["key"], side.add_cache("k", seed=REUSED), [2]) == [True]
    assert side.received("k") == moved(NEAR, [0], [2])


async def test_a_tag_or_a_namespace_tells_caches_apart(side, store):
    await store.put_blocks(["key"], side.add_cache("k"), [0])
    assert await store.get_blocks(["key"], side.add_cache("v", tag="v"), [1]) == [False]
    async with kvflow.Store(side.engine, namespace="draft") as other:
        assert await other.get_blocks(["key"], side.add_cache("draft"), [1]) == [False]


async def test_caches_that_are_declared_the_same_load_each_others_blocks(side, store):
    first, second = side.add_cache("first"), side.add_cache("second", seed=REUSED)
    await store.put_blocks(["key"], first, [0])
    store.declare_same(second, first)
    assert await store.get_blocks(["key"], second, [1]) == [True]
    assert side.received("second") == moved(NEAR, [0], [1])
    for caches, cause in [
        ([side.add_cache("third"), side.add_cache("fourth")], BOTH_REMEDIES),
        ([first, side.add_cache("tagged", tag="other")], "one layout"),
        ([], "one layout"),
        ([first, "second"], "a registered cache"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            store.declare_same(*caches)


async def test_another_engine_may_name_its_cache_as_it_likes(lab, side, store):
    await store.put_blocks(["key"], side.add_cache(), [0])
    reader = await lab.near("reader")
    async with kvflow.Store(reader.engine, namespace="model") as theirs:
        assert await theirs.get_blocks(["key"], reader.add_cache("pool", seed=REUSED), [1]) == [True]
    assert reader.received("pool") == moved(NEAR, [0], [1])


async def test_another_engines_v_does_not_load_what_k_put(lab, side, store):
    k, _ = side.add_cache("k"), side.add_cache("v")
    await store.put_blocks(["key"], k, [0])
    readers = {name: await lab.near(name) for name in "kv"}
    for reader in readers.values():
        for name in "kv":
            reader.add_cache(name, seed=REUSED)
    async with kvflow.Store(readers["v"].engine, namespace="model") as theirs:
        with pytest.raises(InvalidArgumentError, match=r"put by cache 'k'.*different tags"):
            await theirs.get_blocks(["key"], readers["v"].caches["v"], [1])
    async with kvflow.Store(readers["k"].engine, namespace="model") as theirs:
        assert await theirs.get_blocks(["key"], readers["k"].caches["k"], [1]) == [True]
    assert (readers["k"].received("k"), readers["v"].received("v")) == (moved(NEAR, [0], [1]), {})


async def test_a_cache_may_be_declared_the_same_as_one_that_was_unregistered(side, store):
    await store.put_blocks(["key"], old := side.add_cache("old"), [0])
    await side.engine.unregister(old)
    store.declare_same(old, new := side.add_cache("new", seed=REUSED))
    assert await store.get_blocks(["key"], new, [1]) == [True]
    assert side.received("new") == moved(NEAR, [0], [1])


def test_the_blocking_store_declares_caches_the_same(transport):
    rows = np.arange(2, dtype=np.uint8).reshape(2, 1, 1)
    with (
        kvflow.blocking.Engine() as engine,
        kvflow.blocking.Store(engine, namespace="model", capacity="1MiB") as store,
    ):
        zero, one = (engine.register_cache(str(number), [row]) for number, row in enumerate(rows))
        store.declare_same(zero, one)
        store.put_blocks(["key"], one, [0])
        assert store.get_blocks(["key"], zero, [0]) == [True] and rows.all()


@on_npu
async def test_a_host_cache_pairs_with_one_device_cache(side, store):
    await store.put_blocks(["key"], side.add_cache("host", memory="ordinary"), [0])
    assert await store.get_blocks(["key"], side.add_cache("device", seed=REUSED), [1]) == [True]
    assert side.received("device") == moved(NEAR, [0], [1])
    with pytest.raises(InvalidArgumentError, match=BOTH_REMEDIES):
        await store.get_blocks(["key"], side.add_cache("second device"), [1])


@on_npu
@pytest.mark.parametrize("third", ["host", "npu"])
async def test_a_third_cache_leaves_the_pair_in_doubt(side, store, third):
    await store.put_blocks(["key"], side.add_cache("k", memory="host"), [0])
    side.add_cache("third", memory=third)
    with pytest.raises(InvalidArgumentError, match=BOTH_REMEDIES):
        await store.get_blocks(["key"], side.add_cache("v", seed=REUSED), [1])
    assert side.received("v") == {}


@on_npu
async def test_k_and_v_on_both_host_and_device_pair_only_as_declared(side, store):
    caches = {
        f"{memory} {part}": side.add_cache(f"{memory} {part}", memory=memory, seed=seed)
        for seed, (memory, part) in enumerate(itertools.product(["host", "npu"], "kv"), NEAR)
    }
    await store.put_blocks(["key"], caches["host k"], [0])
    for name in ("npu v", "npu k", "host v"):
        with pytest.raises(InvalidArgumentError, match=BOTH_REMEDIES):
            await store.get_blocks(["key"], caches[name], [1])
    store.declare_same(caches["host k"], caches["npu k"])
    assert await store.get_blocks(["key"], caches["npu k"], [1]) == [True]
    with pytest.raises(InvalidArgumentError, match=BOTH_REMEDIES):
        await store.get_blocks(["key"], caches["npu v"], [1])
    assert [side.received(name) for name in caches] == [{}, {}, moved(NEAR, [0], [1]), {}]
