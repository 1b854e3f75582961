"""`mooncake.store`: its conventions, and the same calls on the real wheel."""

import ctypes
import gc
import inspect
import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import xxhash
from support.ports import holding_a_port

from kvflow.compat.mooncake import store as layer
from kvflow.engine.lowlevel import LowLevel

from .originals import on_kvflow, on_original
from .signatures import assert_absent, assert_same_parameters
from .stores import mooncake


@pytest.fixture
def store(master):
    with closing(mooncake(master, 16 << 20)) as made:
        yield made


def test_a_put_keeps_the_old_value_and_an_upsert_replaces_it(store):
    assert store.put("key", b"first") == store.put_parts("key", b"sec", b"ond") == 0
    assert store.get("key") == b"first"
    assert store.upsert_batch(["key", "key"], [b"lost", np.arange(3, dtype="<u2")]) == 0
    assert (store.get("key"), store.get_size("key")) == (b"\0\0\1\0\2\0", 6)
    assert (store.upsert("key", b""), store.upsert("key", bytes(17 << 20))) == (-600, -200)
    handle, absent = store.batch_get_buffer(["key", "absent"])
    assert ctypes.string_at(handle.ptr(), handle.size()) == b"\0\0\1\0\2\0" and absent is None


def test_no_two_values_land_on_one_byte(store, caplog):
    room = np.full(8, ord("."), "uint8")
    at = room.ctypes.data
    assert store.put_batch(["one", "two"], [b"abcd", b"efgh"]) == 0
    assert store.batch_get_into(["one", "two"], [at, at], [4, 4]) == [-600, -600]
    assert store.batch_get_into(["one", "one"], [at, at + 3], [4, 4]) == [-600, -600]
    assert store.batch_get_into_multi_buffers(["one"], [[at, at]], [[2, 2]]) == [-600]
    assert room.tobytes() == b"........" and "overlap" in caplog.text
    assert store.batch_get_into(["one", "two", "one"], [at, at + 4, at], [4] * 3) == [4] * 3
    assert room.tobytes() == b"abcdefgh"
    assert store.batch_get_into(["two", "one", "absent"], [at, at + 4, at], [8, 4, 4]) == [4, 4, -704]
    assert room.tobytes() == b"efghabcd"


def test_a_larger_destination_is_filled_from_its_front_and_a_smaller_one_is_left_alone(store, caplog):
    room = np.full(32, ord("."), "uint8")
    at = room.ctypes.data
    assert store.put("key", b"hello") == 0
    addresses, sizes = [[at + 8, 0, at, at + 12], [at + 20], [at + 24]], [[3, 0, 4, 4], [4], [8]]
    assert store.batch_get_into_multi_buffers(["key"] * 3, addresses, sizes) == [5, -600, 5]
    assert room.tobytes() == b"lo......hel.............hello..."
    assert "the value has 5 bytes, but its destination 4" in caplog.text


def test_a_key_that_was_read_is_leased_for_a_while(store, monkeypatch):
    assert store.put_batch(["read", "found", "idle", "other"], [b"x"] * 4) == 0
    assert (store.get("read"), store.is_exist("found")) == (b"x", 1)
    assert store.batch_remove(["read", "found", "idle", "idle"]) == [-706, -706, 0, -704]
    assert (store.remove_by_regex(""), store.remove("read", force=True)) == (1, 0)
    monkeypatch.setattr(layer, "_LEASE_SECONDS", 1e-6)
    assert store.remove("found") == 0


def test_remove_all_takes_keys_that_were_just_read(store):
    """SGLang clears its storage so, and does not look at the result."""
    assert store.put_batch(["read", "found", "idle"], [b"x"] * 3) == 0
    assert (store.get("read"), store.is_exist("found")) == (b"x", 1)
    assert store.remove_all() == 3 and store.batch_is_exist(["read", "found", "idle"]) == [0] * 3


