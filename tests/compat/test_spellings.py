"""Addresses, sizes and switches as the originals' documents and users write them."""

from contextlib import closing

import pytest
from support.ports import holding_a_port, require_ipv6

from kvflow import InvalidArgumentError
from kvflow.compat import memcache_hybrid, memfabric_hybrid
from kvflow.compat._endpoints import dialable, endpoint_of
from kvflow.compat._objects import binary_nbytes
from kvflow.compat.llm_datadist._options import Options
from kvflow.compat.memfabric_hybrid import shm
from kvflow.compat.mooncake._settings import metadata_registry
from kvflow.compat.mooncake.engine import TransferEngine
from kvflow.compat.mooncake.store import MooncakeDistributedStore
from kvflow.registry.urls import parse_url

from .stores import registry


@pytest.fixture(scope="module")
def port():
    """That of a registry on 127.0.0.1."""
    with registry() as address:
        yield int(address.rpartition(":")[2])


@pytest.fixture
def from_file(port, tmp_path, monkeypatch):
    """A memcache store whose file has these lines, each less its `ock.mmc.`."""

    def write(*lines):
        usual = f"meta_service_url = tcp://127.0.0.1:{port}", "local_service.dram.size = 1MB"
        (tmp_path / "local.conf").write_text("".join(f"ock.mmc.{line}\n" for line in (*usual, *lines)))
        return store

    monkeypatch.setenv("MMC_LOCAL_CONFIG_PATH", f'"{tmp_path}/local.conf"')
    with closing(memcache_hybrid.DistributedObjectStore()) as store:
        yield write


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("node1", "node1:0"),
        (" 10.0.0.1:12345\n", "10.0.0.1:12345"),
        ('"10.0.0.1:12345:npu_2"', "10.0.0.1:12345"),
        ("TCP://10.0.0.1:7000/", "10.0.0.1:7000"),
        ("2001:db8::1", "[2001:db8::1]:0"),
        ("2001:db8::1:2", "[2001:db8::1:2]:0"),
        ("[2001:db8::1]", "[2001:db8::1]:0"),
        ("[2001:db8::1]:15000:npu_0", "[2001:db8::1]:15000"),
        ("2001:db8::1:15000", "[2001:db8::1]:15000"),
        ("tcp6://[::1]:8572", "[::1]:8572"),
        ("fe80::1%eth0", "[fe80::1%eth0]:0"),
        ("fe80::1%eth0:12345", "[fe80::1%eth0]:12345"),
    ],
)
def test_an_engines_name_is_read(name, meant):
    assert str(endpoint_of(name)) == meant


@pytest.mark.parametrize(
    ("server", "kind", "meant"),
    [
        ("a:2379", "etcd", "etcd://a:2379/kvflow"),
        ("a:2379,b:2379", "etcd", "etcd://a:2379,b:2379/kvflow"),
        ("etcd://a:2379;b:2379;", "etcd", "etcd://a:2379,b:2379/kvflow"),
        ("etcd://http://a:2379, http://b:2379", "etcd", "etcd://a:2379,b:2379/kvflow"),
        ("etcd://0.0.0.0:2379;[::]:2380", "etcd", "etcd://127.0.0.1:2379,[::1]:2380/kvflow"),
        ("http://a:8080/metadata", "etcd", "a:8080"),
        (' "HTTP://[::1]:8080/metadata/"\n', "etcd", "[::1]:8080"),
        ("http://a/metadata", "etcd", "a:80"),
        ("http://0.0.0.0:8080/metadata", "etcd", "127.0.0.1:8080"),
        ("a:8080/metadata", "http", "a:8080"),
    ],
)
def test_a_metadata_server_is_read(server, kind, meant):
    assert str(parse_url(metadata_registry(server, kind))) == meant


def test_a_peer_is_dialed_by_an_ipv6_host_with_no_brackets():
    require_ipv6()
    near, far = TransferEngine(), TransferEngine()
    assert (
        near.initialize("[::1]", "P2PHANDSHAKE", "tcp", "")
        == far.initialize("::1", "P2PHANDSHAKE", "tcp", "")
        == 0
    )
    for name in "::1:{}", "[::1]:{}", "::1:{}:npu_0":
        assert near.send_probe(name.format(far.get_rpc_port())) == 0


def test_only_a_wildcard_host_is_taken_for_this_one():
    for url in "10.0.0.0:1", "tcp://100.0.0.0:1", "etcd://user:a;0.0.0.0:1@host:1":
        assert dialable(url) == url


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        ("134217728", 1 << 27),
        ("2048KB", 2 << 20),
        ("200m", 200 << 20),
        ("4gb", 4 << 30),
        (" 4 GB\n", 4 << 30),
        ("2.5G", 5 << 29),
        ("4GiB", 4 << 30),
        ('"1TB"', 1 << 40),
        ("512B", 512),
        ("1e9", 10**9),
        (0.5 * 1024**3, 1 << 29),
    ],
)
def test_a_size_is_in_powers_of_1024(size, nbytes):
    assert binary_nbytes(size, "size") == nbytes


def transports_of(engine):
    return engine._opened._engine._inner._settings.transports


