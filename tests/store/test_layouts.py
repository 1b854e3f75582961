"""A block is stored once, and loads into any layout that holds the same thing."""

import asyncio

import numpy as np
import pytest
from support import Spec, any_transport, every_path
from support.model import HEAD_MAJOR

import kvflow

from .values import keys_in, put, until_all_see

KEYS = keys_in(range(4))
STAGES = ((0,), (1,))


async def deploy(fleet, spec, memory="ordinary"):
    """A store, and all the ranks of one server on its engine."""
    store, near = await fleet.client()
    return store, spec.ranks(near.engine, memory)


async def save(store, ranks):
    puts = (store.put_blocks(KEYS, rank.compute().cache, rank.blocks) for rank in ranks)
    return [result for results in await asyncio.gather(*puts) for result in results]


async def assert_loads(store, ranks):
    assert await store.match_prefix(KEYS, [rank.cache.layout for rank in ranks]) == len(KEYS)
    for rank in ranks:
        assert await store.get_blocks(KEYS, rank.cache, rank.blocks) == [True] * len(KEYS)
        assert rank.holds()


@any_transport
@pytest.mark.parametrize(
    ("written", "read"),
    [
        (Spec(tp=1), Spec(tp=8)),
        (Spec(tp=4), Spec(tp=2)),
        (Spec(tp=2, heads=6), Spec(tp=3, heads=6)),
        (Spec(tp=8, heads=2), Spec(tp=1, heads=2)),
        (Spec(stages=STAGES), Spec()),
        (Spec(tp=2), Spec(tp=4, stages=STAGES, axes="block dim head kv token")),
    ],
)
async def test_a_reader_of_another_layout_gets_a_hit(fleet, written, read):
    for _ in range(2):
        await fleet.client("1MiB")
    await save(*await deploy(fleet, written))
    await assert_loads(*await deploy(fleet, read))


