"""Values that are written and read in ranges: Mooncake's sessions, and memcache's global addresses."""

import ctypes

import numpy as np
import pytest
from support import any_transport, eventually

from kvflow.compat.memcache_hybrid import G2H, G2L, H2G, L2G, _global_addresses
from kvflow.compat.mooncake.store import ReplicateConfig

from .hosts import pattern, process
from .stores import Paged, call, join, memcache, mooncake, nodes_seen

KEYS = [f"block {number}" for number in range(6)]
LAYERS = [40 << 10, 300] * 2
OFFSETS = np.cumsum([0, *LAYERS]).tolist()
SOURCE = pattern(1)
AT = SOURCE.ctypes.data


def flood(store, nbytes):
    """Puts more than the store has room for."""
    for number in range(2 * nbytes // (64 << 10)):
        store.put(f"filler {number}", bytes(64 << 10))


def save(side, memory):
    """As vllm-ascend does: one call for each layer, with every block."""
    store, pool = side.store, Paged(LAYERS, len(KEYS), memory)
    pool.fill(np.random.default_rng(0))
    buffers, sizes = np.array(pool.pieces(range(len(KEYS)))[0]), [sum(LAYERS)] * len(KEYS)
    if by_address := hasattr(store, "batch_alloc"):
        addresses = np.array(store.batch_alloc(KEYS, sizes, 1, 60_000), np.int64)
    else:
        assert store.batch_put_session_start(KEYS, sizes, ReplicateConfig()) == [0] * len(KEYS)
    for layer, nbytes in enumerate(LAYERS):
        if by_address:
            lengths = np.full(len(KEYS), nbytes)
            assert store.batch_copy(addresses + OFFSETS[layer], buffers[:, layer], lengths, L2G) == 0
        else:
            ranges = buffers[:, layer, None].tolist(), [[nbytes]] * len(KEYS), [[OFFSETS[layer]]] * len(KEYS)
            assert store.batch_put_from_multi_buffer_ranges(KEYS, *ranges) == [nbytes] * len(KEYS)
        assert not any(store.batch_is_exist(KEYS))
    ended = (
        store.batch_write_finish(KEYS, [0] * len(KEYS)) if by_address else store.batch_put_session_end(KEYS)
    )
    assert ended == [0] * len(KEYS)
    return pool.blocks()


def load(side, memory, addresses):
    store, pool = side.store, Paged(LAYERS, len(KEYS), memory)
    assert pool.register(store) == {0}
    buffers = np.array(pool.pieces(range(len(KEYS)))[0])
    assert addresses or store.batch_get_session_start(KEYS) == [0] * len(KEYS)
    for layer, nbytes in enumerate(LAYERS):
        if addresses:
            lengths = [nbytes] * len(KEYS)
            assert (
                store.batch_copy(np.array(addresses) + OFFSETS[layer], buffers[:, layer], lengths, G2L, 1)
                == 0
            )
        else:
            ranges = buffers[:, layer, None].tolist(), [[nbytes]] * len(KEYS), [[OFFSETS[layer]]] * len(KEYS)
            assert store.batch_get_into_multi_buffer_ranges(KEYS, *ranges) == [nbytes] * len(KEYS)
    assert store.close() == 0
    return pool.blocks()


@pytest.mark.parametrize(
    ("library", "protocol", "memory"),
    [
        (mooncake, "ascend", "npu"),
        (memcache, "host_tcp", "host+npu"),
        pytest.param(mooncake, "tcp", "cuda+host", marks=pytest.mark.heavy),
    ],
)
@any_transport
async def test_one_process_saves_by_layers_and_another_loads_by_layers(fleet, library, protocol, memory):
    writer, reader = await process(fleet.lab), await process(fleet.lab)
    await writer.run(join, library, fleet.url, 1 << 20, protocol)
    await reader.run(join, library, fleet.url, 1 << 20, protocol)
    await writer.run(lambda side: eventually(lambda: nodes_seen(side.store) == 2))
    saved, addresses = await writer.run(save, memory), None
    assert await reader.run(call, "get_batch", KEYS) == saved
    if library is memcache:
        # As vllm-ascend's scheduler does. The reader is given addresses, and never the keys.
        addresses = await writer.run(
            lambda side: [each.gva_list()[0] for each in side.store.batch_get_key_info(KEYS)]
        )
        assert await writer.run(call, "batch_add_lease", KEYS) == [0] * len(KEYS)
    assert await reader.run(load, memory, addresses) == saved


def write(store, key, offset, nbytes):
    """That range of SOURCE, to the same place in the value."""
    return store.batch_put_from_multi_buffer_ranges(
        [key], [[SOURCE[offset:].ctypes.data]], [[nbytes]], [[offset]]
    )[0]


def read(store, key, offset, nbytes):
    room = np.zeros(nbytes, np.uint8)
    (got,) = store.batch_get_into_multi_buffer_ranges([key], [[room.ctypes.data]], [[nbytes]], [[offset]])
    return room.tobytes() if got == nbytes else got


def test_ranges_agree_with_slicing_in_values_that_lie_in_many_pieces(members):
    store, rng = members(mooncake, 64 << 10), np.random.default_rng(0)
    holes = [str(number) for number in range(128)]
    assert store.put_batch(holes, [bytes(512)] * 128) == 0
    assert set(store.batch_remove(holes[::2], True)) == {0}
    keys, nbytes = ["a", "b", "c"], 10_000
    assert store.batch_put_session_start(keys, [nbytes] * 3) == [0] * 3

    def scattered(base):
        """Cuts each value at random, and shuffles the parts."""
        cuts = np.sort(rng.integers(0, nbytes, (3, 40)))
        cuts[:, 0] = 0
        order = rng.permutation(40)
        offsets, sizes = cuts[:, order], np.diff(cuts, append=nbytes)[:, order]
        return (base + offsets + nbytes * np.arange(3)[:, None]).tolist(), sizes.tolist(), offsets.tolist()

    assert store.batch_put_from_multi_buffer_ranges(keys, *scattered(AT)) == [nbytes] * 3
    assert store.batch_put_session_end(keys) == store.batch_get_session_start(keys) == [0] * 3
    assert b"".join(store.get_batch(keys)) == SOURCE[: 3 * nbytes].tobytes()
    assert len(store._client._member().holds._places[b"a"][0].lent.loan.spans) > 30
    target = np.zeros(3 * nbytes, np.uint8)
    assert store.batch_get_into_multi_buffer_ranges(keys, *scattered(target.ctypes.data)) == [nbytes] * 3
    assert np.array_equal(target, SOURCE[: 3 * nbytes])


def test_each_key_of_a_put_session_ends_by_itself(members, caplog):
    store, other = members(mooncake), members(mooncake, 0)
    assert store.put("old", b"value") == 0
    keys = ["kept", "revoked", "later", "old", "huge", "kept"]
    assert store.batch_put_session_start(keys, [8, 8, 8, 8, 2 << 20, 8]) == [0, 0, 0, -705, -200, -600]
    assert other.batch_put_session_start(["kept"], [8]) == [-705]
    assert [write(store, key, 0, 8) for key in keys[:4]] == [8, 8, 8, -600]
    assert write(store, "kept", 1, 8) == -600 and "a range ends beyond its value" in caplog.text
    assert store.batch_put_session_revoke(["revoked", "old"]) == [0, -600]
    assert store.batch_put_session_end(["kept", "revoked"]) == [0, -600]
    assert write(store, "kept", 0, 1) == -600
    assert other.get_batch(keys[:4]) == [SOURCE[:8].tobytes(), b"", b"", b"value"]
    assert store.batch_put_session_end(["later"]) == [0] and other.get("later") == SOURCE[:8].tobytes()
    assert other.batch_put_session_start(["revoked"], [8]) == [0]


def test_bad_lists_and_addresses_are_refused_and_leave_the_session_open(members):
    store = members(mooncake)
    for keys, sizes in (["a"], []), (["a"], [0]), ([""], [1]), (["a"], [-1]):
        assert store.batch_put_session_start(keys, sizes) == [-600]
    assert store.batch_put_session_start(["a"], [8]) == [0]
    for ranges in ([[AT]], [[8]], []), ([[AT]], [[8]], [[]]), ([[AT]], [[8]], [[-1]]), ([[8]], [[8]], [[0]]):
        assert store.batch_put_from_multi_buffer_ranges(["a"], *ranges) == [-600]
    assert write(store, "a", 0, 8) == 8
    assert store.batch_put_session_end(["a"]) == store.batch_get_session_start(["a"]) == [0]
    room = np.zeros(8, np.uint8)
    for offsets in [[0], [4]], [[0], [1]]:
        overlapping = ["a", "a"], [[room.ctypes.data]] * 2, [[4]] * 2, offsets
        assert store.batch_get_into_multi_buffer_ranges(*overlapping) == [-600] * 2
    assert not room.any() and read(store, "a", 5, 4) == -600


def test_a_get_session_keeps_its_bytes_through_eviction_and_replacement(members):
    node, reader = members(mooncake), members(mooncake, 0)
    assert node.put_batch(["held", "replaced", "idle"], [SOURCE[:100_000]] * 3) == 0
    assert reader.batch_get_session_start(["held", "replaced", "absent", "held"]) == [0, 0, -704, 0]
    assert node.upsert("replaced", b"new") == 0
    assert read(reader, "replaced", 7, 90_000) == SOURCE[7:90_007].tobytes()
    assert reader.batch_get_session_start(["replaced"]) == [0] and read(reader, "replaced", 0, 3) == b"new"
    flood(node, 1 << 20)
    assert node.batch_is_exist(["held", "idle"]) == [1, 0]
    assert read(reader, "held", 7, 90_000) == SOURCE[7:90_007].tobytes()
    assert reader.batch_get_session_end(["held", "replaced"]) == 0 and read(reader, "held", 0, 1) == -600
    assert reader.put("all of the room", bytes(1 << 20)) == 0


@any_transport
async def test_a_writer_that_dies_leaves_no_value_and_frees_its_room(fleet):
    node, writer = await process(fleet.lab), await process(fleet.lab)
    await node.run(join, mooncake, fleet.url, 1 << 20)
    await writer.run(join, mooncake, fleet.url, 0)
    assert await writer.run(call, "batch_put_session_start", ["key"], [1 << 20]) == [0]
    assert await node.run(call, "put", "other", b"x") == -200
    await writer.kill()
    await node.run(lambda side: eventually(lambda: side.store.put("other", bytes(1 << 20)) == 0))
    assert await node.run(call, "is_exist", "key") == 0


@any_transport
async def test_sessions_fail_with_their_node_unless_there_is_a_replica(fleet):
    def begin(side):
        store = side.store
        assert store.batch_put_session_start(["two"], [8], ReplicateConfig(replica_num=2)) == [0]
        assert write(store, "two", 0, 8) == 8 and store.batch_put_session_end(["two"]) == [0]
        config = ReplicateConfig(preferred_segment="127.0.0.1:1")
        assert store.put("read", b"value", config) == 0 and store.batch_get_session_start(["read"]) == [0]
        assert store.batch_put_session_start(["written"], [8], config) == [0]

    def go_on(side):
        store = side.store
        assert read(store, "read", 0, 5) == write(store, "written", 0, 8) == -800
        assert store.batch_put_session_end(["written"]) == [-600] and store.is_exist("written") == 0
        assert store.batch_get_session_start(["two"]) == [0]
        return read(store, "two", 0, 8)

    doomed, survivor = await process(fleet.lab), await process(fleet.lab)
    await doomed.run(join, mooncake, fleet.url, 1 << 20, "tcp", "127.0.0.1:1")
    await survivor.run(join, mooncake, fleet.url)
    await survivor.run(begin)
    await doomed.kill()
    assert await survivor.run(go_on) == SOURCE[:8].tobytes()


def copy_out(store, address, nbytes):
    room = np.zeros(nbytes, np.uint8)
    return store.batch_copy([address], [room.ctypes.data], [nbytes], G2H) or room.tobytes()


def write_shard(store, key, shard):
    """As ranks with context parallelism do: half of one value each, with padding after it."""
    (address,) = store.batch_alloc([key], [2048])
    assert store.batch_copy([address + 1024 * shard], [AT + 1024 * shard], [1000], H2G) == 0


def test_a_value_that_several_members_write_appears_when_all_have_finished(members):
    ranks = members(memcache), members(memcache, 0)
    for shard, rank in enumerate(ranks):
        write_shard(rank, "whole", shard), write_shard(rank, "given up", shard)
    assert ranks[0].batch_write_finish(["whole", "given up"], [0, -1]) == [0, 0]
    assert ranks[0].is_exist("whole") == 0 and ranks[0].get_key_info("whole").gva_list() == []
    assert ranks[1].batch_write_finish(["whole", "given up"], [0, 0]) == [0, -1]
    value = ranks[0].get("whole")
    assert (value[:1000], value[1024:2024]) == (SOURCE[:1000].tobytes(), SOURCE[1024:2024].tobytes())
    assert ranks[0].is_exist("given up") == 0


@pytest.mark.parametrize("ending", ["finished", "given up", "silent"])
async def test_shards_that_went_to_different_nodes_are_never_published(members, ending):
    first, keys = members(memcache), [str(number) for number in range(40)]
    for key in keys:
        write_shard(first, key, 0)
    second = members(memcache)
    await eventually(lambda: nodes_seen(first) == 2)
    for key in keys:
        write_shard(second, key, 1)
    if ending == "silent":
        fleet = second._client._member().catalogue.session().fleet
        fleet.working = lambda _: tuple(
            m for m in fleet.members if m.incarnation == fleet.lowlevel.incarnation
        )
    else:
        first.batch_write_finish(keys, [0 if ending == "finished" else -1] * 40)
    results, values = second.batch_write_finish(keys, [0] * 40), first.get_batch(keys)
    assert set(results) == ({-1} if ending == "given up" else {0, -1})
    assert [bool(value) for value in values] == [code == 0 and ending == "finished" for code in results]
    shards = {(value[:1000], value[1024:2024]) for value in values if value}
    assert shards <= {(SOURCE[:1000].tobytes(), SOURCE[1024:2024].tobytes())}


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize("wrote", [False, True])
async def test_a_writer_that_never_finishes_takes_the_value_with_it_if_it_wrote(members, wrote, published):
    """Its push may have been cut short, and then brings any bytes."""
    fast, slow = members(memcache), members(memcache, 0)
    (address,) = fast.batch_alloc(["key"], [30])
    assert slow.batch_alloc(["key", "witness"], [30, 600_000])[0] == address
    for store in (fast, slow)[: 1 + wrote]:
        assert store.batch_copy([address], [AT], [30], H2G) == 0
    assert not published or fast.batch_write_finish(["key"], [0]) == [0]
    assert slow.close() == 0
    await eventually(lambda: fast.put("the witness's room", bytes(600_000)) == 0)
    assert published or fast.batch_write_finish(["key"], [0]) == [-1 if wrote else 0]
    assert fast.is_exist("key") == (not wrote)


def test_the_late_finish_of_a_dropped_value_does_not_publish_the_next_one(members):
    store = members(memcache)
    write_shard(store, "key", 0), write_shard(store, "key", 0)
    assert store.batch_write_finish(["key"], [-1]) == [0]
    write_shard(store, "key", 0)
    assert store.batch_write_finish(["key"], [0]) == [0] and store.is_exist("key") == 0
    assert store.batch_write_finish(["key"], [0]) == [0] and store.is_exist("key") == 1


@any_transport
async def test_reads_give_a_code_once_the_only_node_has_died(fleet):
    node, reader = await process(fleet.lab), await process(fleet.lab)
    await node.run(join, mooncake, fleet.url)
    await reader.run(join, mooncake, fleet.url, 0)
    assert await reader.run(call, "put", "key", b"value") == 0
    assert await reader.run(call, "batch_get_session_start", ["key"]) == [0]
    await node.kill()
    assert await reader.run(lambda side: [read(side.store, "key", 0, 5) for _ in range(3)]) == [-800] * 3


def test_a_session_is_revoked_while_the_registry_is_away(members, monkeypatch):
    store = members(mooncake)
    assert store.batch_put_session_start(["key"], [8]) == [0]
    with monkeypatch.context() as patch:
        patch.setattr(store._client._member().catalogue.lowlevel.membership, "in_touch", False)
        assert store.batch_put_session_revoke(["key"]) == [-900]
    assert store.batch_put_session_start(["key"], [8]) == [0]


def test_a_writer_of_the_whole_value_waits_for_no_other_and_later_writes_are_skipped(members):
    fast, slow = members(memcache), members(memcache, 0)
    (address,) = fast.batch_alloc(["key"], [30])
    assert slow.batch_alloc(["key"], [30]) == fast.batch_alloc(["key"], [30]) == [address]
    assert fast.batch_copy_layers([address], [[AT, AT + 10]], [[10, 20]], H2G) == 0
    assert fast.batch_write_finish(["key"], [0]) == [0] and slow.get("key") == SOURCE[:30].tobytes()
    assert slow.batch_write_finish(["key"], [-1]) == [0] and slow.batch_alloc(["key"], [30]) == [address]
    for store in fast, slow:
        assert store.batch_copy([address], [AT + 100], [30], H2G) == 0
        assert store.batch_write_finish(["key", "absent"], [0, 0]) == [0, -3102]
    assert fast.get("key") == SOURCE[:30].tobytes() and fast.get_key_info("key").gva_list() == [address]


def test_a_lease_keeps_a_value_and_its_address_until_each_is_removed(members):
    scheduler, worker = members(memcache, 0), members(memcache)
    assert worker.put("key", SOURCE[:100_000]) == 0
    (address,) = scheduler.get_key_info("key").gva_list()
    assert scheduler.batch_add_lease(["key", "absent"]) == [0, -3102]
    assert scheduler.batch_add_lease(["key"], 60_000) == [0] and scheduler.batch_remove_lease(["key"]) == 0
    flood(worker, 1 << 20)
    assert copy_out(worker, address + 7, 90_000) == SOURCE[7:90_007].tobytes()
    assert worker.remove_all() == 0 and copy_out(worker, address, 8) == -3102
    assert copy_out(scheduler, address, 8) == SOURCE[:8].tobytes()
    assert scheduler.batch_remove_lease(["key", "absent"]) == 0
    assert scheduler.put("all of the room", bytes(1 << 20)) == 0


async def test_an_allocation_and_a_lease_end_when_their_time_is_up(members):
    store = members(memcache)
    assert store.put("leased", b"x") == 0 and store.batch_add_lease(["leased"], 200) == [0]
    (address,) = store.batch_alloc(["abandoned"], [1000], 1, 200)
    await eventually(lambda: store.put("all of the room", bytes(1 << 20)) == 0)
    assert store.batch_copy([address], [AT], [8], H2G) < 0 and store.batch_write_finish(
        ["abandoned"], [0]
    ) < [0]


def test_keys_that_hash_alike_get_addresses_of_their_own(members, monkeypatch):
    real = _global_addresses._hash
    monkeypatch.setattr(_global_addresses, "_hash", lambda _, nbytes, attempt: real(b"", nbytes, attempt))
    scheduler, worker = members(memcache, 0), members(memcache)
    assert worker.put_batch(KEYS, [key.encode() for key in KEYS]) == 0
    addresses = [info.gva_list()[0] for info in scheduler.batch_get_key_info(KEYS)]
    assert [copy_out(worker, address, 7).decode() for address in addresses] == KEYS


def test_a_bad_copy_or_allocation_gives_a_code_and_moves_nothing(members, caplog):
    store, room = members(memcache), ctypes.create_string_buffer(8)
    for keys, sizes in (["a"], []), (["a"], [0]), ([""], [1]), (["a"], [2 << 20]):
        assert store.batch_alloc(keys, sizes) == [0]
    assert store.put("key", SOURCE[:4096]) == 0
    (address,), at = store.get_key_info("key").gva_list(), ctypes.addressof(room)
    for arguments in [address + 4090], [address + 4096], []:
        assert store.batch_copy(arguments, [at], [8], G2H) == -3000
    assert store.batch_copy([address], [at], [8], 9) == -3000
    assert store.batch_copy_layers([address], [[at]], [[4, 4]], G2H) == -3000
    for unknown in 0, at, address ^ 1 << 40, (1 << 64) - 1:
        assert store.batch_copy([address, unknown], [at, at + 4], [4, 4], G2H) == -1
    assert "is no key's" in caplog.text and room.raw == bytes(8)
