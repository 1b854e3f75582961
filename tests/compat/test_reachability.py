"""A layer on two hosts gives an address that the other can reach, or says what to change."""

import asyncio
import contextlib
import logging
import os
import socket

import pytest
from support import any_transport
from support.confine import HOSTS, ip, two_hosts

import kvflow
from kvflow.blocking.threaded import Threaded
from kvflow.compat import llm_datadist as ld
from kvflow.compat import memfabric_hybrid
from kvflow.compat.memfabric_hybrid import shm
from kvflow.compat.mooncake.engine import TransferEngine
from kvflow.compat.mooncake.store import MooncakeDistributedStore
from kvflow.control.address import parse_address

from .datadist_rig import SUCCESS, Cluster, cluster_info
from .stores import memcache

pytestmark = any_transport

HERE, THERE = HOSTS
REGISTRY = f"{THERE}:26500"


@pytest.fixture
async def hosts(lab):
    """Neither has a default route, and the first has another network too. The second runs the registry."""

    def prepare(side):
        os.environ["KVFLOW_SECRET"] = "shared"
        side.stack, side.said = contextlib.AsyncExitStack(), []
        logging.getLogger("kvflow.compat").addFilter(lambda record: side.said.append(record.getMessage()))

    here, there = await two_hosts(lab)
    for command in (
        "link add name spare type veth peer name spare-end",
        "address add 198.51.100.1/24 dev spare",
        "link set dev spare up",
        "link set dev spare-end up",
    ):
        await here.run(ip, command)
    for host in here, there:
        await host.run(prepare)
    await there.do(lambda side: side.stack.callback(Threaded(kvflow.Registry(REGISTRY)).start().close))
    yield here, there
    for host in here, there:
        await host.do(lambda side: side.stack.aclose())


def set_up(side, name, capacity=1 << 20):
    store = side.store = MooncakeDistributedStore()
    side.stack.callback(store.close)
    return store.setup(name, "P2PHANDSHAKE", capacity, 0, "tcp", "", REGISTRY)


def initialize(side, name, metadata):
    engine = side.layer = TransferEngine()
    assert engine.initialize(name, metadata, "tcp", "") == 0, side.said
    side.stack.callback(engine._opened.close)
    return engine.get_rpc_port()


@pytest.mark.parametrize("name", ["localhost", "127.0.0.1:12345", "0.0.0.0", "only-a-label.invalid", HERE])
async def test_a_mooncake_store_is_reached_whatever_it_calls_itself(hosts, name):
    def put_and_get(side):
        with contextlib.closing(MooncakeDistributedStore()) as store:
            assert store.setup("localhost", "P2PHANDSHAKE", 0, 0, "tcp", "", REGISTRY) == 0
            return store.put("key", b"value"), store.get("key")

    here, there = hosts
    assert await here.run(set_up, name) == 0
    assert (await here.run(lambda side: side.store.get_hostname())).startswith(f"{HERE}:")
    assert await there.run(put_and_get) == (0, b"value")


async def test_a_member_that_is_bound_to_loopback_is_refused(hosts):
    here, _ = hosts
    await here.run(lambda side: os.environ.update(MC_TCP_BIND_ADDRESS="127.0.0.1"))
    assert await here.run(set_up, HERE) == -600
    assert f"listen on {HERE}" in await here.run(lambda side: side.said[0])


async def test_a_member_with_no_secret_does_not_face_the_network(hosts):
    here, _ = hosts
    await here.run(lambda side: os.environ.pop("KVFLOW_SECRET"))
    assert await here.run(set_up, "localhost") < 0
    assert "KVFLOW_SECRET" in await here.run(lambda side: side.said[0])


@pytest.mark.parametrize(
    "host",
    # The last two name the network by an address that this host has no plain route to.
    ["127.0.0.1", "0.0.0.0/0", "192.0.2.9/24", "192.0.2.255/24", "192.0.0.0/16"],
)
async def test_a_memcache_member_is_reached(hosts, host):
    def join(side):
        side.stack.callback(memcache(REGISTRY, hcom_url=f"tcp://{host}:7000").close)

    def put_and_get(side):
        with contextlib.closing(memcache(REGISTRY, 0)) as store:
            return store.put("key", b"value"), store.get("key")

    here, there = hosts
    await here.run(join)
    assert await there.run(put_and_get) == (0, b"value")


