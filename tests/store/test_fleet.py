"""Several nodes and writers, which join, die and freeze. The answer is right bytes or a miss."""

import asyncio
import collections
import itertools
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
from registry.servers import KINDS, server_of
from support import WAIT_TIMEOUT, any_transport, eventually, noise, outcome, plain_tcp_only, started, tcp_only

import kvflow

from .values import behind_a_relay, hits, keys_in, put


@any_transport
async def test_joins_lose_no_key_and_keys_spread_by_capacity(fleet):
    client, _ = await fleet.client()
    nodes, keys = [], []
    for number in range(32):
        nodes.append((await fleet.client(capacity=(2 if number % 2 else 1) << 20))[0])
        await eventually(lambda: client.stats()["nodes"] == len(nodes))
        keys += (fresh := keys_in(range(len(keys), len(keys) + 20)))
        assert set(await put(client, fresh, 100)) == {"stored"}
    assert await hits(client, keys, 100) == len(keys)
    assert all(await client.remove(keys))
    await put(client, keys_in(range(9600)), 1)
    shares = [node.stats()["keys"] / (400 if number % 2 else 200) for number, node in enumerate(nodes)]
    assert min(shares) > 0.6 and max(shares) < 1.4

    async def messages(call):
        before = client.stats()["messages"]
        await call
        return client.stats()["messages"] - before

    assert await messages(client.exists(["7"])) == 1
    assert await messages(client.exists(["absent"])) <= 1 + len(nodes)
    assert await messages(client.match_prefix(keys_in(range(9500, 9756)))) <= 2 * len(nodes)


@pytest.mark.parametrize("fate", ["kill", "freeze"])
async def test_a_lost_node_costs_misses_or_nothing_with_two_replicas(fleet, fate):
    nodes = [await fleet.node() for _ in range(3)]
    store, _ = await fleet.client()
    once, twice = keys_in(range(90)), keys_in(range(100, 190))
    await put(store, once)
    lost = (await nodes[0].run(lambda side: side.store.stats()))["keys"]
    await put(store, twice, replicas=2)
    await getattr(nodes[0], fate)()
    assert await hits(store, twice, timeout=3) == 90
    assert await hits(store, once, timeout=3) == 90 - lost < 90
    assert set(await put(store, once, timeout=3)) == {"stored", "exists"}
    assert await hits(store, once, timeout=3) == 90


async def test_nodes_join_and_die_under_load(fleet):
    nodes, (store, _) = [await fleet.node("1MiB")], await fleet.client()
    counts, draw = collections.Counter(), random.Random(6)

    async def work():
        while True:
            keys = keys_in(draw.sample(range(300), 12))
            counts.update(await put(store, keys, 20_000, replicas=draw.randint(1, 2)))
            counts.update(hit=await hits(store, keys_in(draw.sample(range(300), 12)), 20_000), batch=1)

    workers = [asyncio.create_task(work()) for _ in range(4)]
    for _ in range(4):
        nodes.append(await fleet.node("1MiB"))
        goal = counts["batch"] + 20
        await eventually(lambda goal=goal: counts["batch"] > goal or any(task.done() for task in workers))
        await nodes.pop(0).kill()
    for task in workers:
        task.cancel()
    assert all(
        isinstance(end, asyncio.CancelledError) for end in await asyncio.gather(*map(outcome, workers))
    )
    assert counts["hit"] > 0 and counts["stored"] > 300


@tcp_only
async def test_a_read_in_progress_keeps_its_values(fleet):
    node, relay = await behind_a_relay(fleet, 5000 * 2048)
    store, _ = await fleet.client()
    keys = keys_in(range(5000))
    await put(store, keys)
    relay.inbound.pause(after=1 << 20)
    reading = await started(hits(store, keys[:4000]))
    await relay.inbound.holding()
    results = await node.run(lambda side: put(side.store, keys_in(range(5000, 10_000))))
    assert collections.Counter(results) == {"stored": 1000, "full": 4000}
    await node.run(lambda side: side.store.remove(keys))
    assert (
        await node.run(lambda side: put(side.store, keys_in(range(5000, 10_000))))
        == ["exists"] * 1000 + ["full"] * 4000
    )
    relay.inbound.resume()
    assert await reading == 4000
    await store.remove(keys_in(range(5000, 10_000)))
    await fleet.until_empty(node)


