"""Finding the way on fabrics as they are built: isolated rails, pods, bonds, and ports that come late."""

import ctypes
import mmap
import os
import time
from pathlib import Path

import numpy as np
import pytest
from support import FAR, LARGE, REUSED, eventually, moved

from kvflow import RdmaOptions
from kvflow.cli.doctor import transports as doctor

from .guest import by_nic, cables, connected, counted, in_the_guest, ip

pytestmark = in_the_guest

CLONE_NEWNET, MS_BIND, SYS_MBIND, MPOL_BIND = 0x40000000, 0x1000, 237, 2
ONE_SUBNET = ["addr add 10.78.0.1/24 dev near0", "addr add 10.78.0.2/24 dev far0"]


async def start(lab, slices=1, *, ports=1, transports=("rdma",), **options):
    """Give an engine on the devices near0, near1, ... and one on far0, far1, ..., each with a cache."""

    def on(side):
        devices = [f"{side}{number}" for number in range(ports)]
        return {"rdma": RdmaOptions(devices=devices, **options), "transports": transports}

    far, near = await lab.far(**on("far")), await lab.near(**on("near"))
    shape = {"blocks": 4 * slices, "block_nbytes": LARGE}
    await far.add_cache(**shape)
    near.add_cache(**shape)
    return near, far


async def link(lab, **options):
    near, far = await start(lab, **options)
    await near.connect(far.address)
    return near


def carried_since(before, engine):
    return {port for port, nbytes in by_nic(engine).items() if nbytes > before[port]}


async def pull_all(near):
    """Give the ports that carried any of it."""
    before, blocks = by_nic(near.engine), range(len(near.pool.blocks))
    near.pool.fill(REUSED)
    await near.engine.pull_blocks(near.remote, near.cache, blocks, blocks)
    assert near.received() == moved(FAR, blocks, blocks)
    return carried_since(before, near.engine)


@pytest.fixture
def cable():
    with cables(("near0", "far0")):
        yield


@pytest.fixture
def crossed_rails():
    """Eight, of which the addresses say nothing, and the numbers mislead. Rail 4 is down."""
    addresses = [f"addr add 10.78.0.{1 + n}/24 dev near{n}" for n in range(8)]
    addresses += [f"addr add 10.78.0.{101 + n}/24 dev far{n}" for n in range(8)]
    with cables(*((f"near{n}", f"far{(n + 5) % 8}") for n in range(8)), setup=addresses):
        ip("link set near4 down")
        yield


async def test_isolated_rails_are_found_and_remembered_and_a_late_one_joins(
    crossed_rails, lab, record_property
):
    near, far = await start(lab, slices=8, ports=8)
    engine, started = near.engine, time.monotonic()
    await near.connect(far.address)
    record_property("seconds to link", time.monotonic() - started)
    await connected(engine, ports=7)
    record_property("seconds to find every rail", time.monotonic() - started)
    assert await pull_all(near) == {f"near{n}:1" for n in range(8) if n != 4}
    assert counted(engine, "detours") == 7
    await engine.unlink(near.peer)
    started = time.monotonic()
    await near.connect(far.address)
    await connected(engine, ports=7)
    record_property("seconds to find them again", time.monotonic() - started)
    assert counted(engine, "detours") == 7
    ip("link set near4 up")
    await connected(engine, ports=8)
    assert len(await pull_all(near)) == 8


async def test_a_link_moves_to_rdma_when_its_only_port_comes_up(cable, lab, caplog):
    ip("link set near0 down")
    near = await link(lab, transports=["rdma", "tcp"])
    assert await pull_all(near) == set()
    assert near.peer.transport == "tcp" and "port near0:1 is down" in caplog.text
    ip(*ONE_SUBNET, "link set near0 up")
    await eventually(lambda: near.peer.transport == "rdma")
    assert await pull_all(near) == {"near0:1"}


def enter_a_pod(_):
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    return os.getpid()


def addresses_by_port(side):
    return by_nic(side.engine, "addresses")


