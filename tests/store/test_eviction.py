"""What a full node gives up, and what it keeps."""

import asyncio

import numpy as np
import pytest
from support import WAIT_TIMEOUT, any_transport

import kvflow

from .values import hits, keys_in, put, until_all_see

pytestmark = any_transport

KEYS = keys_in(range(8))


async def test_eviction_takes_the_least_recent_and_a_prefixs_tail(fleet):
    store, _ = await fleet.client(capacity=8 * 1024)
    value = bytes(1024)

    async def held():
        return "".join(key for key, there in zip(KEYS, await store.exists(KEYS), strict=True) if there)

    assert await store.batch_put([*KEYS, "ninth"], [value] * 9) == ["stored"] * 8 + ["full"]
    assert await store.put("huge", bytes(8 * 1024 + 1)) == "full"
    assert await held() == "01234567"
    await store.put("a", value * 2)
    assert await held() == "012345"
    await store.get(KEYS[5])
    assert await store.put(KEYS[4], value, pin=1000) == "exists"
    await store.put("b", value)
    assert await held() == "01245"
    assert await store.put("all", value * 8) == "full"
    assert await held() == "01245"
    assert await store.put("most", value * 7) == "stored"
    assert await held() == "4"


async def test_keys_that_came_back_outlive_a_scan(fleet):
    store, _ = await fleet.client(capacity=100 * 2048)
    await put(store, keys_in(range(20)))
    assert await hits(store, keys_in(range(20))) == 20
    await put(store, keys_in(range(20, 50)))
    for first in range(200, 320, 10):
        await put(store, keys_in(range(first, first + 10)))
    assert await store.exists(keys_in(range(50))) == [True] * 20 + [False] * 30


async def test_a_pin_runs_out(fleet):
    store, _ = await fleet.client(capacity=8 * 2048)
    await put(store, KEYS[:4], pin=0.05)
    await put(store, KEYS[4:], pin=1000)
    async with asyncio.timeout(WAIT_TIMEOUT):
        while "full" in await put(store, keys_in(range(10, 14))):
            await asyncio.sleep(0.01)
    assert await store.exists(KEYS) == [False] * 4 + [True] * 4


async def save_in_chunks(fleet, between):
    """Each chunk comes from another client, with `between` other puts after it."""
    writers = [await fleet.client() for _ in range(2)]
    caches = [near.engine.register_cache("kv", [np.zeros((60, 256), "uint8")]) for _, near in writers]
    store, keys = writers[0][0], kvflow.block_keys(range(300), 1)
    for chunk in range(5):
        await writers[chunk % 2][0].put_blocks(keys[chunk * 60 :][:60], caches[chunk % 2], range(60))
        await put(store, keys_in(range(chunk * between, (chunk + 1) * between)), 256)
    return store, keys


async def test_a_prompt_that_is_saved_in_chunks_loses_its_tail_first(fleet):
    await fleet.client(capacity=900 * 256)
    store, keys = await save_in_chunks(fleet, 60)
    first = 1000
    while any(held := await store.exists(keys)):
        assert held == sorted(held, reverse=True)
        await put(store, keys_in(range(first, first := first + 10)), 256)


async def test_on_several_nodes_the_chunks_of_a_prompt_age_as_one(fleet):
    """By their own ages, the last would outlive the first by 6,000 puts."""
    for _ in range(3):
        await fleet.client(capacity=4000 * 256)
    store, keys = await save_in_chunks(fleet, 1500)
    first, puts_while_broken = 10000, 0
    while any(held := await store.exists(keys)):
        await put(store, keys_in(range(first, first := first + 100)), 256)
        puts_while_broken += 100 * (not all(held))
    assert 0 < puts_while_broken < 3000


async def test_a_put_goes_to_the_next_node_before_it_says_full(fleet):
    nodes = [(await fleet.client(capacity=2 * 2048))[0] for _ in range(4)]
    store, _ = await fleet.client()
    for key in KEYS:
        assert await put(store, [key], pin=1000) == ["stored"]
    assert await put(store, ["8"]) == ["full"]
    await until_all_see(4, nodes[0])
    assert await hits(nodes[0], KEYS) == await store.match_prefix(KEYS) == 8


@pytest.mark.parametrize("use", ["get", "match_prefix"])
async def test_the_spare_of_a_hot_key_is_not_evicted(fleet, use):
    nodes = [(await fleet.client(capacity=100 * 2048, store={"drain_timeout": 0}))[0] for _ in range(3)]
    (store, _), hot = await fleet.client(), keys_in(range(30))
    await put(store, hot, replicas=2)
    for first in range(100, 1600, 30):
        await put(store, keys_in(range(first, first + 30)))
        assert await (hits(store, hot) if use == "get" else store.match_prefix(hot)) == 30
    await nodes[0].close()
    assert await hits(store, hot) == 30