@every_path
async def test_blocks_are_resharded_on_every_path_also_from_scattered_values(fleet, memory):
    spec = Spec(tp=2, dim=64)
    nbytes = 2 * 2 * 16 * 4 * 64 * 4
    await fleet.node(9 * nbytes)
    store, ranks = await deploy(fleet, spec)
    # Every other value goes, so that the last value is left with only small holes.
    fillers = keys_in(range(100, 100 + 2 * nbytes // 4096))
    await put(store, fillers, 4096, pin=1000)
    await store.remove(fillers[::2])
    assert set(await save(store, ranks)) == {"stored"}
    await assert_loads(*await deploy(fleet, Spec(tp=4, dim=64, axes=HEAD_MAJOR), memory.split("/")[0]))


@any_transport
async def test_ranks_that_hold_the_same_heads_store_and_move_them_once(fleet):
    node, _ = await fleet.client("1MiB")
    store, ranks = await deploy(fleet, Spec(tp=8, heads=1, dim=256))
    await store.exists(KEYS)
    results = await save(store, ranks)
    assert (results.count("stored"), results.count("exists")) == (len(KEYS), 7 * len(KEYS))
    nbytes = len(KEYS) * ranks[0].cache.block_nbytes
    assert node.stats()["used_nbytes"] == store._lowlevel.engine.stats()["transferred_nbytes"] == nbytes
    await assert_loads(*await deploy(fleet, Spec(tp=2, heads=1, dim=256)))


@any_transport
async def test_the_parts_of_a_block_may_lie_on_different_nodes(fleet):
    store, ranks = await deploy(fleet, Spec(tp=4))
    for _ in ranks:
        await fleet.client(len(KEYS) * ranks[0].cache.block_nbytes)
    await until_all_see(len(ranks), store)
    for rank in ranks:
        assert set(await store.put_blocks(KEYS, rank.compute().cache, rank.blocks, pin=1000)) == {"stored"}
    await assert_loads(*await deploy(fleet, Spec()))


@any_transport
async def test_a_block_that_lacks_a_part_is_a_miss_only_for_those_who_need_it(fleet):
    await fleet.client("1MiB")
    writer, quarters = await deploy(fleet, Spec(tp=4))
    await save(writer, quarters)
    store, halves = await deploy(fleet, Spec(tp=2))
    assert await writer.remove(KEYS[1:2], layouts=[quarters[0].cache.layout]) == [True]
    assert await store.remove(KEYS[2:3], layouts=[halves[0].cache.layout]) == [True]
    assert await store.get_blocks(KEYS, halves[0].cache, halves[0].blocks) == [True, False, False, True]
    assert await store.exists(KEYS, layouts=[quarters[1].cache.layout]) == [True, True, False, True]
    await assert_loads(store, halves[1:])


@any_transport
@pytest.mark.parametrize(
    "other", [{"tag": "b"}, {"heads": 4}, {"dim": 4}, {"block_size": 8}, {"stages": ((1, 2),)}]
)
async def test_another_model_is_a_miss(fleet, other):
    await fleet.client("1MiB")
    await save(*await deploy(fleet, Spec(tp=2)))
    store, (rank,) = await deploy(fleet, Spec(**other))
    assert await store.match_prefix(KEYS, [rank.cache.layout]) == 0
    assert not any(await store.get_blocks(KEYS, rank.cache, rank.blocks[: len(KEYS)])) and rank.untouched()


@any_transport
@pytest.mark.parametrize(
    ("layers", "axes"), [(1, "block token dim"), (2, "block ...")], ids=["a shorter list", "opaque axes"]
)
async def test_a_cache_is_not_converted_on_a_guess(fleet, layers, axes):
    (writer, one), (reader, other) = await fleet.client("1MiB"), await fleet.client()
    source = one.engine.register_cache("kv", list(np.ones((2, 1, 4, 4))), axes="block token dim")
    into = other.engine.register_cache("kv", list(np.zeros((layers, 1, 4, 4))), axes=axes)
    await writer.put_blocks(["key"], source, [0])
    assert await reader.exists(["key"], layouts=[into.layout]) == [False]
    assert await reader.get_blocks(["key"], into, [0]) == [False]


@any_transport
@pytest.mark.parametrize(
    "second", [{"axes": HEAD_MAJOR}, {"stages": ((0,),)}], ids=["turned", "fewer layers"]
)
async def test_caches_of_one_engine_are_converted_only_if_declared_the_same(fleet, second):
    """They may be K and V, or a model and its draft."""
    store, near = await fleet.client("1MiB")
    (first,) = Spec().ranks(near.engine)
    await save(store, [first])
    (other,) = Spec(**second).ranks(near.engine, name="other")
    assert await store.match_prefix(KEYS, [other.cache.layout]) == 0
    assert not any(await store.get_blocks(KEYS, other.cache, other.blocks))
    store.declare_same(first.cache, other.cache)
    await assert_loads(store, [other])


@any_transport
@pytest.mark.parametrize(
    ("axes", "shape", "shard", "engines"),
    [("block ...", (1, 1, 4, 2), None, 2), ("block token head dim", (1, 4, 1, 2), kvflow.Shard(0, 1, 1), 1)],
    ids=["other unnamed axes", "a shard beside none"],
)
async def test_caches_that_only_fit_each_other_are_not_converted(fleet, axes, shape, shard, engines):
    writer, one = await fleet.client("1MiB")
    reader, other = (writer, one) if engines == 1 else await fleet.client()
    keys = one.engine.register_cache("K", [np.ones((1, 4, 1, 2))], axes=axes)
    values = other.engine.register_cache("V", [np.zeros(shape)], axes=axes, shard=shard)
    await writer.put_blocks(["key"], keys, [0])
    assert await reader.get_blocks(["key"], values, [0]) == [False]


@any_transport
async def test_a_match_does_not_promise_to_convert_layers_that_share_a_tensor(fleet):
    (writer, one), (asker, other) = await fleet.client("1MiB"), await fleet.client()

    def register(engine, shard):
        layers = dict.fromkeys("ab", np.ones((1, 4, len(shard.held), 2)))
        return engine.register_cache(str(shard), layers, axes="block token head dim", shard=shard)

    for rank in range(2):
        await writer.put_blocks(["key"], register(one.engine, kvflow.Shard(rank, 2, 2)), [0])
    whole = register(other.engine, kvflow.Shard(0, 1, 2))
    for store in writer, asker:
        assert await store.match_prefix(["key"], [whole.layout]) == 0