async def test_an_engine_uses_only_the_gids_of_its_own_namespace(cable, lab):
    pod = await lab.process()
    pid = await pod.run(enter_a_pod)
    await pod.start("pod", transports=["rdma"], rdma=RdmaOptions(devices="near0, rxe0"))
    # With no interface on any device, it can only use the host's addresses.
    assert await pod.run(addresses_by_port) == {"near0:1": 1, "rxe0:1": 1}
    ip(f"link add net1 link near0 netns {pid} type macvlan")
    await pod.run(lambda _: ip("addr add 10.78.0.9/24 dev net1", "link set net1 up"))
    await pod.run(lambda side: eventually(lambda: addresses_by_port(side) == {"near0:1": 1, "rxe0:1": 0}))
    finding = doctor._rdma(doctor._Trial(await pod.run(addresses_by_port)))
    assert finding.text.endswith("with near0:1") and "port rxe0:1 has no address" in finding.notes[0]
    # So the pod's entry comes before the host's in the port's table.
    ip(*ONE_SUBNET)
    gids = Path("/sys/class/infiniband/near0/ports/1/gids")
    await eventually(lambda: "ffff:0a4e:0001" in "".join((gids / str(n)).read_text() for n in range(4)))
    assert "ffff:0a4e:0009" in (gids / "1").read_text()
    near = await link(lab)
    assert by_nic(near.engine, "addresses") == {"near0:1": 1}
    assert await pull_all(near) == {"near0:1"}


async def test_another_gid_is_tried_when_one_fails(cable, lab):
    ip(*ONE_SUBNET, "addr add 10.79.0.1/24 dev near0", "addr add 10.79.0.2/24 dev far0")
    lose = "neigh replace {} dev near0 lladdr 02:00:00:00:00:01".format  # Nobody has that MAC address.
    ip(lose("10.78.0.2"))
    near = await link(lab)
    assert await pull_all(near) == {"near0:1"} and counted(near.engine, "detours") > 0
    ip("neigh delete 10.78.0.2 dev near0", lose("10.79.0.2"))
    assert await pull_all(near) == {"near0:1"}


@pytest.fixture
def bond():
    setup = [
        f"link add {side}0 mtu 9000 type bond mode balance-xor xmit_hash_policy layer3+4"
        for side in ("near", "far")
    ]
    setup += [f"link set {side}-{leg} master {side}0" for side in ("near", "far") for leg in "ab"]
    with cables(
        ("near-a", "far-a"), ("near-b", "far-b"), setup=setup + ONE_SUBNET, devices=["near0", "far0"]
    ):
        yield


async def test_queue_pairs_spread_over_the_links_of_a_bond(bond, lab):
    near = await link(lab, slices=16, queue_pairs=16)
    await connected(near.engine, each=16)
    await pull_all(near)
    for leg in "ab":
        assert int(Path(f"/sys/class/net/near-{leg}/statistics/rx_bytes").read_text()) >= 1 << 20


@pytest.fixture
def a_port_on_each_node(tmp_path):
    """Soft-RoCE has no NUMA node, so a copy of its folder says that near0 is on 0, and near1 on 1."""
    devices, libc = Path("/sys/class/infiniband"), ctypes.CDLL(None)
    second = ["addr add 10.79.0.1/24 dev near1", "addr add 10.79.0.2/24 dev far1"]
    with cables(("near0", "far0"), ("near1", "far1"), setup=ONE_SUBNET + second):
        for device in devices.iterdir():
            (tmp_path / device.name / "device").mkdir(parents=True)
            for entry in device.resolve().iterdir():
                (tmp_path / device.name / entry.name).symlink_to(entry)
        for node in (0, 1):
            (tmp_path / f"near{node}/device/numa_node").write_text(f"{node}\n")
        assert libc.mount(bytes(tmp_path), bytes(devices), None, ctypes.c_ulong(MS_BIND), None) == 0
        yield
        assert libc.umount(bytes(devices)) == 0


def memory_on(nodes):
    """A MiB on each."""
    memory = np.frombuffer(mmap.mmap(-1, len(nodes) << 20, mmap.MAP_PRIVATE), "uint8")
    for place, node in enumerate(nodes):
        span = map(ctypes.c_ulong, [memory.ctypes.data + (place << 20), 1 << 20, MPOL_BIND])
        mask = ctypes.byref(ctypes.c_ulong(1 << node))
        assert ctypes.CDLL(None).syscall(SYS_MBIND, *span, mask, ctypes.c_ulong(8), 0) == 0
    return memory


async def test_memory_takes_the_ports_of_its_numa_node_or_all_if_it_spans_nodes(a_port_on_each_node, lab):
    near, far = await start(lab, ports=2)
    engine, data = near.engine, np.random.default_rng(0).integers(256, size=2 << 20, dtype="uint8")
    await far.run(lambda side: side.engine.register_region("source", data, access="r").name)
    source = await (await engine.link(far.address)).region("source")
    await connected(engine, ports=2)
    for nodes, ports in [([1, 1], {"near1:1"}), ([0, 1], {"near0:1", "near1:1"})]:
        memory, before = memory_on(nodes), by_nic(engine)
        await engine.read(
            source, engine.register_region(f"from-node-{nodes[0]}", memory), [(0, 0, memory.nbytes)]
        )
        assert np.array_equal(memory, data) and carried_since(before, engine) == ports
