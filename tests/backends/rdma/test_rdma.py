"""What only the rdma transport has to get right. Faults are made on the guest's cables."""

import asyncio
import contextlib
import ctypes
import logging
import re
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import FAR, LARGE, REUSED, Spec, both_ways, eventually, moved, outcome, started

import kvflow
from kvflow import RdmaOptions

from .guest import QUEUE_PAIRS, by_nic, connected, counted, in_the_guest, ip

pytestmark = in_the_guest

ALL = range(16)
SEVERAL_SLICES = {"block_nbytes": LARGE}
WITH_TCP = {"transports": ["rdma", "tcp"], "liveness": 4}
FAULTS = {
    "link down": ("ip link set veth1 down", "ip link set veth1 up"),
    "loss": ("tc qdisc add dev veth1 root netem loss 100%", "tc qdisc del dev veth1 root"),
    "delay": ("tc qdisc add dev veth1 root netem delay 2s limit 100000", "tc qdisc del dev veth1 root"),
    "large packets lost": (
        "tc qdisc add dev veth1 root handle 1: netem delay 10us; "
        "tc qdisc add dev veth1 parent 1:1 bfifo limit 2000",
        "tc qdisc del dev veth1 root",
    ),
    "lag": ("tc qdisc add dev veth1 root netem delay 30ms limit 100000", "tc qdisc del dev veth1 root"),
}


def ports_active(how_many=all):
    return how_many(
        "ACTIVE" in state.read_text() for state in Path("/sys/class/infiniband").glob("*/ports/1/state")
    )


@contextlib.asynccontextmanager
async def fault(name):
    """On the cable between rxe0 and rxe1."""
    make, mend = FAULTS[name]
    subprocess.run(make, shell=True, check=True)
    try:
        yield
    finally:
        subprocess.run(mend.split(), check=True)
        await eventually(lambda: ports_active() and has_address("rxe0") and has_address("rxe1"))


def has_address(device):
    return any(
        ":ffff:" in gid.read_text()
        for gid in list(Path(f"/sys/class/infiniband/{device}/ports/1/gids").glob("[0-3]"))
    )


def pinned_kib(*_):
    return int(re.search(r"VmPin:\s*(\d+)", Path("/proc/self/status").read_text())[1])


async def test_devices_are_found_and_rdma_is_preferred_to_tcp(lab):
    pair = await lab.pair(options={"rdma": None, "transports": ["tcp", "rdma"]})
    assert set(by_nic(pair.engine)) == {"rxe0:1", "rxe1:1", "rxe2:1", "rxe3:1"}
    assert pair.peer.transport == (await pair.pull([1], [2])).transport == "rdma"
    assert pair.pool.received() == moved(FAR, [1], [2])


async def test_a_peer_with_no_rdma_is_reached_over_tcp(lab):
    near, far = await lab.near(**WITH_TCP), await lab.far(transports=["tcp"], rdma=None)
    assert (await near.engine.link(far.address)).transport == "tcp"
    with pytest.raises(kvflow.InvalidArgumentError, match="no transport works"):
        await (await lab.near()).engine.link(far.address)


@contextlib.asynccontextmanager
async def every_port_down():
    ip("link set veth1 down", "link set veth3 down")
    try:
        await eventually(lambda: not ports_active(any))
        yield
    finally:
        ip("link set veth1 up", "link set veth3 up")
        await eventually(lambda: ports_active() and all(has_address(f"rxe{n}") for n in range(4)))


async def test_a_host_whose_ports_are_down_links_without_rdma_unless_an_end_requires_it(lab, caplog):
    async def start(name, **options):
        return (await lab.near(name, **{"rdma": None, "transports": ["rdma", "tcp"]} | options)).engine

    async with every_port_down():
        listener, dialer = await start("listener"), await start("dialer")
        assert (await dialer.link(listener.address)).transport == "tcp"
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
        with pytest.raises(kvflow.DeviceError, match="is down"):
            await (await start("only-rdma", transports=["rdma"])).link(listener.address)
        waiting = await (await start("with-options", rdma=RdmaOptions(devices="rxe0"))).link(listener.address)
        assert waiting.transport == "tcp"
    await eventually(lambda: waiting.transport == "rdma")
    assert (await (await start("later")).link(listener.address)).transport == "rdma"


