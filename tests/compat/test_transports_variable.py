"""KVFLOW_TRANSPORTS is the one way in which a layer comes to use hixl."""

import os

import numpy as np
import pytest
from support import any_transport, hixl

import kvflow
from kvflow.compat import llm_datadist as ld
from kvflow.compat import memcache_hybrid, memfabric_hybrid
from kvflow.compat._protocols import store_transports_for, transports_for
from kvflow.compat.mooncake.engine import TransferEngine
from kvflow.compat.mooncake.store import MooncakeDistributedStore

from .datadist_rig import Cluster, cluster_info, contents
from .hosts import NBYTES, Host, pattern

VARIABLE = "KVFLOW_TRANSPORTS"


def carriers():
    """The transports of the transfers that this process's running engines have made."""
    families = (family for family in kvflow.Metrics().collect() if family.name == "kvflow_transferred_bytes")
    return {sample.labels["transport"] for family in families for sample in family.samples}


async def with_variable(lab, monkeypatch, value):
    """Gives a second process. It and this one have HIXL's library, and the variable."""

    def prepare(side):
        os.environ[VARIABLE] = value

    monkeypatch.setenv(VARIABLE, value)
    hixl.load()
    child = await lab.process(prepare=hixl.load)
    await child.run(prepare)
    return child


@pytest.mark.standin
@any_transport
@pytest.mark.parametrize(
    ("library", "value", "carrier"),
    [
        ("ascend", "hixl,tcp", "hixl"),
        ("ascend", "", "local"),
        ("tcp", "hixl,tcp", "tcp"),
        ("memfabric", " 'HIXL' ", "hixl"),
        ("memfabric", "", "local"),
    ],
)
async def test_a_transfer_engine_uses_hixl_only_if_the_variable_names_it(
    lab, monkeypatch, library, value, carrier
):
    def start(side):
        side.host = Host(library, 2, "npu")
        assert side.host.register() == 0
        return side.host.name, side.host.base

    child = await with_variable(lab, monkeypatch, value)
    name, base = await child.run(start)
    near = lab._own(Host(library, 1, "npu"))
    assert near.engine.transfer_sync_read(name, near.base, base, NBYTES) == 0  # Into unregistered memory.
    assert np.array_equal(near.bytes(), pattern(2))
    near.fill(3)
    assert near.register() == near.engine.transfer_sync_write(name, near.base, base, NBYTES) == 0
    assert np.array_equal(await child.run(lambda side: side.host.bytes()), pattern(3))
    assert carriers() == {carrier}


@pytest.mark.standin
@any_transport
@pytest.mark.parametrize(("value", "carrier"), [("hixl,tcp", "hixl"), ("", "local")])
async def test_llm_datadist_follows_the_variable_and_not_its_own_option(lab, monkeypatch, value, carrier):
    def start(side):
        side.engine = Cluster(2, "npu", transfer_backend="hixl")
        side.engine.register(2, ld.BlocksCacheKey(2, 0))
        return side.engine.address

    address = await (await with_variable(lab, monkeypatch, value)).run(start)
    near = lab._own(Cluster(1, "npu", transfer_backend="hixl"))
    near.datadist.link_clusters([cluster_info(2, address)], 20_000)
    near.manager.pull_blocks(ld.BlocksCacheKey(2, 0), near.register(1), [0, 1, 2, 3], [0, 1, 2, 3])
    assert np.array_equal(near.holds(1), contents(2))
    assert carriers() == {carrier}


@pytest.mark.parametrize(
    ("value", "protocol", "engines", "stores"),
    [
        ("", "ascend", None, None),
        ("local, HIXL", "ascend", ["local", "hixl"], ["local", "tcp"]),
        ("rdma", "device_rdma", ["rdma"], ["rdma"]),
        ("local,hixl", "host_tcp", ["tcp"], ["tcp"]),
    ],
)
def test_a_store_takes_what_is_named_except_hixl(monkeypatch, value, protocol, engines, stores):
    monkeypatch.setenv(VARIABLE, value)
    assert (transports_for(protocol), store_transports_for(protocol)) == (engines, stores)


@pytest.mark.parametrize("value", ["hixl,pigeon", ","])
def test_every_layer_refuses_a_bad_value_and_names_the_variable(monkeypatch, caplog, value):
    monkeypatch.setenv(VARIABLE, value)
    complaint = f"{VARIABLE}: transports must be some of"
    memcache, config = memcache_hybrid.DistributedObjectStore(), memcache_hybrid.LocalConfig()
    config.meta_service_url, config.dram_size = "127.0.0.1:1", "0"
    for start in [
        lambda: TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "ascend", ""),
        lambda: memfabric_hybrid.TransferEngine().initialize("tcp://127.0.0.1", "127.0.0.1", "Decode"),
        lambda: MooncakeDistributedStore().setup(
            "127.0.0.1", "P2PHANDSHAKE", 0, 0, "rdma", "", "127.0.0.1:1"
        ),
        lambda: memcache.setup(config) or memcache.init(0),
    ]:
        caplog.clear()
        assert start() != 0 and complaint in caplog.text
    with pytest.raises(ld.LLMException, match=complaint):
        Cluster(1, "host")
