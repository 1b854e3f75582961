"""With no secret, layers that are given this host's LAN address work together, and no other host gets in."""

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import any_transport
from support.confine import HOSTS, two_hosts

from kvflow.compat import memfabric_hybrid
from kvflow.compat.memfabric_hybrid import shm

from .datadist_rig import SUCCESS, Cluster, cluster_info
from .hosts import Host, pattern
from .stores import memcache, mooncake

pytestmark = any_transport

HERE, THERE = HOSTS


@pytest.fixture
async def hosts(lab):
    def prepare(side):
        for name in "KVFLOW_SECRET", "KVFLOW_INSECURE":
            os.environ.pop(name, None)
        side.stack, side.said = contextlib.ExitStack(), []
        logging.getLogger("kvflow.compat").addFilter(lambda record: side.said.append(record.getMessage()))

    both = await two_hosts(lab)
    for host in both:
        await host.run(prepare)
    yield both
    for host in both:
        await host.do(lambda side: side.stack.close())


def listeners(side):
    """The address and the port of each, as the kernel lists them."""
    rows = [
        row.split() for name in ("tcp", "tcp6") for row in Path("/proc/net", name).read_text().splitlines()
    ]
    return [row[1].split(":") for row in rows if row[3] == "0A"]


def assert_refused(side, ports):
    for port in ports:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((HERE, int(port, 16)))


def engines(side, library, metadata="P2PHANDSHAKE"):
    ends = [Host(library, seed, name=f"{HERE}:{26000 + seed}", registry=metadata) for seed in (1, 2)]
    for seed, end in enumerate(ends, 1):
        side.stack.callback(lambda end=end: end.engine._opened.close())
        assert end.register() == 0
        end.name = f"{HERE}:{end.engine.get_rpc_port() if metadata == 'P2PHANDSHAKE' else 26000 + seed}"
    first, second = ends
    assert first.engine.transfer_sync_write(second.name, first.base, second.base, 8) == 0
    assert second.engine.transfer_sync_write(second.name, second.base, second.base + 8, 8) == 0
    assert np.array_equal(second.bytes()[:16], np.tile(pattern(1)[:8], 2))


def stores(side):
    # SGLang's prefill server opens its config store so. Any registry serves as a master.
    assert memfabric_hybrid.create_config_store(f"tcp://{HERE}:26500") == 0
    side.stack.callback(memfabric_hybrid._config_store.close_store, (HERE, 26500))
    for node, client in (
        [mooncake(f"{HERE}:26500", capacity, name=HERE) for capacity in (1 << 20, 0)],
        [
            memcache(f"tcp://{HERE}:26500", capacity, hcom_url=f"tcp://{HERE}:7000")
            for capacity in (1 << 20, 0)
        ],
    ):
        side.stack.callback(node.close), side.stack.callback(client.close)
        assert client.put("key", b"value") == 0 and node.get("key") == b"value"
        assert not hasattr(node, "get_hostname") or node.get_hostname().startswith(f"{HERE}:")
    engines(side, "rdma", f"http://{HERE}:26500/metadata")


def collective(side):
    side.stack.callback(shm.uninitialize)
    assert shm.initialize(f"tcp://{HERE}:8572", 1, 0) == 0
    assert shm.create(0, 1, 0, 0).all_gather(b"x") == b"x"


def cluster(side):
    first = Cluster(1, "host", listen_ip_info=f"{HERE}:26100")
    side.stack.callback(first.datadist.finalize)
    devices = [{"device_id": str(rank), "rank_id": str(rank)} for rank in range(2)]
    first.datadist.link(
        "pd", {1: 0, 2: 1}, json.dumps({"server_list": [{"server_id": HERE, "device": devices}]})
    )
    # A process has one cluster at a time.
    program = "from compat.test_one_host import dial_cluster; dial_cluster()"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True)


def dial_cluster():
    datadist = Cluster(2, "host", listen_ip_info=None).datadist
    assert datadist.link_clusters([cluster_info(1, f"{HERE}:26100")], 20_000)[0] is SUCCESS


async def test_every_layer_works_on_its_lan_address_and_listens_only_on_loopback(hosts):
    here, there = hosts
    for library in "tcp", "memfabric":
        await here.run(engines, library)
    for layer in stores, collective, cluster:
        await here.run(layer)
    found = await here.run(listeners)
    assert len(found) >= 12 and {
        socket.inet_ntoa(int(ip, 16).to_bytes(4, sys.byteorder)) for ip, _ in found
    } == {"127.0.0.1"}
    await there.run(assert_refused, [port for _, port in found])
    (said,) = await here.run(lambda side: side.said)
    assert f"loopback in place of {HERE}" in said and "KVFLOW_SECRET" in said


async def test_a_session_whose_config_store_is_on_another_host_asks_for_a_secret(hosts):
    def start(side):
        return memfabric_hybrid.TransferEngine().initialize(f"tcp://{THERE}:26500", HERE, "Decode"), side.said

    code, (said,) = await hosts[0].run(start)
    assert code == -2000 and "set secret= or KVFLOW_SECRET" in said
