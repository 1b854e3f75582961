"""`kvflow.compat.mooncake.engine`, beyond what test_transfer_engines.py covers."""

import asyncio
import inspect
import itertools
import random
import time
import zlib

import numpy as np
import pytest
from support import any_transport, eventually, still_pending

import kvflow
from kvflow.compat.mooncake import engine as mooncake

from . import originals
from .hosts import NBYTES, FarHost, Host, pattern, two
from .signatures import assert_absent, parameters


@any_transport
@pytest.mark.parametrize(("protocol", "best"), [("tcp", "tcp"), ("rdma", "local"), ("ascend", "local")])
async def test_the_protocol_chooses_the_transport(lab, protocol, best):
    near, far = await two(lab, protocol)
    assert near.engine.transfer_sync_read(far.name, near.base, far.base, NBYTES) == 0
    assert np.array_equal(near.bytes(), pattern(2))
    assert [peer.transport for peer in near.engine._opened._engine.peers.values()] == [best]


@any_transport
async def test_initialize_takes_names_as_sglang_and_vllm_ascend_give_them(lab, caplog):
    for name, protocol, devices in [
        ("127.0.0.1:12001:npu_3", "ascend", ""),
        ("localhost", "rdma", "absent_0, absent_1"),
    ]:
        engine = mooncake.TransferEngine()
        assert (engine.get_rpc_port(), engine.get_engine(), engine.register_memory(4096, 1)) == (0, None, -1)
        assert engine.initialize(name, "P2PHANDSHAKE", protocol, devices) == 0
        assert engine.send_probe(f"127.0.0.1:{engine.get_rpc_port()}") == 0
        assert engine.send_probe(lab.silent_address()) == -102
        assert isinstance(engine.get_engine(), mooncake.InnerTransferEngine)
        assert engine.initialize(name, "P2PHANDSHAKE", protocol, devices) == -1
    assert "without the RDMA devices" in caplog.text
    assert mooncake.TransferEngine().initialize("127.0.0.1", "redis://127.0.0.1:6379", "tcp", "") == -1
    assert "unknown scheme 'redis'" in caplog.text
    assert_absent(engine, "get_engine_ptr")
    assert_absent(mooncake, "RpcInterface", "kvflow.Engine.send")


@any_transport
async def test_with_a_metadata_server_peers_go_by_their_local_hostname(lab):
    async with kvflow.Registry() as registry:
        url = registry.url.replace("tcp://", "http://") + "/metadata"
        far = await FarHost.start(lab, "tcp", 2, name="127.0.0.1:1", registry=url)
        near = lab._own(await asyncio.to_thread(Host, "tcp", 1, name="127.0.0.1:2", registry=registry.url))
        assert await far.register() == 0
        assert near.engine.get_first_buffer_address("127.0.0.1:1") == far.base
        assert near.engine.transfer_sync_read("127.0.0.1:1", near.base, far.base, NBYTES) == 0
    assert np.array_equal(near.bytes(), pattern(2))


@any_transport
async def test_a_notification_arrives_with_its_bytes_or_not_at_all(lab):
    near, far = await two(lab, "tcp")
    for offset, code in (NBYTES, -1), (0, 0):
        notify = mooncake.TransferNotify("request", f"at {offset}")
        arguments = far.name, near.base, far.base + offset, NBYTES, mooncake.Write, notify
        assert near.engine.transfer_sync(*arguments) == code
    assert await far.call("get_notifies") == [mooncake.TransferNotify("request", "at 0")]
    assert await far.call("get_notifies") == []
    assert np.array_equal(await far.bytes(), pattern(1))


@any_transport
async def test_a_status_waits_for_every_batch_even_after_one_has_failed(lab):
    near, far = await two(lab, "tcp")
    engine = near.engine
    bad = engine.batch_transfer_async_read(far.name, [near.base], [far.base + NBYTES], [1])
    await eventually(lambda: engine._batches[bad].done())
    await far.child.freeze()
    good = engine.batch_transfer_async_read(far.name, [near.base], [far.base], [NBYTES])
    assert engine.transfer_check_status(good) == 0
    waiting = asyncio.ensure_future(asyncio.to_thread(engine.get_batch_transfer_status, [bad, good]))
    assert await still_pending(waiting)
    far.child.thaw()
    assert await waiting == -1
    assert np.array_equal(near.bytes(), pattern(2))
    assert engine.transfer_check_status(good) == -1  # The id was freed.
    assert engine.transfer_submit_write(lab.silent_address(), near.base, far.base, 1) == 0


