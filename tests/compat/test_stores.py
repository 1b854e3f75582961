"""What both compatible stores promise between real processes: users' programs, and nodes that come and go."""

import asyncio

import numpy as np
import pytest
from support import any_transport, eventually

import kvflow

from .hosts import process
from .stores import Paged, call, join, memcache, mooncake, nodes_seen

pytestmark = any_transport

KEYS = ["a", "b", "c"]
LAYERS = [128 << 10, 16 << 10] * 3


def put_and_get(side, memory, registered):
    """Blocks 0 to 2 of one pool, by layers, into blocks 3, 0 and 1 of another."""
    store, rng = side.store, np.random.default_rng(0)
    source, target = (Paged(LAYERS, 4, kind) for kind in memory.split("/"))
    for pool in source, target:
        pool.fill(rng)
        assert not registered or pool.register(store) == {0}
    sent, untouched = source.blocks(), target.blocks()[2]
    try:
        if hasattr(store, "init"):
            assert store.batch_put_from_layers(KEYS, *source.pieces([0, 1, 2]), 0) == [0] * 3
            assert store.batch_get_into_layers([*KEYS, "d"], *target.pieces([3, 0, 1, 2]), 1) == [0, 0, 0, -1]
        else:
            assert store.batch_put_from_multi_buffers(KEYS, *source.pieces([0, 1, 2])) == [0] * 3
            got = store.batch_get_into_multi_buffers([*KEYS, "d"], *target.pieces([3, 0, 1, 2]))
            assert got == [sum(LAYERS)] * 3 + [-704]
    finally:
        assert store.close() == 0
    assert target.blocks() == [sent[1], sent[2], untouched, sent[0]]
    return sent[:3]


async def member(fleet, library, *args):
    child = await process(fleet.lab)
    await child.run(join, library, fleet.url, *args)
    return child


@pytest.mark.parametrize(
    ("library", "protocol", "memory", "registered"),
    [
        (mooncake, "tcp", "host/host", False),
        (memcache, "host_rdma", "shared/host", True),
        (mooncake, "ascend", "npu/npu", False),
        (memcache, "device_sdma", "npu/npu", True),
        (mooncake, "rdma", "cuda/cuda", True),
        (mooncake, "ascend", "npu+host/host+npu+pinned", True),
        pytest.param(memcache, "host_rdma", "host+cuda/cuda+host", False, marks=pytest.mark.heavy),
        pytest.param(mooncake, "tcp", "cuda_pinned/cuda_vmm", False, marks=pytest.mark.heavy),
        pytest.param(memcache, "device_rdma", "cuda/host", False, marks=pytest.mark.heavy),
        pytest.param(mooncake, "ascend", "pinned/npu", True, marks=pytest.mark.heavy),
        pytest.param(mooncake, "tcp", "npu/pinned", True, marks=pytest.mark.heavy),
        pytest.param(memcache, "host_tcp", "host/npu", False, marks=pytest.mark.heavy),
    ],
)
async def test_layers_come_back_into_other_blocks(fleet, library, protocol, memory, registered):
    node = await member(fleet, library, 4 << 20, protocol)
    client = await member(fleet, library, 0, protocol)
    sent = await client.run(put_and_get, memory, registered)
    assert await node.run(call, "get_batch", KEYS) == sent


async def until_it_sees(child, count):
    await child.run(lambda side: eventually(lambda: nodes_seen(side.store) == count))


async def test_a_join_changes_no_value_and_a_death_revives_none(fleet):
    keys = [str(number) for number in range(64)]
    first = await member(fleet, mooncake)
    assert await first.run(call, "put_batch", keys, [b"old"] * 64) == 0
    second = await member(fleet, mooncake)
    assert await second.run(call, "put_batch", keys, [b"ignored"] * 64) == 0
    assert await second.run(call, "get_batch", keys) == [b"old"] * 64
    assert await second.run(call, "upsert_batch", keys, [b"newer"] * 64) == 0
    await until_it_sees(first, 2)
    assert await first.run(call, "get_batch", keys) == [b"newer"] * 64
    await second.kill()
    assert set(await first.run(call, "get_batch", keys)) == {b"newer", b""}


