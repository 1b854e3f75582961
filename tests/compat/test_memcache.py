"""`memcache_hybrid`: its conventions and configuration, and its signatures beside the real wheel's."""

import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from support.ports import holding_a_port

from kvflow.compat import memcache_hybrid as layer
from kvflow.compat.memcache_hybrid import AUTO, G2H, G2L, H2G, L2G, DistributedObjectStore, ReplicateConfig

from .originals import folder, on_original
from .signatures import assert_absent, assert_same_parameters
from .stores import memcache, registry


@pytest.fixture(scope="module")
def meta():
    with registry() as address:
        yield f"tcp://{address}"


@pytest.fixture
def store(meta):
    with closing(memcache(meta)) as made:
        yield made


def test_plain_calls_give_the_originals_codes(store):
    assert store.put("a", b"first") == store.put_batch(["a", "b", "empty"], [b"second", b"b", b""]) == 0
    assert store.get_batch(["a", "b", "empty", "absent"]) == [b"first", b"b", b"", b""]
    assert store.batch_is_exist(["a", "empty", "absent"]) == [1, 1, 0]
    assert store.remove_batch(["a", "absent"]) == [0, -3102]
    assert store.put("huge", bytes(5 << 20)) == -3013
    assert (store.remove_all(), store.is_exist("b"), store.batch_is_exist([])) == (0, 0, [])
    assert (store.close(), store.is_exist("b")) == (0, -3019)


@pytest.mark.parametrize(("put", "get"), [(L2G, G2L), (H2G, G2H), (AUTO, 9)])
def test_flat_and_layered_calls_see_the_same_bytes(store, put, get):
    memory = np.frombuffer(bytearray(b"abcdef" + b"." * 14), "uint8")
    at = memory.ctypes.data
    assert (
        store.put_from("flat", at, 6, put) == store.put_from_layers("layers", [at + 4, at], [2, 4], put) == 0
    )
    assert store.get_into_layers("flat", [at + 10, at + 6], [2, 4], get) == 0
    assert store.batch_get_into(["layers", "flat", "absent"], [at + 13, at, at], [6, 7, 6], get) == [
        0,
        -1,
        -1,
    ]
    assert memory.tobytes() == b"abcdefcdefab.efabcd."


def test_a_bad_call_stores_nothing(store, caplog):
    memory = np.zeros(8, "uint8")
    at = memory.ctypes.data
    assert store.put_from("a", at, 8, G2L) == store.get_into("a", at, 8, L2G) == -1
    assert store.put_from_layers("a", [at], [8], G2H) == store.get_into_layers("a", [at], [8], H2G) == -3000
    assert "direct must be one of L2G, H2G, AUTO" in caplog.text
    assert store.put("", b"x") == store.put("é" * 129, b"x") == -3000
    assert store.put_from_layers("a", [at] * 256, [1] * 256) == store.put_from_layers("a", [], []) == -3000
    assert store.batch_put_from(["a", "b"], [at], [8]) == [-1, -1]
    assert store.put_batch([], [b"x"]) == store.put_batch(["a"], []) == -3000
    assert store.put("a", b"x", ReplicateConfig(9)) == store.put("a", b"x", ReplicateConfig(0)) == -1
    assert store.batch_is_exist(["a"] * 16385) == [-3000] * 16385
    assert store.is_exist("a") == 0


def test_key_info_names_the_members_that_hold_the_replicas(meta):
    with ExitStack() as stack:
        *others, store = (stack.enter_context(closing(memcache(meta))) for _ in range(3))
        members = {member.get_local_service_id(): member for member in (*others, store)}
        assert store.put("one", b"x") == store.put("two", b"value", ReplicateConfig(replicaNum=2)) == 0
        one, two, absent = store.batch_get_key_info(["one", "two", "absent"])
        assert (one.size(), len(one.loc_list()), absent.size(), absent.loc_list()) == (1, 1, 0, [])
        assert (two.size(), two.type_list()) == (5, [1, 1])
        members.pop(two.loc_list()[0]).close()
        survivor = members[two.loc_list()[1]]
        assert survivor.get("two") == b"value"
        assert set(survivor.get_key_info("two").loc_list()) == set(members)  # It was handed over.


def test_threads_that_init_at_once_make_one_member(meta):
    def start(key):
        assert store.init(0) == store.put(key, b"value") == 0
        return store.get_local_service_id()

    with closing(DistributedObjectStore()) as store, ThreadPoolExecutor(4) as pool:
        assert store.setup(layer.LocalConfig(meta_service_url=meta, dram_size="4MB")) == 0
        assert len(set(pool.map(start, "abcd"))) == 1
        assert store.get_batch(list("abcd")) == [b"value"] * 4


def test_a_forked_child_inits_the_store_that_it_inherited(meta):
    program = f"""if True:
        import os
        from kvflow.compat.memcache_hybrid import DistributedObjectStore, LocalConfig

        store = DistributedObjectStore()
        assert store.setup(LocalConfig(meta_service_url={meta!r}, dram_size="4MB")) == store.init(0) == 0
        assert store.put("a", b"value") == 0
        if os.fork():
            os.wait()
        else:
            print(store.is_exist("a"), store.init(0))
        print(store.get("a"))
    """
    done = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True)
    assert done.stdout.split() == ["-3019", "0", "b'value'", "b'value'"]