async def test_options_override_what_is_found(lab):
    options = RdmaOptions(
        devices="rxe2:1", gid_index={"rxe2": 1}, mtu=1024, traffic_class=106, service_level=3
    )
    pair = await lab.pair(options={"rdma": options}, **SEVERAL_SLICES)
    await pair.pull([1], [2])
    assert by_nic(pair.engine) == {"rxe2:1": 2 * LARGE}
    assert pair.pool.received() == moved(FAR, [1], [2])
    for wrong, cause in [
        (RdmaOptions(devices=["rxe0", "mlx5_0"]), "mlx5_0 cannot be used; this host has rxe"),
        (RdmaOptions(devices=["rxe0:2"]), "rxe0:2 cannot be used"),
        (RdmaOptions(gid_index=200), "has no GID 200"),
        (RdmaOptions(devices="rxe0, rxe2", gid_index={"rxe0": 1, "rxe2:1": 9}), "rxe2:1 has no GID 9"),
        (RdmaOptions(gid_index={"mlx5_0": 3}), "mlx5_0 cannot be used"),
        (RdmaOptions(pkey_index=200), "has no partition key 200"),
    ]:
        with pytest.raises(kvflow.DeviceError, match=cause):
            await lab.near(rdma=wrong, **WITH_TCP)


async def test_requests_are_chained_and_never_outnumber_the_queues_slots(lab):
    pair = await lab.pair(layers=8, blocks=1024, block_nbytes=2048)
    engine, blocks = pair.engine, np.arange(0, 1024, 2)
    await connected(engine)
    before = engine.stats()
    await pair.pull(blocks, blocks[::-1])
    requests, doorbells, completions = (
        counted(engine, name) - before[f"rdma_{name}"] for name in ("requests", "doorbells", "completions")
    )
    assert requests == 8 * 512
    assert completions == doorbells <= requests / 128
    depth = counted(engine, "depth rxe0:1")
    assert depth / 2 < counted(engine, "most_slots") <= depth < requests
    assert pair.pool.received() == moved(FAR, blocks, blocks[::-1])


@pytest.mark.parametrize("call", ["fetch", "deliver"])
@pytest.mark.parametrize(("src_tp", "dst_tp"), [(1, 4), (4, 1)])
async def test_short_runs_are_packed_at_the_source_and_scattered_at_the_destination(
    lab, call, src_tp, dst_tp
):
    prefill, decode = (await lab.near("prefill")).engine, (await lab.near("decode")).engine
    sources = [rank.compute() for rank in Spec(tp=src_tp, dim=64, tokens=range(256)).ranks(prefill)]
    ranks = Spec(tp=dst_tp, dim=64, tokens=range(256)).ranks(decode)
    if call == "fetch":
        tickets = [prefill.offer(source.select()).ticket for source in sources]
        done = await asyncio.gather(*(decode.fetch(tickets, rank.select()) for rank in ranks))
    else:
        tickets = [decode.reserve(rank.select()).ticket for rank in ranks]
        done = await asyncio.gather(*(prefill.deliver(source.select(), tickets) for source in sources))
    nbytes = sum(transfer.nbytes for transfer in done)
    assert all(rank.holds() for rank in ranks)
    assert prefill.stats()["packed_nbytes"] == (nbytes if dst_tp > 1 else 0)
    assert counted(decode, "requests") < nbytes / 512 / 10


async def test_memory_is_registered_once_and_let_go_by_unregister(lab):
    pair = await lab.pair(**SEVERAL_SLICES)
    for block in range(3):
        await pair.pull([block], [block])
        await pair.push([8], [8 + block])
    assert counted(pair.engine, "registrations") == 1
    before = pinned_kib()
    await pair.engine.unregister(pair.cache)
    assert before - pinned_kib() >= 2 * 16 * LARGE / 1024


async def test_a_store_call_registers_its_buffers_only_if_they_move_over_rdma(lab):
    pair = await lab.pair()
    async with kvflow.Store(pair.engine, capacity="1MiB") as store:
        # The cache and the node's memory are private too, but they last, so they are registered ahead.
        assert counted(pair.engine, "registrations") == 2
        assert await store.put("key", b"value") == "stored"
        assert await store.get("key") == b"value"
        assert counted(pair.engine, "registrations") == 2