@pytest.mark.parametrize(
    ("protocol", "forced", "only_tcp"),
    [("TCP", "", True), (" tcp\n", "0", True), ("rdma", "true", True), ("rdma", '"1"', True)]
    + [("RDMA", off, False) for off in ("", "0", "false", "OFF")],
)
def test_mooncakes_protocol_and_its_switch(port, monkeypatch, caplog, protocol, forced, only_tcp):
    monkeypatch.setenv("MC_FORCE_TCP", forced)
    engine, master = TransferEngine(), f"127.0.0.1:{port}"
    assert engine.initialize("localhost", " p2phandshake\n", protocol, "auto-discovery") == 0
    assert (transports_of(engine) == ("tcp",)) is only_tcp
    with closing(MooncakeDistributedStore()) as store:
        assert store.setup("localhost", "P2PHANDSHAKE", 0, 0, protocol, "auto-discovery", master) == 0
        assert store._client._member().engine._inner._settings.transports == transports_of(engine)
    assert not caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {"master_server_addr": "localhost:{}"},
        {"master_server_addr": ' "127.0.0.1:{}"\n'},
        {"master_server_addr": "0.0.0.0:{}"},
        {"master_server_address": "127.0.0.1:{}", "device_name": ""},
        {"local_hostname": "localhost:17814"},
        {"local_hostname": "0.0.0.0:12345:npu_2"},
        {"local_hostname": "::1"},
        {"global_segment_size": 1.5 * 1024**2, "rdma_devices": None, "protocol": "rdma"},
        {"enable_ssd_offload": "'False'", "enable_client_http_server": None},
    ],
    ids=str,
)
def test_a_mooncake_store_is_set_up(port, settings):
    config = {"local_hostname": "localhost", "metadata_server": "P2PHANDSHAKE", "global_segment_size": "1mb"}
    config["master_server_address"] = "127.0.0.1:{}"
    config = {k: v.format(port) if k.startswith("master") else v for k, v in (config | settings).items()}
    with closing(MooncakeDistributedStore()) as store:
        assert store.setup(config) == store.put("key", bytes(1 << 20)) == 0
        assert store.get_hostname().startswith("127.0.0.1:")


def test_a_mooncake_switch_is_neither_on_for_being_text_nor_guessed(port, caplog):
    arguments = "localhost", "P2PHANDSHAKE", 0, 0, "tcp", "", f"127.0.0.1:{port}"
    with closing(MooncakeDistributedStore()) as store:
        assert store.setup(*arguments, enable_ssd_offload="perhaps") == -600
        assert "enable_ssd_offload must be true or false" in caplog.text
        assert store.setup(*arguments, enable_ssd_offload="false", enable_client_http_server="0") == 0


@pytest.mark.parametrize(
    "line",
    [
        "tls.enable = false  # off",
        'tls.enable = "false"',
        "local_service.storage.enabled = 'No'\t# no disks here",
        "kv_events.enable = # not decided",
        'local_service.dram.size = "2 mb" # each',
        "local_service.protocol = HOST_TCP # no NIC",
        'client.timeout.seconds = "60" # the default',
        'meta_service_url = "tcp://0.0.0.0:{}" # as in mmc-meta.conf',
        "local_service.hcom_url = tcp://0.0.0.0/0:10005",
        "local_service.hcom_url = tcp://127.0.0.1/8:7000",
    ],
)
def test_a_line_of_memcaches_file_is_read(from_file, port, line):
    store = from_file(line.format(port))
    assert store.init(0) == store.put("key", bytes(1 << 20)) == 0


def test_a_memcache_switch_is_on_only_if_it_says_so(from_file, port, caplog):
    with pytest.raises(NotImplementedError, match=r"tls\.enable"):
        from_file('tls.enable = "True" # on').init(0)
    store = from_file("tls.enable = flase")
    assert store.init(0) == -3000
    assert "local.conf: ock.mmc.tls.enable must be true or false" in caplog.text
    assert store.setup(memcache_hybrid.LocalConfig(f"tcp://127.0.0.1:{port}", tls_enable="false")) == 0
    assert store.setup(memcache_hybrid.LocalConfig(tls_enable="perhaps")) == -3000
    assert memcache_hybrid.MetaService.setup(memcache_hybrid.MetaConfig(ha_enable="perhaps")) == -1


@pytest.mark.parametrize("url", ["TCP://127.0.0.1:{}/", "localhost:{}", "tcp6://[::1]:{}", "tcp://[::1]:{}"])
def test_a_config_store_is_found(url):
    if "::" in url:
        require_ipv6()
    with holding_a_port("::1" if "::" in url else "127.0.0.1") as port:
        try:
            assert shm.initialize(url.format(port), 1, 0) == 0, memfabric_hybrid.get_last_err_msg()
            assert shm.create(0, 1, 0, 0).all_gather(b"one") == b"one"
        finally:
            shm.uninitialize()


def test_llm_datadists_options_are_read():
    options = Options(
        {
            "llm.listenIpInfo": ' "127.0.0.1:26000"\n',
            "llm.EnableRemoteCacheAccessible": "False",
            "llm.TransferBackend": "TCP",
            "llm.SyncKvCacheWaitTime": " 2500\n",
            "llm.HostMemPoolConfig": '{"memory_size": 1e9}',
            "llm.MemPoolConfig": '{"memory_size": "2GB", "page_shift": 16}',
        }
    )
    assert (options.listen, options.remote_access) == (("127.0.0.1", 26000), False)
    assert (options.transports, options.transfer_timeout) == (["tcp"], 2.5)
    assert sorted(each._free for each in options.budgets.values()) == [10**9, 2 << 30]
    assert Options({"llm.EnableRemoteCacheAccessible": "true"}).remote_access
    with pytest.raises(InvalidArgumentError, match="is a list; give one address"):
        Options({"llm.listenIpInfo": "10.0.0.1:26000;10.0.0.2:26000"})