@pytest.mark.parametrize("change", ["remove", "upsert", "remove_all"])
async def test_a_node_that_was_out_of_touch_brings_back_no_replaced_value(fleet, change):
    relay = await fleet.lab.relay(fleet.url.removeprefix("tcp://"))
    absent = await process(fleet.lab)
    await absent.run(join, mooncake, relay.address)
    assert await absent.run(call, "put_batch", KEYS, [b"old"] * 3) == 0
    client = await member(fleet, mooncake, 0)
    assert await client.run(call, "get", "a") == b"old"
    await relay.cut()
    await until_it_sees(client, 0)
    assert await client.run(call, "remove_all", True) == -800  # No node is there to remember it.
    await member(fleet, mooncake)
    await until_it_sees(client, 1)
    arguments, code, left = {
        "remove": (("a", True), -704, [b"", b"old", b"old"]),
        "upsert": (("a", b"new"), 0, [b"new", b"old", b"old"]),
        "remove_all": ((True,), 0, [b""] * 3),
    }[change]
    assert await client.run(call, change, *arguments) == code
    relay.restore()
    await until_it_sees(client, 2)
    assert await client.run(call, "get_batch", KEYS) == left


@pytest.mark.parametrize("library", [mooncake, memcache])
async def test_values_outlive_a_restart_of_the_registry(lab, library):
    address, keys = lab.silent_address(), [str(number) for number in range(32)]
    members = [await process(lab) for _ in range(2)]
    async with kvflow.Registry(address):
        for child in members:
            await child.run(join, library, address)
        for key in keys:
            assert await members[1].run(call, "put", key, key.encode()) == 0
    for child in members:
        await child.run(lambda side: eventually(lambda: side.store.is_exist("0") < 0))
    async with kvflow.Registry(address):
        for child in members:
            await child.run(lambda side: eventually(lambda: side.store.is_exist("0") >= 0))
            assert await child.run(call, "get_batch", keys) == [key.encode() for key in keys]


@pytest.mark.parametrize(("library", "code"), [(mooncake, -900), (memcache, -3017)])
async def test_a_member_that_is_out_of_touch_serves_and_takes_nothing(fleet, library, code):
    def until_it_gives(side, *expected):
        return eventually(lambda: side.store.is_exist("a") in expected)

    def native_value(side):
        return side.store._client._member().store.get("a")

    relay = await fleet.lab.relay(fleet.url.removeprefix("tcp://"))
    absent = await process(fleet.lab)
    await absent.run(join, library, relay.address)
    assert await absent.run(call, "put", "a", b"old") == 0
    assert await absent.run(native_value) == b"old"
    await relay.cut()
    await absent.run(until_it_gives, code)
    other = await member(fleet, library)
    await until_it_sees(other, 1)
    assert await other.run(call, "put", "a", b"new") == 0
    assert await absent.run(call, "get", "a") == b""
    assert await absent.run(call, "put", "b", b"unseen") == await absent.run(call, "remove", "a") == code
    relay.restore()
    await absent.run(until_it_gives, 0, 1)
    assert await absent.run(call, "get", "a") == await absent.run(native_value) == b"new"


async def test_a_removal_that_a_node_does_not_confirm_fails(fleet):
    node = await member(fleet, memcache)
    assert await node.run(call, "put", "a", b"value") == 0

    def hasty(side, url):
        side.store = memcache(url, 0, client_timeout_seconds=0.5)

    client = await process(fleet.lab)
    await client.run(hasty, fleet.url)
    await node.freeze()
    try:
        assert await client.run(call, "remove", "a") == await client.run(call, "remove_all") == -1
    finally:
        node.thaw()


async def test_remove_all_spares_other_libraries_tenants_and_native_values(fleet):
    native, _ = await fleet.client("4MiB")
    assert await native.put("a", b"native") == "stored"

    def clear(side, url):
        stores = mooncake(url, 0), mooncake(url, 0, tenant_id="other"), memcache(url, 0)
        assert [store.put("a", b"%d" % number) for number, store in enumerate(stores)] == [0] * 3
        assert stores[0].remove_all() == 1
        return [store.get("a") for store in stores]

    assert await (await process(fleet.lab)).run(clear, fleet.url) == [b"", b"1", b"2"]
    assert await native.get("a") == b"native"
    async with kvflow.Store(native._lowlevel.engine, namespace="memcache") as migrated:
        assert await migrated.get("a") == b"2"


async def test_readers_see_whole_values_while_two_writers_replace_them(fleet):
    children = [await member(fleet, mooncake) for _ in range(3)]
    values = [bytes([number]) * (number * 3000) for number in range(1, 40)]

    def write(side):
        return {side.store.upsert("key", value) for value in values * 2}

    def read(side):
        return {side.store.get("key") for _ in range(150)}

    for child in children:
        await until_it_sees(child, 3)
    *written, seen = await asyncio.gather(
        children[0].run(write), children[1].run(write), children[2].run(read)
    )
    assert all(0 in codes and codes <= {0, -800} for codes in written)
    assert seen <= {b"", *values}
    assert await children[2].run(call, "get", "key") == values[-1]
