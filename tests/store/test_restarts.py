"""Nodes stop, die and come back. What was stored is found, and what was removed stays removed."""

import asyncio
import ctypes
import os

import numpy as np
import pytest
from support import any_transport, eventually, started, still_pending, tcp_only

import kvflow

from .values import behind_a_relay, hits, keys_in, put, until_all_see

KEYS = keys_in(range(200))
NO_DRAIN = {"drain_timeout": 0}


async def nodes_at(fleet, hosts, capacity="4MiB", store=NO_DRAIN):
    nodes = [(await fleet.client(capacity, store, listen=f"127.0.0.{host}:0"))[0] for host in hosts]
    await until_all_see(len(nodes), *nodes)
    return nodes


def held_by(nodes):
    return sum(node.stats()["keys"] for node in nodes)


async def cut_off_node(fleet):
    """A node that reaches the registry through a relay."""
    relay = await fleet.lab.relay(fleet.url.removeprefix("tcp://"))
    return (await fleet.client("4MiB", registry=relay.address))[0], relay


async def test_a_node_serves_while_its_gil_is_held(fleet, tmp_path):
    node, (store, _) = await fleet.node(), await fleet.client()
    await put(store, KEYS[:100])
    first, second = tmp_path / "first", tmp_path / "second"
    os.mkfifo(first), os.mkfifo(second)

    def block(side):
        # Opening a pipe waits for its other end, and `PyDLL` keeps the GIL meanwhile.
        for path in first, second:
            os.close(ctypes.PyDLL(None).open(bytes(path), os.O_RDONLY))

    blocked = node.run(block)
    await asyncio.to_thread(first.write_bytes, b"")
    try:
        assert await put(store, KEYS) == ["exists"] * 100 + ["stored"] * 100
        assert await hits(store, KEYS) == await store.match_prefix(KEYS) == 200
        assert all(await store.remove(KEYS))
    finally:
        await asyncio.to_thread(second.write_bytes, b"")
    await blocked


@any_transport
async def test_what_another_node_took_is_found_once_its_home_is_back(fleet):
    home, _ = await fleet.node(), await fleet.node()
    store, _ = await fleet.client()
    await home.freeze()
    assert await put(store, KEYS, timeout=2) == ["stored"] * 200
    home.thaw()
    fresh, _ = await fleet.client()
    assert await hits(fresh, KEYS) == await fresh.match_prefix(KEYS) == sum(await fresh.exists(KEYS)) == 200


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_rolling_restart_loses_nothing_even_for_a_moment(fleet, replicas):
    nodes, (store, near) = await nodes_at(fleet, [1] * 3, store={}), await fleet.client()
    cache = near.engine.register_cache("kv", [rows := np.random.default_rng(0).random((400, 64))])
    await put(store, KEYS, replicas=replicas)
    await store.put_blocks(KEYS, cache, range(200), replicas=replicas)
    for _ in range(3):
        closing = await started(nodes.pop(0).close())
        while not closing.done():
            assert await hits(store, KEYS) == await store.match_prefix(KEYS, [cache.layout]) == 200
        await closing
        assert held_by(nodes) == 400 * replicas
        nodes.append((await fleet.client("4MiB"))[0])
        await until_all_see(3, store, *nodes)
    assert all(await store.get_blocks(KEYS, cache, range(200, 400))) and np.array_equal(
        rows[:200], rows[200:]
    )


@any_transport
async def test_a_drain_hands_over_the_hottest_and_evicts_nothing_hotter(fleet):
    leaving, _ = await fleet.client(200 * 2048)
    for first in range(0, 200, 10):
        await put(leaving, KEYS[first : first + 10], pin=1000 * (first == 0))
    await hits(leaving, KEYS[50:60])
    staying, _ = await fleet.client(40 * 2048)
    await until_all_see(2, leaving)
    await leaving.close()
    held = [int(key) for key, there in zip(KEYS, await staying.exists(KEYS), strict=True) if there]
    assert held == [*range(10), *range(50, 60), *range(180, 200)]
    assert await put(staying, keys_in(range(300, 340))) == ["stored"] * 30 + ["full"] * 10


@any_transport
async def test_a_drain_does_not_count_on_a_node_that_is_leaving_too(fleet):
    nodes = []
    for _ in range(2):
        nodes.append((await fleet.client("4MiB"))[0])
        await until_all_see(len(nodes), *nodes)
        await put(nodes[0], KEYS)  # Those whose home is the second then lie on both.
    staying, _ = await fleet.client("4MiB")
    await until_all_see(3, *nodes)
    nodes[1]._node.refuse_values()
    await nodes[0].close()
    assert held_by([staying]) == 200


@any_transport
async def test_a_silent_node_does_not_use_up_a_drain(fleet):
    leaving, _ = await fleet.client("4MiB", {"drain_timeout": 4})
    await put(leaving, KEYS)
    silent, (staying, _) = await fleet.node(), await fleet.client("4MiB")
    await until_all_see(3, leaving)
    await silent.freeze()
    await leaving.close()
    silent.thaw()
    assert held_by([staying]) == 200