@pytest.mark.parametrize(
    ("name", "known_as"),
    [
        ("localhost:1", "localhost:1"),
        ("prefill.invalid", "prefill.invalid"),
        ("0.0.0.0:1:npu_2", "0.0.0.0:1"),
        ("0.0.0.0:1:npu_2", "0.0.0.0:1:npu_2"),
    ],
)
async def test_an_engine_with_a_metadata_server_is_reached_by_its_name(hosts, name, known_as):
    def probe(side):
        engine = TransferEngine()
        assert engine.initialize("localhost:2", metadata, "tcp", "") == 0
        with contextlib.closing(engine._opened):
            return engine.send_probe(known_as)

    here, there = hosts
    metadata = f"http://{REGISTRY}/metadata"
    await here.run(initialize, name, metadata)
    assert await there.run(probe) == 0


async def test_a_wildcard_serves_peers_that_are_given_its_address(hosts):
    def start_cluster(side, cluster_id, listen):
        side.cluster = Cluster(cluster_id, "host", listen_ip_info=listen)
        side.stack.push_async_callback(side.cluster.close)

    def start_session(side):
        engine = memfabric_hybrid.TransferEngine()
        side.stack.callback(engine.destroy)
        return engine.initialize(f"tcp://{REGISTRY}", "0.0.0.0:26001", "Decode")

    here, there = hosts
    port = await here.run(initialize, "0.0.0.0", "P2PHANDSHAKE")
    assert await here.run(start_session) == 0
    await there.run(initialize, THERE, "P2PHANDSHAKE")
    for each in port, 26001:
        assert await there.run(lambda side, peer: side.layer.send_probe(peer), f"{HERE}:{each}") == 0
    await here.run(start_cluster, 1, "0.0.0.0:26000")
    await there.run(start_cluster, 2, None)
    info = cluster_info(1, f"{HERE}:26000")
    assert await there.run(lambda side: side.cluster.datadist.link_clusters([info], 20_000)[0]) is SUCCESS


@pytest.mark.parametrize(
    ("first", "then"), [(None, "0.0.0.0:26000"), ("0.0.0.0:26001", "127.0.0.1:26000")], ids=["to", "from"]
)
async def test_a_cluster_switches_roles_to_and_from_a_wildcard(hosts, first, then):
    def switch(side):
        cluster = Cluster(1, "host", listen_ip_info=first)
        side.stack.push_async_callback(cluster.close)
        cluster.datadist.switch_role(ld.LLMRole.PROMPT, {"llm.listenIpInfo": then})
        socket.create_connection(parse_address(cluster.address)).close()

    here, _ = hosts
    await here.run(switch)


async def test_the_first_failure_names_a_peer_that_is_known_by_loopback(hosts):
    here, there = hosts
    port = await here.run(initialize, "localhost", "P2PHANDSHAKE")
    await there.run(initialize, THERE, "P2PHANDSHAKE")
    for host in "localhost", HERE:
        assert await there.run(lambda side, peer: side.layer.send_probe(peer), f"{host}:{port}") == -102
    assert ["loopback" in each for each in await there.run(lambda side: side.said)] == [True, True]


async def test_a_session_on_loopback_is_refused_if_its_config_store_is_elsewhere(hosts):
    def start_session(side):
        engine = memfabric_hybrid.TransferEngine()
        side.stack.callback(engine.destroy)
        code = engine.initialize(f"tcp://{REGISTRY}", "127.0.0.1:10000", "Prefill")
        return code, memfabric_hybrid.get_and_clear_last_err_msg()

    here, there = hosts
    code, cause = await here.run(start_session)
    assert code == -2000 and f"make it {HERE}:10000" in cause
    assert await there.run(start_session) == (0, "")


async def test_ranks_meet_through_a_config_store_on_a_wildcard(hosts):
    def gather(side, rank, host):
        side.stack.callback(shm.uninitialize)
        assert shm.initialize(f"tcp://{host}:8572", 2, rank, 0, shm.ShmConfig(create_timeout=20)) == 0
        return shm.create(0, 2, rank, 0).all_gather(bytes([rank]))

    here, there = hosts
    assert await asyncio.gather(here.run(gather, 0, "0.0.0.0"), there.run(gather, 1, HERE)) == [b"\0\1"] * 2