@both_ways
@pytest.mark.parametrize("transports", [["rdma"], ["rdma", "tcp"]], ids=" ".join)
async def test_a_low_memlock_limit_is_named(lab, way, transports, caplog):
    def limit(side):
        # Without CAP_IPC_LOCK, as any user but root is.
        header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, nothing) == 0
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (1 << 20, 1 << 20))

    far, near = await lab.process(), await lab.near(transports=transports)
    await far.run(limit)
    await far.start("far", **lab.options(transports=transports, rdma=RdmaOptions(devices="rxe1")))
    await far.add_cache(**SEVERAL_SLICES)
    near.add_cache(**SEVERAL_SLICES)
    await near.connect(far.address)
    ends = (near.remote, near.cache) if way == "pull" else (near.cache, near.remote)
    result = await outcome(getattr(near.engine, f"{way}_blocks")(*ends, [1], [2]))
    if "tcp" in transports:
        assert result.transport == "tcp"
        assert way == "push" or "memlock limit of 1024 KiB" in caplog.text
    else:
        assert isinstance(result, kvflow.CapacityError) and "memlock limit of 1024 KiB" in str(result)


async def test_a_key_that_goes_bad_fails_its_own_transfer_alone(lab):
    pair = await lab.pair(relayed=True, **SEVERAL_SLICES)
    await pair.far.add_cache("doomed", **SEVERAL_SLICES)
    spare, doomed = pair.near.add_cache("spare", **SEVERAL_SLICES), await pair.peer.cache("doomed")
    await pair.engine.pull_blocks(doomed, spare, [0], [0])
    await pair.pull([0], [0])
    await connected(pair.engine)
    connections = counted(pair.engine, "connections")
    pair.relay.inbound.pause()  # so that the READs meet the bad key before FORGET arrives
    await pair.far.run(lambda side: side.engine.unregister(side.caches["doomed"]))
    completions = counted(pair.engine, "completions")
    bad, good = (
        await started(pair.engine.pull_blocks(doomed, spare, [1], [1])),
        await started(pair.pull(ALL, ALL)),
    )
    await eventually(lambda: counted(pair.engine, "completions") > completions)
    pair.relay.inbound.resume()
    assert isinstance(await outcome(bad), kvflow.NotFoundError)
    assert (await good).transport == "rdma"
    assert pair.pool.received() == moved(FAR, ALL, ALL)
    await connected(pair.engine)
    assert counted(pair.engine, "connections") == connections + 1


async def test_a_cancelled_transfer_drains_and_breaks_no_connection(lab):
    pair = await lab.pair(blocks=64, **SEVERAL_SLICES)
    spare = pair.near.add_cache("spare", blocks=64, **SEVERAL_SLICES)
    cancelled = await started(pair.pull(range(64), range(64)))
    neighbour = await started(pair.engine.pull_blocks(pair.remote, spare, ALL, ALL))
    await eventually(pair.pool.touched)
    cancelled.cancel()
    await outcome(cancelled)
    pair.pool.fill(REUSED)
    await neighbour
    assert pair.near.received("spare") == moved(FAR, ALL, ALL) and pair.pool.received() == {}
    await connected(pair.engine)
    assert counted(pair.engine, "connections") == QUEUE_PAIRS


@pytest.mark.parametrize("name", ["link down", "loss", "delay"])
async def test_a_failed_path_falls_back_to_tcp_and_comes_back(lab, name, caplog):
    pair = await lab.pair(options=WITH_TCP, **SEVERAL_SLICES)
    await pair.pull([0], [0])
    async with fault(name):
        assert (await pair.pull(ALL, ALL)).transport == "tcp"
        assert pair.pool.received() == moved(FAR, ALL, ALL)
        pair.pool.fill(REUSED)
        assert pair.peer.transport == "tcp"
        assert any(
            r.levelno == logging.WARNING and "falling back to tcp" in r.message for r in caplog.records
        )
        await pair.push([1], [1])
    await eventually(lambda: pair.peer.transport == "rdma")
    assert (await pair.pull([2], [3])).transport == "rdma"
    assert pair.pool.received() == moved(FAR, [2], [3])


