"""With no secret, a layer serves neither another host nor another OS user."""

import logging
import os

import pytest
from support import any_transport, require

import kvflow
from kvflow.compat import memcache_hybrid, memfabric_hybrid
from kvflow.compat.memfabric_hybrid import shm
from kvflow.compat.mooncake.engine import TransferEngine
from kvflow.compat.mooncake.store import MooncakeDistributedStore

from .datadist_rig import Cluster, Far, cluster_info
from .hosts import FarHost
from .stores import registry

STRANGER = 54321


def start_cluster(listen):
    with pytest.raises(RuntimeError) as caught:
        Cluster(1, "host", listen_ip_info=listen)
    logging.getLogger("kvflow").warning("%s", str(caught.value))
    return -1


def serve_meta(listen):
    memcache_hybrid.MetaService.setup(memcache_hybrid.MetaConfig(listen))
    return memcache_hybrid.MetaService.main()


LISTENERS = {
    "mooncake": lambda listen: TransferEngine().initialize(listen, "P2PHANDSHAKE", "tcp", ""),
    "memfabric": lambda listen: memfabric_hybrid.TransferEngine().initialize("", listen, "Decode"),
    "config store": memfabric_hybrid.create_config_store,
    "shm": lambda listen: shm.initialize(listen, 2, 0),
    "meta service": serve_meta,
    "llm_datadist": start_cluster,
}


@pytest.mark.parametrize("layer", LISTENERS)
@pytest.mark.parametrize(
    ("secret", "listen", "cause"),
    [(None, "0.0.0.0:0", "set secret= or KVFLOW_SECRET"), (" \n", "127.0.0.1:0", "KVFLOW_SECRET is blank")],
)
def test_nothing_listens_beyond_loopback_without_a_secret_or_at_all_with_a_blank_one(
    monkeypatch, caplog, layer, secret, listen, cause
):
    monkeypatch.setattr(memcache_hybrid.MetaService, "_config", None)
    for name in "KVFLOW_SECRET", "KVFLOW_INSECURE":
        monkeypatch.delenv(name, raising=False)
    if secret:
        monkeypatch.setenv("KVFLOW_SECRET", secret)
    assert LISTENERS[layer](listen) < 0
    assert cause in caplog.text


@pytest.mark.heavy
@any_transport
async def test_another_user_is_refused_by_every_layer(lab):
    def become_a_stranger(side):
        # The new user may not be able to read this Python's files.
        assert kvflow.Store and kvflow.empty and Cluster and TransferEngine and MooncakeDistributedStore
        assert memcache_hybrid
        side.said = []
        logging.getLogger("kvflow.compat").addFilter(lambda record: side.said.append(record.getMessage()))
        os.environ["KVFLOW_INSECURE"] = "1"  # So that the checks are the listeners'.
        os.setuid(STRANGER)

    def read(side, name, base):
        engine = TransferEngine()
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        try:
            return engine.transfer_sync_read(name, engine.allocate_managed_buffer(8), base, 8)
        finally:
            engine._opened.close()

    async def link(side, address):
        cluster = Cluster(2, "host")
        try:
            return cluster.datadist.link_clusters([cluster_info(1, address)], 20_000)[0]
        finally:
            await cluster.close()

    def join_stores(side, master):
        store = memcache_hybrid.DistributedObjectStore()
        store.setup(memcache_hybrid.LocalConfig(master))
        mooncakes = MooncakeDistributedStore().setup("localhost", "P2PHANDSHAKE", 0, 0, "tcp", "", master)
        return mooncakes, store.init(0, False)

    require(os.geteuid() == 0, "only root can become another user")
    stranger = await lab.process()
    await stranger.run(become_a_stranger)
    for library in "tcp", "memfabric":
        far = await FarHost.start(lab, library, 1)
        assert await far.register() == 0
        assert await stranger.run(read, far.name, far.base) == -1
    assert await stranger.run(link, (await Far.start(lab, 1, "host")).address) != 0
    with registry() as master:
        assert await stranger.run(join_stores, master) == (-800, -1)
    assert ["one OS user" in each for each in await stranger.run(lambda side: side.said)] == [True] * 5