def test_the_host_allocators_memory_outlives_it_and_is_freed_once(store):
    source, target = (layer.MooncakeHostMemAllocator().alloc(5) for _ in range(2))
    gc.collect()
    ctypes.memmove(source, b"value", 5)
    assert store.register_buffer(source, 5) == store.put_from("key", source, 5) == 0
    assert store.get_into("key", target, 5) == 5 and ctypes.string_at(target, 5) == b"value"
    assert store.unregister_buffer(source) == 0
    allocator = layer.MooncakeHostMemAllocator()
    assert [allocator.free(each) for each in (source, target, source)] == [0, 0, -1]
    assert allocator.alloc(0) == allocator.alloc(1 << 60) == 0


def test_a_removal_that_a_lease_refuses_takes_no_replica(store, master):
    keys = [str(number) for number in range(32)]
    with closing(mooncake(master)) as other:
        assert other.put_batch(keys, [b"value"] * 32, layer.ReplicateConfig(replica_num=2)) == 0
        assert other.batch_is_exist(keys) == [1] * 32
        assert other.batch_remove([*keys, "absent"]) == [-706] * 32 + [-704]
    assert store.get_batch(keys) == [b"value"] * 32


def test_calls_of_any_length_and_removal_by_pattern(store):
    keys, values = [f"模型/{number}" for number in range(10_000)], np.arange(10_000, dtype="<u4")
    addresses = [values.ctypes.data + 4 * number for number in range(len(keys))]
    assert set(store.batch_put_from(keys, addresses, [4] * len(keys))) == {0}
    assert store.remove_by_regex(r"^模型/\d*7$") == 1000
    assert store.remove_by_regex("(") == -600
    assert store.get_batch(keys) == [b"" if value % 10 == 7 else value.tobytes() for value in values]
    assert store.remove_all(force=True) == 9000


def test_eviction_forgets_a_key_but_spares_a_hard_pin(store):
    assert store.put("pinned", b"p" * (6 << 20), layer.ReplicateConfig(with_hard_pin=True)) == 0
    assert store.put("old", b"o" * (6 << 20)) == store.put("new", b"n" * (6 << 20)) == 0
    assert store.put("huge", bytes(11 << 20)) == -200
    assert store.batch_is_exist(["pinned", "old", "new"]) == [1, 0, 1]
    assert store.remove_all(force=True) == 2


def test_buffers_come_and_go_while_threads_use_others(store):
    def work(number):
        memory = np.random.default_rng(number).integers(0, 256, (2, 200_000), "uint8")
        source, target = (row.ctypes.data for row in memory)
        for turn in range(8):
            memory[0, 0] = turn
            assert store.register_buffer(source, memory.nbytes) == 0
            assert store.upsert_from(str(number), source, 200_000) == 0
            assert store.get_into(str(number), target, 200_000) == 200_000
            assert store.unregister_buffer(source) == 0
            assert np.array_equal(*memory)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_a_store_that_is_collected_on_its_own_thread_leaves(master):
    cycle = [mooncake(master)]
    cycle.append(cycle)
    loop, thread = cycle[0]._client._member().engine._runner._running
    gc.disable()
    try:
        del cycle
        loop.call_soon_threadsafe(gc.collect)
        thread.join(30)
    finally:
        gc.enable()
    assert not thread.is_alive()


def test_a_bad_call_stores_nothing(store):
    at = (memory := np.zeros(8, "uint8")).ctypes.data
    assert store.register_buffer(at, memory.nbytes) == 0
    assert store.register_buffer(at + 4, 8) == store.unregister_buffer(at + 1) == -600
    for addresses, sizes in ([at, 0], [1, 1]), ([at, -1], [1, 1]), ([at, at], [1, 1 << 60]), ([at], [1]):
        assert store.batch_put_from(["a", "b"], addresses, sizes) == [-600] * 2
    assert store.batch_put_from_multi_buffers(["a"], [[at, at]], [[1]]) == [-600]
    assert store.put_batch(["a", "b"], [b"x", b""]) == store.put("", b"x") == -600
    assert store.put("a", b"x", layer.ReplicateConfig(replica_num=0)) == store.put("a" * 9000, b"x") == -600
    for wrong in (
        lambda: store.put("a", "text"),
        lambda: store.put(1, b"x"),
        lambda: store.put_from("a", 1.5, 1),
    ):
        with pytest.raises(TypeError):
            wrong()
    assert store.remove_all() == 0