@pytest.fixture
def url():
    with holding_a_port() as port:
        yield f"tcp://127.0.0.1:{port}"


def test_a_meta_service_and_a_client_run_from_their_files(url, tmp_path, monkeypatch):
    (tmp_path / "meta.conf").write_text(f"ock.mmc.meta_service_url = {url}\n")
    (tmp_path / "local.conf").write_text(
        f"## 配置\r\n[local]\r\n\r\n  ock.mmc.meta_service_url={url}\r\n"
        "ock.mmc.local_service.dram.size = 1.5mb\r\n"
        "ock.mmc.tls.enable = false\r\nock.mmc.local_service.world_size = 8\r\n"
    )
    monkeypatch.setenv("MMC_META_CONFIG_PATH", str(tmp_path / "meta.conf"))
    monkeypatch.setenv("MMC_LOCAL_CONFIG_PATH", str(tmp_path / "local.conf"))
    program = "from kvflow.compat.memcache_hybrid import MetaService; raise SystemExit(MetaService.main())"
    with subprocess.Popen([sys.executable, "-c", program]) as service:
        try:
            with closing(DistributedObjectStore()) as worker, closing(DistributedObjectStore()) as scheduler:
                assert worker.init() == scheduler.init(0, init_bm=False) == 0
                assert (scheduler.put("fits", bytes(3 << 19)), worker.put("more", bytes(2 << 20))) == (
                    0,
                    -3013,
                )
                assert worker.get_key_info("fits").loc_list() == [worker.get_local_service_id()]
                assert layer.MetaService.main() == -1  # The port is taken.
        finally:
            service.terminate()
    assert service.returncode == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot be read"),
        ("ock.mmc.local_service.dram.size = lots", "dram_size must be"),
        ("ock.mmc.local_service.protocol = pigeon", "protocol must be"),
        ("ock.mmc.client.timeout.seconds = soon", "must be a number"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, monkeypatch, caplog, meta, text, cause):
    if text:
        (tmp_path / "local.conf").write_text(f"{text}\nock.mmc.meta_service_url = {meta}")
    monkeypatch.setenv("MMC_LOCAL_CONFIG_PATH", str(tmp_path / "local.conf"))
    assert DistributedObjectStore().init(0) == -3000
    assert cause in caplog.text


def test_what_is_not_supported_says_so(store, tmp_path, monkeypatch, meta):
    (tmp_path / "local.conf").write_text(f"ock.mmc.tls.enable = true\nock.mmc.meta_service_url = {meta}")
    monkeypatch.setenv("MMC_LOCAL_CONFIG_PATH", str(tmp_path / "local.conf"))
    for refused in (
        lambda: DistributedObjectStore().init(0),
        lambda: store.setup(layer.LocalConfig(hcom_tls_enable=True)),
        lambda: layer.MetaService.setup(layer.MetaConfig(ha_enable=True)),
    ):
        with pytest.raises(NotImplementedError, match="kvflow does not support"):
            refused()
    assert_absent(store, "prefetch", "by itself")


def values_in(module):
    found = {name: int(getattr(module, name)) for name in module.__all__ if name.isupper()}
    for name in "LocalConfig", "MetaConfig", "ReplicateConfig":
        config = getattr(module, name)()
        members = (each for each in inspect.getmembers(config) if each[0][0] != "_")
        found[name] = {field: callable(value) or value for field, value in members}
    del found["MetaConfig"]["zmq_private_key"]  # The original reads it as stars.
    return sorted(module.__all__), found


def surface():
    import memcache_hybrid as module

    calls = {
        (kind, name): call.__doc__
        for kind in ("DistributedObjectStore", "KeyInfo", "MetaService")
        for name, call in inspect.getmembers(getattr(module, kind))
        if name[0] != "_"
    }
    return values_in(module), calls


@pytest.mark.heavy
def test_names_defaults_and_signatures_are_the_wheels():
    values, calls = on_original("memcache_hybrid", surface)
    assert values_in(layer) == values
    assert len(calls) > 30
    for (kind, name), doc in calls.items():
        if name in ("prefetch", "evict"):
            assert_absent(DistributedObjectStore(), name)
        else:
            assert_same_parameters(getattr(getattr(layer, kind), name), doc)


@pytest.mark.heavy
def test_the_wheels_own_file_is_read(meta, tmp_path, monkeypatch):
    text = (folder("memcache_hybrid") / "memcache_hybrid/config/mmc-local.conf").read_text()
    assert "tcp://127.0.0.1:5000" in text and "size = 1GB" in text
    (tmp_path / "local.conf").write_text(text.replace("tcp://127.0.0.1:5000", meta).replace("= 1GB", "= 2MB"))
    monkeypatch.setenv("MMC_LOCAL_CONFIG_PATH", str(tmp_path / "local.conf"))
    with closing(DistributedObjectStore()) as store:
        assert store.init(0) == store.put("a", bytes(2 << 20)) == 0