@any_transport
async def test_a_read_that_timed_out_writes_no_more(lab):
    near, far = await two(lab, "tcp")
    engine = near.engine
    assert engine.get_first_buffer_address(far.name) == far.base
    # Shortened only now, so that a slow machine has time to link.
    engine._opened._lowlevel._context.operations._default_timeout = 0.05
    await far.child.freeze()
    assert engine.transfer_sync_read(far.name, near.base, far.base, NBYTES) == -1
    batch = engine.batch_transfer_async_read(far.name, [near.base], [far.base], [NBYTES])
    await eventually(lambda: engine._batches[batch].done())
    assert engine.transfer_check_status(batch) == -2
    engine._opened._lowlevel._context.operations._default_timeout = 30
    far.child.thaw()
    assert engine.transfer_sync_read(far.name, near.base, far.base, 8) == 0
    assert np.array_equal(near.bytes()[8:], pattern(1)[8:])


@pytest.mark.parametrize(
    ("setting", "seconds"),
    [
        ("1", 5),
        ("90", 90),
        ('"60"', 60),
        ("45s", 45),
        ("7.5", 7.5),
        ("", 30),
        ("soon", None),
        ("900ms", None),
    ],
)
def test_the_timeout_comes_from_mooncakes_variable(monkeypatch, setting, seconds):
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", setting)
    engine = mooncake.TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == (0 if seconds else -1)
    assert (engine._opened and engine._opened._lowlevel._context.operations.timeout(None)) == seconds


@any_transport
async def test_managed_buffers_are_registered_until_they_are_freed(lab):
    near, far = await two(lab, "tcp", register=False)
    engine = near.engine
    ours, theirs = engine.allocate_managed_buffer(64), await far.call("allocate_managed_buffer", 64)
    assert engine.get_first_buffer_address(far.name) == theirs
    assert engine.write_bytes_to_buffer(ours, "héllo", 6) == 0
    assert engine.transfer_sync_write(far.name, ours, theirs, 6) == 0
    assert await far.call("read_bytes_from_buffer", theirs, 6) == "héllo".encode()
    assert [await far.call("free_managed_buffer", theirs, 64) for _ in range(2)] == [0, -1]
    assert engine.transfer_sync_write(far.name, ours, theirs, 6) == -1
    assert engine.write_bytes_to_buffer(ours, b"short", 6) == engine.write_bytes_to_buffer(8, b"x", 1) == -1
    assert (engine.read_bytes_from_buffer(8, 1), engine.allocate_managed_buffer(2**62)) == (b"", 0)


@any_transport
async def test_a_managed_buffer_outlives_its_registration(lab):
    engine, nbytes = lab._own(Host("tcp", 1)).engine, 64 << 20  # So large that freeing it unmaps it.
    address = engine.allocate_managed_buffer(nbytes)
    assert engine.write_bytes_to_buffer(address, b"kept", 4) == engine.unregister_memory(address) == 0
    assert engine.read_bytes_from_buffer(address, 4) == b"kept"
    assert engine.free_managed_buffer(address, nbytes) == 0


SLOTS, SLOT = 6, 1 << 16