@pytest.mark.parametrize("name", ["link down", "loss", "delay"])
async def test_a_failed_path_with_no_fallback_fails_its_calls_and_writes_nothing_later(lab, name):
    pair = await lab.pair(**SEVERAL_SLICES)
    await pair.pull([0], [0])
    async with fault(name):
        with pytest.raises(kvflow.DeviceError, match="no RDMA path works"):
            await pair.pull(ALL, ALL)
        pair.pool.fill(REUSED)
        with pytest.raises(kvflow.DeviceError, match=r"(?i)rdma"):
            await (await lab.near("late")).engine.link(pair.far.address)
        await packets_delivered()
    await pair.pull([2], [3])
    assert pair.pool.received() == moved(FAR, [2], [3])


async def test_a_longer_retry_timeout_outlasts_a_delay(lab):
    far, near = await lab.far(), await lab.near(rdma=RdmaOptions(devices="rxe0", retry_timeout=30))
    await far.add_cache()
    near.add_cache()
    await near.connect(far.address)
    await connected(near.engine)
    async with fault("delay"):
        await near.engine.pull_blocks(near.remote, near.cache, [1], [2])
    assert near.received() == moved(FAR, [1], [2])
    assert counted(near.engine, "connections") == QUEUE_PAIRS


async def test_a_path_that_passes_only_small_packets_is_given_up(lab):
    pair = await lab.pair(options={"transports": ["rdma", "tcp"]}, blocks=64, **SEVERAL_SLICES)
    async with fault("large packets lost"):
        assert (await pair.pull(range(64), range(64))).transport == "tcp"
    assert counted(pair.engine, "connections") <= 5 * QUEUE_PAIRS
    assert pair.pool.received() == moved(FAR, range(64), range(64))


async def packets_delivered():
    """Wait until the cable holds nothing back."""
    show = ["tc", "-s", "qdisc", "show", "dev", "veth1"]
    await eventually(lambda: "backlog 0b" in subprocess.check_output(show, text=True), every=0.1)


@pytest.mark.parametrize("name", ["lag", "delay"])
async def test_no_byte_of_a_cancelled_read_lands_after_a_relink(lab, name):
    pair = await lab.pair(options=WITH_TCP, **SEVERAL_SLICES)
    await pair.pull([0], [0])
    async with fault(name):
        doorbells = counted(pair.engine, "doorbells")
        pulling = await started(pair.pull(ALL, ALL))
        await eventually(lambda: counted(pair.engine, "doorbells") > doorbells)
        pulling.cancel()
        await asyncio.gather(outcome(pulling), pair.engine.unlink(pair.peer, force=True))
        pair.pool.fill(REUSED)
        await pair.link()
        await packets_delivered()
    await pair.pull([2], [3])
    assert pair.pool.received() == moved(FAR, [2], [3])


async def test_a_frozen_source_can_be_read_but_confirms_nothing(lab):
    pair = await lab.pair(**SEVERAL_SLICES)
    await pair.pull([0], [0])
    await pair.far.freeze()
    pulling = await started(pair.pull([1], [1]))
    await eventually(lambda: pair.pool.received() == moved(FAR, [0, 1], [0, 1]))
    assert not pulling.done()
    await pair.far.kill()
    assert isinstance(await outcome(pulling), kvflow.PeerLostError)


@pytest.mark.parametrize("name", ["link down", "loss"])
async def test_slices_are_striped_over_two_devices_and_fail_over(lab, name):
    far, near = (
        await lab.far(rdma=RdmaOptions(devices="rxe3, rxe1")),
        await lab.near(rdma=RdmaOptions(devices="rxe0, rxe2")),
    )
    engine, blocks = near.engine, range(64)
    await far.add_cache(blocks=64, **SEVERAL_SLICES)
    near.add_cache(blocks=64, **SEVERAL_SLICES)
    await near.connect(far.address)
    await connected(engine, ports=2)
    await engine.pull_blocks(near.remote, near.cache, blocks, blocks)
    striped = by_nic(engine)
    assert min(striped.values()) >= 2 << 20 and sum(striped.values()) == 128 * LARGE
    near.pool.fill(REUSED)
    pulling = await started(engine.pull_blocks(near.remote, near.cache, blocks, blocks))
    async with fault(name):
        await pulling
        before = by_nic(engine)
        await engine.pull_blocks(near.remote, near.cache, ALL, ALL)
        assert by_nic(engine) == before | {"rxe2:1": before["rxe2:1"] + 32 * LARGE}
    assert near.peer.transport == "rdma"
    assert near.received() == moved(FAR, blocks, blocks)