def test_setup_takes_a_dict_and_says_why_it_fails(master, caplog, monkeypatch):
    for name in "KVFLOW_SECRET", "KVFLOW_INSECURE":
        monkeypatch.delenv(name, raising=False)
    store = layer.MooncakeDistributedStore()
    assert (store.put("a", b"x"), store.get("a"), store.close()) == (-600, b"", 0)
    config = {"local_hostname": "localhost", "metadata_server": "P2PHANDSHAKE", "master_server_addr": master}
    assert store.setup(config | {"global_segment_size": "lots"}) == -600
    assert "global_segment_size must be a number" in caplog.text
    with closing(store):
        assert store.setup(config | {"global_segment_size": "1MB", "enable_ssd_offload": "false"}) == 0
        assert store.put("a", bytes(1 << 20)) == 0
        assert store.setup(config) == -600


def test_rdma_devices_that_are_not_there_leave_the_best_transport(master, caplog):
    with closing(layer.MooncakeDistributedStore()) as store:
        assert store.setup("127.0.0.1", "P2PHANDSHAKE", 1 << 20, 0, "rdma", "absent_0", master) == 0
        assert store.put("a", b"x") == 0
    assert "without the RDMA devices 'absent_0'" in caplog.text


def test_calls_between_registrations_do_not_grant_every_buffer_again(store, monkeypatch):
    sizes, private_grant = [], LowLevel.private_grant

    def counted(lowlevel, owner, extents, device):
        sizes.append(len(extents))
        return private_grant(lowlevel, owner, extents, device)

    memory = np.random.default_rng(0).integers(0, 256, (300, 8), "uint8")
    assert {store.register_buffer(row.ctypes.data, 8) for row in memory[:-1]} == {0}
    with monkeypatch.context() as patch:
        patch.setattr(LowLevel, "private_grant", counted)
        assert store.register_buffer(memory[-1].ctypes.data, 8) == 0
        assert {store.put_from(str(row), memory[row].ctypes.data, 8) for row in range(20)} == {0}
    assert sizes == [1, 1, 1, 1, 300]
    assert store.get_batch([str(row) for row in range(20)]) == list(map(bytes, memory[:20]))
    assert {store.unregister_buffer(row.ctypes.data) for row in memory} == {0}


@pytest.mark.parametrize("registered", [False, True])
def test_scattered_pieces_agree_with_slicing(store, registered):
    rng = np.random.default_rng(0)
    source, target = memory = rng.integers(0, 256, (2, 64 * 50), "uint8")
    expected = target.copy()
    assert not registered or {store.register_buffer(row.ctypes.data, row.nbytes) for row in memory} == {0}

    def scatter(row):
        """For 8 keys, 8 pieces each: empty, short, or up to the next one."""
        starts, sizes = rng.permutation(64).reshape(8, 8) * 50, rng.choice([0, 1, 13, 50], (8, 8))
        sizes[:, 3] += sizes[:, 3] == 0
        offsets = [
            np.concatenate(list(map(np.arange, at, at + n))) for at, n in zip(starts, sizes, strict=True)
        ]
        return offsets, (starts + row.ctypes.data).tolist(), sizes.tolist()

    for turn in range(20):
        keys, (read, *pieces), (written, *rooms) = [f"{turn}/{n}" for n in range(8)], *map(scatter, memory)
        assert store.batch_put_from_multi_buffers(keys, *pieces) == [0] * 8
        for got, src, dst in zip(
            store.batch_get_into_multi_buffers(keys, *rooms), read, written, strict=True
        ):
            assert got == (len(src) if len(src) <= len(dst) else -600)
            if got > 0:
                expected[dst[:got]] = source[src]
        assert np.array_equal(target, expected)


def test_a_call_with_more_pieces_than_one_transfer_takes(store):
    source, target = memory = np.random.default_rng(0).integers(0, 256, (2, 3, 100_000), "uint8")
    addresses = (memory.ctypes.data + np.arange(memory.size).reshape(memory.shape)).tolist()
    keys, sizes = ["a", "b", "c"], [[1] * 100_000] * 3
    assert store.batch_put_from_multi_buffers(keys, addresses[0], sizes) == [0] * 3
    assert store.batch_get_into_multi_buffers(keys, addresses[1], sizes) == [100_000] * 3
    assert np.array_equal(source, target)