def play(seed, steps):
    """Two engines make seeded calls. After each, note its result and what both memories hold."""
    from mooncake.engine import TransferEngine, TransferNotify, TransferOpcode

    rng, engines = random.Random(seed), [TransferEngine(), TransferEngine()]
    memories = [pattern(seed + side, SLOTS * SLOT) for side in (0, 1)]
    bases = [memory.ctypes.data for memory in memories]
    story = [engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") for engine in engines]
    names = [f"127.0.0.1:{engine.get_rpc_port()}" for engine in engines]
    registered = [set(), set()]

    def register(side):
        slots = rng.sample(range(SLOTS), rng.randint(1, 2))
        addresses = [bases[side] + slot * SLOT for slot in slots]
        sizes = [0 if rng.random() < 0.1 else SLOT - 64 for _ in slots]
        if len(slots) > 1:
            code = engines[side].batch_register_memory(addresses, sizes)
        else:
            code = engines[side].register_memory(*addresses, *sizes)
        registered[side].update(slots if code == 0 else ())
        return code

    def unregister(side):
        slot = rng.randrange(SLOTS)
        registered[side].discard(slot)
        address = bases[side] + slot * SLOT
        engine = engines[side]
        return engine.unregister_memory(address) if slot % 2 else engine.batch_unregister_memory([address])

    def pieces(side, most):
        """A bad piece comes alone: beside it, Mooncake may or may not move the good ones."""
        open_slots = sorted(registered[1 - side])
        bad = not open_slots or rng.random() < 0.2
        theirs = [rng.randrange(SLOTS)] if bad else rng.sample(open_slots, min(most, len(open_slots)))
        lengths = [rng.choice([0, 1, 100, 4096, 40_000]) for _ in theirs]
        lean = SLOT - 100 if bad else rng.randrange(4096)
        return (
            [
                bases[side] + slot * SLOT + rng.randrange(4096)
                for slot in rng.sample(range(SLOTS), len(theirs))
            ],
            [bases[1 - side] + slot * SLOT + lean for slot in theirs],
            lengths,
        )

    def single(side):
        call = rng.choice([engines[side].transfer_sync_read, engines[side].transfer_sync_write])
        return call(names[1 - side], *(column[0] for column in pieces(side, 1)))

    def batch(side):
        call = rng.choice([engines[side].batch_transfer_sync_read, engines[side].batch_transfer_sync_write])
        ours, theirs, lengths = pieces(side, 4)
        return call(names[1 - side], ours, theirs, lengths + [1] * (rng.random() < 0.1))

    def notified(side):
        opcode = rng.choice([TransferOpcode.Read, TransferOpcode.Write])
        notify = TransferNotify("step", str(len(story)))
        code = engines[side].batch_transfer_sync(names[1 - side], *pieces(side, 3), opcode, notify)
        return code, [(each.name, each.msg) for each in engines[1 - side].get_notifies()]

    def asynchronous(side):
        engine = engines[side]
        call = rng.choice([engine.batch_transfer_async_read, engine.batch_transfer_async_write])
        return (batch_id := call(names[1 - side], *pieces(side, 4))) and engine.get_batch_transfer_status(
            [batch_id]
        )

    def polled(side):
        batch_id = engines[side].transfer_submit_write(
            names[1 - side], *(each[0] for each in pieces(side, 1))
        )
        while not (status := engines[side].transfer_check_status(batch_id)):
            time.sleep(0)
        return status

    def raw_bytes(side):
        address, data = bases[side] + rng.randrange(SLOT), rng.randbytes(40)
        code = engines[side].write_bytes_to_buffer(address, data, rng.randint(0, 40))
        return code, engines[side].read_bytes_from_buffer(address, 50)

    for _ in range(steps):
        step = rng.choice(
            [register, register, unregister, single, batch, notified, asynchronous, polled, raw_bytes]
        )
        story.append((step.__name__, step(rng.randrange(2)), *map(zlib.crc32, memories)))
    return story, engines


def stories(seeds, steps):
    kept = [play(seed, steps) for seed in seeds]
    return [story for story, _ in kept]


@pytest.mark.heavy
@pytest.mark.timeout(600)  # may download the wheel
def test_seeded_calls_give_the_results_and_the_bytes_of_the_real_wheel(monkeypatch):
    # With its pool of connections, the wheel fails good transfers that follow a refused one.
    monkeypatch.setenv("MC_TCP_ENABLE_CONNECTION_POOL", "0")
    theirs = originals.on_original("mooncake", stories, range(4), 300)
    for real, ours in zip(theirs, originals.on_kvflow(stories, range(4), 300), strict=True):
        assert ours == real
    outcomes = {step[:2] for story in theirs for step in story[2:] if isinstance(step[1], int)}
    assert outcomes >= {("register", -7), ("unregister", -3), ("polled", 1), ("polled", -1)}
    assert outcomes >= {(call, code) for call in ("single", "batch", "asynchronous") for code in (0, -1)}


def calls():
    from mooncake.engine import TransferEngine

    members = inspect.getmembers(TransferEngine, inspect.isroutine)
    return {name: parameters(call) for name, call in members if not name.startswith("_")}


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_the_engines_calls_are_the_wheels():
    theirs, ours = originals.on_original("mooncake", calls), originals.on_kvflow(calls)
    for unsupported in "get_engine_ptr", "get_local_topology":
        del theirs[unsupported]
    for name in itertools.product(["transfer", "batch_transfer"], ["write", "read"]):
        # Only its CUDA builds have these, which cannot be imported without CUDA's libraries.
        *before, hint = theirs["{}_sync_{}".format(*name)]
        theirs["{}_{}_on_cuda".format(*name)] = [*before, "stream_ptr=0", hint]
    assert ours == theirs and len(ours) > 25