@any_transport
async def test_a_node_that_may_have_missed_removals_hands_nothing_over(fleet, caplog):
    away, relay = await cut_off_node(fleet)
    await put(away, KEYS, replicas=2)
    other, _ = await fleet.client("4MiB")
    await until_all_see(2, away)
    await relay.cut()
    await until_all_see(1, other)
    await other.remove(KEYS)
    assert not await away._service._repair()
    await away.close()
    assert held_by([other]) == 0 and "no longer list this one" in caplog.text


@any_transport
async def test_a_node_that_leaves_just_after_its_return_catches_up_and_hands_over(fleet):
    away, relay = await cut_off_node(fleet)
    await put(away, KEYS)
    other, (store, _) = await fleet.node(), await fleet.client()
    await until_all_see(2, away, store)
    await relay.cut()
    await until_all_see(1, store)
    await store.remove(KEYS[::2])
    await other.freeze()  # So that it cannot catch up before it closes.
    relay.restore()
    await until_all_see(2, store)
    closing = await started(away.close())
    assert await still_pending(closing)
    other.thaw()
    await closing
    assert await store.exists(KEYS) == [False, True] * 100


@any_transport
async def test_a_node_hands_its_values_over_while_the_registry_is_down(fleet):
    leaving, _ = await fleet.client("4MiB")
    await put(leaving, KEYS)
    staying, _ = await fleet.client("4MiB")
    await until_all_see(2, leaving)
    await fleet.registry.close()
    await eventually(lambda: not leaving._lowlevel.membership.in_touch)
    await leaving.close()
    assert held_by([staying]) == 200


@any_transport
async def test_a_member_that_has_not_heard_of_a_node_cannot_make_sure_of_a_removal(fleet):
    relay = await fleet.lab.relay(fleet.url.removeprefix("tcp://"))
    (first, _), (late, _) = await fleet.client("4MiB"), await fleet.client(registry=relay.address)
    relay.inbound.pause()
    await fleet.client("4MiB")
    await until_all_see(2, first)
    await put(first, KEYS)
    with pytest.raises(kvflow.PeerLostError, match="could not make sure"):
        await late.remove(KEYS, timeout=0.3)
    removing = await started(late.remove(KEYS))
    relay.inbound.resume()
    await removing
    assert not any(await first.exists(KEYS))


@any_transport
async def test_a_removal_by_layout_covers_a_node_that_joins_during_it(fleet):
    relay = await fleet.lab.relay(fleet.url.removeprefix("tcp://"))
    (first, _), (late, near) = await fleet.client("4MiB"), await fleet.client(registry=relay.address)
    relay.inbound.pause()
    second, other = await fleet.client("4MiB")
    await until_all_see(2, first)
    own, theirs = (side.engine.register_cache("kv", [np.ones((1, 8))]) for side in (near, other))
    await eventually(lambda: not second._service._behind)
    first._node.refuse_values()
    assert await second.put_blocks(["key"], theirs, [0]) == ["stored"]
    removing = await started(late.remove(["key"], layouts=[own.layout]))
    relay.inbound.resume()
    assert await removing == [True] and held_by([second]) == 0


@any_transport
async def test_replicas_that_a_put_could_not_make_are_made_later(fleet):
    silent, (node, _) = await fleet.node(), await fleet.client("4MiB", NO_DRAIN)
    await until_all_see(2, node)
    store, _ = await fleet.client()
    await asyncio.sleep(1.5)  # No round of repairs is still due from the joins.
    await silent.freeze()
    assert await put(store, KEYS, replicas=2, timeout=2) == ["stored"] * 200
    silent.thaw()
    await silent.run(lambda side: eventually(lambda: held_by([side.store]) == 200))


@any_transport
async def test_a_drain_that_no_node_answers_says_so(fleet, caplog):
    leaving, _ = await fleet.client("4MiB", {"drain_timeout": 0.2})
    await put(leaving, KEYS)
    other = await fleet.node()
    await until_all_see(2, leaving)
    await other.freeze()
    await leaving.close()
    other.thaw()
    assert "leaves some values behind" in caplog.text


@any_transport
async def test_a_drain_ends_at_its_timeout(fleet, tmp_path, caplog):
    options = {"drain_timeout": 0.2, "disk": tmp_path, "disk_capacity": "8MiB", "disk_write_rate": "1KiB/s"}
    leaving, _ = await fleet.client("4MiB", options)
    await put(leaving, KEYS)
    await leaving.close()
    assert "leaves some values behind: handing them over: timed out after 0.2 s" in caplog.text


@tcp_only
async def test_a_key_that_is_removed_on_its_way_to_another_node_stays_removed(fleet):
    _, relay = await behind_a_relay(fleet, "32MiB")
    store, near = await fleet.client()
    await store.exists(KEYS)  # This engine dials first, and so through the relay.
    leaving = await kvflow.Store(near.engine, capacity="64MiB").start()
    store, _ = await fleet.client()
    await put(store, KEYS, 20_000)
    relay.outbound.pause(after=1 << 19)
    closing = await started(leaving.close())
    await relay.outbound.holding()
    removing = await started(store.remove(KEYS[::2]))
    relay.outbound.resume()
    assert all(await removing)
    await closing
    assert await store.exists(KEYS) == [False, True] * 100 and await hits(store, KEYS, 20_000) == 100