@tcp_only
@pytest.mark.parametrize("fate", ["finish", "kill", "time out"])
async def test_two_writers_of_the_same_keys_leave_whole_values(fleet, fate):
    node, relay = await behind_a_relay(fleet, "32MiB")
    writer, keys = await fleet.node(0), keys_in(range(1000))
    relay.outbound.pause(after=1 << 20)
    slow = writer.run(
        lambda side: side.store.batch_put(keys, [b"a" * 4096] * 1000, timeout=1 if fate == "time out" else 20)
    )
    await relay.outbound.holding()
    if fate == "kill":
        await writer.kill()
        relay.outbound.resume()
    elif fate == "time out":
        assert set(await slow) == {"failed"}
    if fate != "finish":
        await fleet.until_empty(node)
    assert set(await node.run(lambda side: side.store.batch_put(keys, [b"b" * 4096] * 1000))) == {"stored"}
    relay.outbound.resume()
    if fate == "finish":
        assert set(await slow) == {"exists"}
    store, into = (await fleet.client())[0], np.zeros((1000, 4096), np.uint8)
    assert all(await store.batch_get(keys, list(into))) and (into == ord("b")).all()
    assert (await node.run(lambda side: side.store.stats()))["used_nbytes"] == 1000 * 4096


@any_transport
@pytest.mark.parametrize("kind", [pytest.param(kind, marks=pytest.mark.heavy) for kind in KINDS])
async def test_a_store_outlives_its_registry(fleet, kind, tmp_path):
    async with server_of(kind, tmp_path) as registry:
        options = {"registry": registry.url, "liveness": 4}
        node = await fleet.node(**options)
        old, near = await fleet.client(**options)
        await put(old, keys_in(range(10)))
        registry.kill()
        assert await hits(old, keys_in(range(10))) == 10
        await registry.start()
        fresh, other = await fleet.client(**options)
        await eventually(lambda: fresh.stats()["nodes"])
        assert await put(fresh, keys_in(range(5, 15))) == ["exists"] * 5 + ["stored"] * 5
        assert await hits(fresh, keys_in(range(20))) == 15
        await asyncio.gather(
            near.engine.close(), other.engine.close(), node.run(lambda side: side.engine.close())
        )