def test_what_is_not_supported_says_so(store, master, caplog):
    assert_absent(store, "put_tensor", "values are bytes")
    assert_absent(layer, "BufferPool")
    assert "kvflow does not support BufferPool" in caplog.text  # An import statement hides the error's text.
    with pytest.raises(NotImplementedError, match="enable_client_http_server"):
        mooncake(master, enable_client_http_server=True)
    assert not hasattr(store, "no_such_call") and not hasattr(layer.ReplicateConfig(), "group_ids")
    assert store.put("a", b"x", layer.ReplicateConfig(prefer_alloc_in_same_node=True)) == 0
    assert "prefer_alloc_in_same_node is not followed" in caplog.text


def start_master(module, port):
    if (program := Path(module.__file__).with_name("mooncake_master")).exists():
        program.chmod(0o755)
        command = [program, "--rpc_address=127.0.0.1", f"--rpc_port={port}", "--metrics_host=127.0.0.1"]
    else:
        command = [sys.executable, "-m", "kvflow", "registry", "--listen", f"127.0.0.1:{port}"]
    process = subprocess.Popen(command)
    while process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return f"127.0.0.1:{port}"
        time.sleep(0.02)
    raise RuntimeError(f"the master exited with status {process.returncode}")


def halves(rows, lengths):
    return (
        [[row + 100_000, row] if nbytes > 1 else [row] for row, nbytes in zip(rows, lengths, strict=False)],
        [[nbytes // 2, nbytes - nbytes // 2] if nbytes > 1 else [1] for nbytes in lengths],
    )


def random_call(rng, source, target):
    """A call and its arguments. Each row of `source` and of `target` is at one of those addresses."""
    keys = rng.sample([f"{letter}{digit}" for letter in "abc" for digit in range(4)], rng.randint(1, 4))
    key, count, force = keys[0], len(keys), rng.random() < 0.4
    lengths = [rng.choice([1, 7, 4096, 70_000]) for _ in keys]
    values = list(map(rng.randbytes, lengths))
    rooms = [rng.choice([7, 4096, 80_000]) for _ in keys]
    put = rng.choice(["put", "put", "upsert"])
    return rng.choice(
        [
            (put, key, values[0] if rng.random() < 0.9 else b""),
            (f"{put}_parts", key, *values),
            (f"{put}_batch", keys, values),
            (f"{put}_from", key, source[0], lengths[0]),
            (f"batch_{put}_from", keys, source[:count], lengths),
            ("batch_put_from_multi_buffers", keys, *halves(source, lengths)),
            *((name, key) for name in ("get", "get_buffer", "get_size", "is_exist")),
            *((name, keys) for name in ("get_batch", "batch_get_buffer", "batch_is_exist")),
            ("get_into", key, target[0], rooms[0]),
            ("batch_get_into", keys, target[:count], rooms),
            ("batch_get_into_multi_buffers", keys),
            ("remove", key, force),
            ("batch_remove", keys, force),
            ("remove_by_regex", rng.choice(["^a", "[12]$", "b3|c0", "z"]), force),
            ("remove_all", True),  # Ours never leaves a leased key.
            ("remove_by_regex", ".", force),
            ("batch_get_into", keys, [], []),
            ("unregister_buffer", source[1]),
            ("register_buffer", source[1], 8),
        ]
    )


def run_sequences(seeds):
    import mooncake.store as module

    def plain(result):
        if isinstance(result, list):
            return list(map(plain, result))
        return (
            result if isinstance(result, int | None) else (len(result), xxhash.xxh64_hexdigest(bytes(result)))
        )

    with holding_a_port() as port:
        master = start_master(module, port)
    stores = [module.MooncakeDistributedStore() for _ in range(2)]
    memory = np.random.default_rng(0).integers(0, 256, (2, 4, 200_000), "uint8")
    source, target = ([row.ctypes.data for row in rows] for rows in memory)
    for store, capacity in zip(stores, (64 << 20, 0), strict=True):
        assert store.setup("127.0.0.1", "P2PHANDSHAKE", capacity, 16 << 20, "tcp", "", master) == 0
        assert store.register_buffer(source[0], memory.nbytes) == 0
    trace = []
    for seed in seeds:
        rng = random.Random(seed)
        stores[0].remove_all(True)  # Also the leases, long before any can run out.
        for _ in range(60):
            store = rng.choice(stores)
            name, *args = random_call(rng, source, target)
            if name == "batch_get_into_multi_buffers":
                # The original fails a scattered destination that is larger than its value.
                args += halves(target, [max(store.get_size(key), 1) for key in args[0]])
            result = plain(getattr(store, name)(*args))
            if "upsert" in name:  # The original's lease outlasts an upsert, and ours does not.
                store.batch_is_exist(args[0] if "batch" in name else args[:1])
            trace.append((seed, name, result, xxhash.xxh64_hexdigest(memory)))
    return trace


@pytest.mark.heavy
def test_seeded_calls_give_what_the_original_gives():
    theirs = on_original("mooncake", run_sequences, range(25))
    for ours, original in zip(on_kvflow(run_sequences, range(25)), theirs, strict=True):
        assert ours == original
    assert {0, 1, -600, -704, -706} <= {result for _, _, result, _ in theirs if isinstance(result, int)}


def signatures():
    from mooncake.store import MooncakeDistributedStore, ObjectDataType

    calls = {
        name: call.__doc__ for name, call in inspect.getmembers(MooncakeDistributedStore) if name[0] != "_"
    }
    return calls, {name: int(value) for name, value in ObjectDataType.__members__.items()}


@pytest.mark.heavy
def test_every_call_of_the_original_is_served_or_refused():
    calls, data_types = on_original("mooncake", signatures)
    assert data_types == dict(layer.ObjectDataType.__members__)
    for name, doc in calls.items():
        if not (ours := getattr(layer.MooncakeDistributedStore, name, None)):
            assert_absent(layer.MooncakeDistributedStore(), name)
        elif name != "setup":
            assert_same_parameters(ours, doc)


def run_sessions():
    import mooncake.store as module

    with holding_a_port() as port:
        master = start_master(module, port)
    first, second = stores = [module.MooncakeDistributedStore() for _ in range(2)]
    memory = np.random.default_rng(0).integers(0, 256, (2, 100), "uint8")
    source, target = (row.ctypes.data for row in memory)
    for store, capacity in zip(stores, (64 << 20, 0), strict=True):
        assert store.setup("127.0.0.1", "P2PHANDSHAKE", capacity, 16 << 20, "tcp", "", master) == 0
        assert store.register_buffer(source, memory.nbytes) == 0
    keys = ["a", "b", "absent"]
    write, read = second.batch_put_from_multi_buffer_ranges, second.batch_get_into_multi_buffer_ranges
    return [
        second.batch_put_session_start(["a", "b", "huge"], [30, 30, 1 << 30]),
        second.batch_put_session_start(["a"], [30]),
        second.batch_put_session_start(["c"], []),
        first.batch_put_session_start(["a"], [30]),
        write(keys, [[source, source + 50]] * 3, [[10, 20]] * 3, [[20, 0], [0, 11], [0, 10]]),
        first.batch_is_exist(keys),
        second.batch_put_session_revoke(["b", "absent"]),
        second.batch_put_session_end(keys),
        second.batch_put_session_start(["a"], [30]),
        first.batch_is_exist(keys),
        read(["a"], [[target]], [[5]], [[0]]),
        second.batch_get_session_start(keys),
        read(["a", "b"], [[target, target + 40], [target + 80]], [[5, 12], [1]], [[25, 13], [0]]),
        read(["a"], [[target]], [[5]], [[26]]),
        first.remove("a"),
        second.batch_get_session_end(keys),
        read(["a"], [[target]], [[5]], [[0]]),
        memory.tobytes(),
    ]


@pytest.mark.heavy
def test_sessions_give_what_the_original_gives():
    assert on_kvflow(run_sessions) == on_original("mooncake", run_sessions)