@any_transport
async def test_replicas_lie_on_different_hosts(fleet):
    nodes, (store, _) = await nodes_at(fleet, [2, 2, 2, 3, 3]), await fleet.client()
    await put(store, KEYS, replicas=2)
    assert held_by(nodes[:3]) == held_by(nodes[3:]) == 200


@any_transport
async def test_lost_replicas_are_made_again_and_spread_to_a_new_host(fleet):
    nodes, (store, _) = await nodes_at(fleet, [2, 2, 2]), await fleet.client()
    await put(store, KEYS, replicas=2)
    await nodes.pop().close()
    await eventually(lambda: held_by(nodes) == 400)
    elsewhere, _ = await fleet.client("4MiB", listen="127.0.0.3:0")
    await eventually(lambda: held_by([elsewhere]) == 200)
    for node in nodes:
        await node.close()
    assert await hits(store, KEYS) == 200


@any_transport
async def test_repairs_keep_to_their_rate(fleet):
    first, _ = await fleet.client("4MiB", NO_DRAIN | {"repair_rate": "1KiB/s"})
    await put(first, KEYS, replicas=2)
    second, _ = await fleet.client("4MiB")
    await eventually(lambda: held_by([second]))
    everything = await started(eventually(lambda: held_by([second]) > 20))
    assert await still_pending(everything, seconds=0.3)
    everything.cancel()


@any_transport
@pytest.mark.parametrize("replaced", [False, True], ids=["told by a node that was there", "by its successor"])
async def test_a_node_that_was_away_learns_what_was_removed(fleet, replaced):
    (away, relay), (other, _) = await cut_off_node(fleet), await fleet.client("4MiB")
    store, _ = await fleet.client()
    await put(store, KEYS, replicas=2)
    await relay.cut()
    await until_all_see(1, store)
    await store.remove(keys_in(range(1000, 11000)))  # The next comes on a later page.
    assert all(await store.remove(KEYS[:150]))
    await put(store, KEYS[100:150])
    if replaced:
        successor, _ = await fleet.client("4MiB")
        await eventually(lambda: not successor._service._behind)
        await until_all_see(2, other)
        await other.close()
        await until_all_see(1, store)
    relay.restore()
    await until_all_see(2, store)
    for member in store, away:
        assert await member.exists(KEYS) == [False] * 100 + [True] * 100


@any_transport
async def test_a_node_that_was_away_does_not_take_the_word_of_one_that_is_behind_too(fleet):
    away, relay = await cut_off_node(fleet)
    await put(away, KEYS)
    informed, (store, _) = await fleet.node(), await fleet.client()
    await relay.cut()
    await until_all_see(1, store)
    await store.remove(KEYS)
    await informed.freeze()
    await fleet.client("4MiB")
    relay.restore()
    await until_all_see(3, store)
    assert not await away._service._catch_up() and away._node.paused
    informed.thaw()
    await eventually(lambda: not away._node.paused)
    assert held_by([away]) == 0


@any_transport
async def test_a_node_that_missed_more_removals_than_are_kept_drops_its_values(fleet):
    away, relay = await cut_off_node(fleet)
    await put(away, KEYS)
    other, _ = await fleet.client("4MiB")
    await relay.cut()
    await until_all_see(1, other)
    await other.remove(KEYS[:1])
    many = keys_in(range(1000, 1000 + 65536))
    for _ in range(9):
        await other.remove(many)
    relay.restore()
    await until_all_see(2, other)
    assert not any(await other.exists(KEYS))


@any_transport
async def test_a_removal_that_is_not_sure_says_so(fleet, tmp_path):
    store, _ = await fleet.client()
    with pytest.raises(kvflow.PeerLostError, match=r"could not make sure.*no node"):
        await store.remove(["1"])
    frozen, (node, _) = await fleet.node(), await fleet.client("1MiB")
    await until_all_see(2, store)
    await put(store, ["1"], replicas=2)
    await frozen.freeze()
    with pytest.raises(kvflow.PeerLostError, match=r"could not make sure.*did not confirm"):
        await store.remove(["1"], timeout=0.5)
    assert held_by([node]) == 0
    frozen.thaw()
    await store.remove(["1"])
    durable, _ = await fleet.client("1MiB", {"disk": tmp_path, "disk_capacity": "8MiB"})
    await until_all_see(3, store, node)
    await durable.close()
    await until_all_see(2, store, node)
    for client in store, (await fleet.client())[0]:
        with pytest.raises(kvflow.PeerLostError, match=r"could not make sure.*with a disk is away"):
            await client.remove(["1"])
    await fleet.client("1MiB", {"disk": tmp_path, "disk_capacity": "8MiB"})
    await until_all_see(3, store, node)
    await frozen.run(lambda side: until_all_see(3, side.store))
    assert await store.remove(["1"]) == [False]