@any_transport
async def test_the_command_runs_a_node_until_sigterm(fleet):
    command = [sys.executable, "-m", "kvflow", "store", "--capacity", "2MiB", "--registry", fleet.url]
    store, _ = await fleet.client()
    with subprocess.Popen(
        [*command, "--listen", "127.0.0.1:0"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as node:
        try:
            await eventually(lambda: store.stats()["nodes"] == 1)
            assert await put(store, ["1"]) == ["stored"] and await hits(store, ["1"]) == 1
            assert node.stdout.readline().startswith("Store node with 2MiB at 127.0.0.1:")
            node.send_signal(signal.SIGTERM)
            await eventually(lambda: node.poll() is not None and store.stats()["nodes"] == 0)
            assert (node.returncode, node.stderr.read()) == (0, "")
        finally:
            node.kill()
    done = subprocess.run(
        [*command, "--capacity", "2 bushels"], capture_output=True, text=True, timeout=WAIT_TIMEOUT
    )
    assert done.returncode == 1 and "capacity must be" in done.stderr


@pytest.mark.heavy
@plain_tcp_only
async def test_a_value_above_four_gibibytes(fleet):
    piece, count = noise(4, 1 << 20), 4097
    await fleet.node(count + 1 << 20)
    store, _ = await fleet.client()
    assert (
        await store.batch_put(["before", "huge", "after"], [b"<", [piece] * count, b">"], timeout=100)
        == ["stored"] * 3
    )
    into = np.empty((count, 1 << 20), np.uint8)
    assert await store.batch_get(["huge"], [into], timeout=100) == [True]
    assert all(np.array_equal(row, piece) for row in into)
    assert (await store.get("before"), await store.get("after")) == (b"<", b">")


@any_transport
@pytest.mark.parametrize("capacity", [1 << 20, 12_000], ids=["roomy", "tight"])
async def test_random_calls_agree_with_a_dict(fleet, capacity):
    """With room, exactly. Without, a key may also have been evicted, unless it is pinned."""
    nodes = [(await fleet.client(capacity=capacity))[0]]
    store, draw, model, pinned = nodes[0], random.Random(capacity), {}, set()
    versions = itertools.count()
    for step in range(600):
        if step % 200 == 100 and capacity > 12_000:
            nodes.append((await fleet.client(capacity=capacity))[0])
            await eventually(lambda: store.stats()["nodes"] == len(nodes))
        keys, rule = (
            keys_in(draw.sample(range(40), draw.randint(0, 6))),
            draw.choice(["put", "put", "get", "remove"]),
        )
        there = await store.exists(keys)
        for key, held in zip(keys, there, strict=True):
            assert held == (key in model) or (capacity == 12_000 and not held and key not in pinned)
            if not held:
                model.pop(key, None)
        assert await store.match_prefix(keys) == [*there, False].index(False)
        if rule == "put":
            pin = 1000 * (draw.random() < 0.05)
            values = [
                model.get(key) or noise(next(versions), draw.randint(1, 2500)).tobytes() for key in keys
            ]
            for key, value, result in zip(
                keys, values, await store.batch_put(keys, values, pin=pin), strict=True
            ):
                assert (
                    result == ("stored" if key not in model else "exists")
                    or (result == "full" and capacity == 12_000)
                    or (result == "stored" and len(nodes) > 1)
                )
                if result != "full":
                    model[key] = value
                    pinned |= {key} if pin else set()
        elif rule == "get":
            assert [await store.get(key) for key in keys] == [model.get(key) for key in keys]
        else:
            assert await store.remove(keys) == [model.pop(key, None) is not None for key in keys]
            pinned -= set(keys)
    await store.remove(keys_in(range(40)))
    await eventually(lambda: not any(node.stats()["used_nbytes"] for node in nodes))


@any_transport
@pytest.mark.parametrize("count", [48, 100])
async def test_what_is_reported_stored_can_be_found_when_replicas_do_not_fit(fleet, count):
    for _ in range(2):
        store, _ = await fleet.client(capacity=32 * 2048)
    keys = keys_in(range(count))
    results = await put(store, keys, replicas=2)
    assert results[:32] == ["stored"] * 32 and "full" in results
    assert all(
        held for held, result in zip(await store.exists(keys), results, strict=True) if result == "stored"
    )


@tcp_only
async def test_a_node_that_stalls_in_mid_transfer_leaves_time_for_its_replica(fleet):
    (_, relay), _ = await behind_a_relay(fleet, "32MiB"), await fleet.node()
    (store, _), keys = await fleet.client(), keys_in(range(64))
    await put(store, keys, 100_000, replicas=2)
    relay.inbound.pause(after=100_000)
    assert await hits(store, keys, 100_000, timeout=3) == 64


@any_transport
async def test_one_calls_haste_does_not_cut_off_a_node_for_others(fleet):
    node, (store, _) = await fleet.node(), await fleet.client()
    await put(store, ["1"])
    await node.freeze()
    assert await hits(store, ["1"], timeout=0.5) == 0
    node.thaw()
    assert await hits(store, ["1"]) == 1


@any_transport
async def test_a_store_that_is_closed_while_it_starts_leaves_no_node(fleet):
    client, near = await fleet.client()
    node = kvflow.Store(near.engine, capacity="1MiB")
    await asyncio.gather(node.start(), node.start(), node.close())
    await eventually(lambda: client.stats()["nodes"] == 0)
    assert near.engine.stats()["grants"] == 0
