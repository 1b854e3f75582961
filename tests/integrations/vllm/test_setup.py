"""The vLLM connector's options, and how it reads vLLM's groups and tensors."""

import queue
import urllib.request
from types import SimpleNamespace

import numpy as np
import pytest
from support import WAIT_TIMEOUT
from support.leaks import thread_names
from support.ports import holding_a_port

import kvflow
from kvflow.control.trust import Trust
from kvflow.integrations.common.identity import Identity
from kvflow.integrations.vllm.caches import GroupCache, Model
from kvflow.integrations.vllm.groups import KVCacheGroup, groups_of
from kvflow.integrations.vllm.options import Options
from kvflow.proxy.fleet.discovery import member_of


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"secret": "hush"}, "unknown option 'secret'"),
        ({"ttl": "30"}, "ttl must be a number"),
        ({"store": "maybe"}, "store must be true or false"),
        ({"model_id": " "}, "model_id must be text that is not blank"),
        ({"metrics_port": "9400"}, "metrics_port must be an integer"),
        ({"store": True}, "store needs a registry"),
        ({"announce": "host:8000"}, "announce needs a registry"),
        ({"store_capacity": "1GiB"}, 'needs "store": true'),
        ({"replicas": 2}, 'replicas needs "store": true'),
        ({"replicas": 0}, "replicas must be an integer from 1"),
        ({"store_disk": "/kv", "store_disk_capacity": "1GiB"}, "store_disk needs store_capacity"),
        ({"store": True, "store_capacity": "1GiB", "store_disk": ["/kv"]}, "needs store_disk_capacity"),
        ({"store_disk_write_rate": "1GiB"}, "needs store_disk"),
        ({"store_disk": ["/kv", ""]}, "a path or a list of paths"),
        ({"rdma": {"device": "mlx5_0"}}, "fields of kvflow.RdmaOptions"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(kvflow.InvalidArgumentError, match=f"kv_connector_extra_config: .*{cause}"):
        Options.parse(options)


def test_switches_are_read_as_people_write_them():
    options = Options.parse({"store": "False", "insecure": 0, "immutable_adapters": "yes"})
    assert options == Options(immutable_adapters=True)
    assert Options.parse({}) == Options()


def test_the_keys_of_vllm_ascends_recipes_are_left_to_it():
    recipe = {
        "prefill": {"dp_size": 4, "tp_size": 4},
        "decode": {"dp_size": 32, "tp_size": 1},
        "ascend_local_comm_res_path": "/etc/hixlep",
        "use_ascend_direct": True,
    }
    assert Options.parse(recipe | {"ttl": 5}) == Options(ttl=5)


@pytest.mark.parametrize("transports", [["rdma", "tcp"], "rdma,tcp", "rdma, tcp"], ids=str)
def test_transports_reach_the_engine_as_a_list_or_as_text(transports):
    with Options.parse({"transports": transports}).engine(0) as listener, Options().engine() as dialler:
        assert dialler.link(listener.address).transport != "local"


def test_only_the_engine_judges_a_transports_name():
    options = Options.parse({"transports": "new,tcp"})
    with pytest.raises(kvflow.InvalidArgumentError, match=r"^transports must be"), options.engine():
        pass


def test_workers_take_consecutive_ports():
    with holding_a_port() as port, Options(advertise=f"127.0.0.1:{port - 3}").engine(3) as engine:
        assert engine.address == f"127.0.0.1:{port}"
    assert str(Options(listen="[::1]:26000", metrics_port=9400).metrics_address(3)) == "[::1]:9403"


def test_workers_sets_the_engines_threads():
    with Options.parse({"workers": 5}).engine(0):
        assert thread_names().count("kvflow-worker") == 5
    with pytest.raises(kvflow.InvalidArgumentError, match="workers must be"), Options(workers=0).engine(0):
        pass


def test_each_worker_serves_its_own_metrics(rig, caplog):
    caplog.set_level("INFO", "kvflow")
    server = rig.server(tp=2, metrics_port=0)
    urls = [line.removeprefix("Metrics at ") for line in caplog.messages if line.startswith("Metrics at ")]
    for worker, url in zip(server.workers, urls, strict=True):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
            [line] = [line for line in answer if line.startswith(b"kvflow_transfers_in_flight")]
        assert worker._engine.name.encode() in line


def test_the_store_is_refused_for_a_hybrid_model(rig):
    with pytest.raises(kvflow.InvalidArgumentError, match="disable-hybrid-kv-cache-manager"):
        rig.server(kinds=("full", "window"), store=True, registry=rig.registry())


def test_a_server_is_announced_while_it_runs(rig):
    url, views = rig.registry(), queue.Queue()
    server = rig.server(registry=url, announce="127.0.0.1:8000")
    membership = member_of(url, Trust())
    try:
        rig.runner.run(membership.watch("workers/", lambda view: views.put(list(view.values()))))
        listed = sorted((entry["role"], entry["url"]) for entry in views.get(timeout=WAIT_TIMEOUT))
        assert listed == [("decode", "127.0.0.1:8000"), ("prefill", "127.0.0.1:8000")]
        server.close()
        while views.get(timeout=WAIT_TIMEOUT):
            pass
    finally:
        rig.runner.run(membership.close())


def managed_by(name, prefix_cacheable=True):
    manager = SimpleNamespace(manager_cls=type(name, (), {}), params=None)
    group = SimpleNamespace(
        manager_config=manager, layer_names=["layer"], block_size=16, prefix_cacheable=prefix_cacheable
    )
    return groups_of(SimpleNamespace(kv_cache_groups=[group]))


def test_an_unknown_kind_of_cache_is_refused():
    with pytest.raises(kvflow.InvalidArgumentError, match="HiSparseHotManager"):
        managed_by("HiSparseHotManager")


@pytest.mark.parametrize("name", ["CircularBufferManager", "AscendCircularBufferManager", "KpoolTailManager"])
def test_a_ring_buffer_is_served(name):
    assert managed_by(name, False) == [KVCacheGroup(("layer",), 16, "ring", prefix_cacheable=False)]


def test_a_state_lies_before_its_scratch_blocks():
    assert KVCacheGroup(("layer",), 16, "state", scratch_blocks=2).span([0, 5, 6, 7], range(20)).blocks == [5]


def registered(engine, layer, heads, backend="ANY"):
    model = Model(Identity("model", ""), {"layer": kvflow.Shard(1, 2, heads)}, 8, {"layer": backend})
    return GroupCache(engine, "kv", KVCacheGroup(("layer",), 16, "full"), {"layer": layer}, model).cache


@pytest.mark.parametrize(
    ("shapes", "dtype", "heads", "backend", "axes", "shard_heads"),
    [
        ([(8, 4, 16, 64)], "float16", 8, "ANY", "block head token dim", 8),
        ([(8, 4, 16, 64)], "float16", 8, "CPU_ATTN vec", "block head ...", 8),
        ([(8, 16, 576)], "float16", 1, "ANY", "block token dim", 1),
        ([(8, 16, 4, 32)] * 2, "float16", 8, "ANY", "block token head dim", 8),
        ([(8, 16, 16, 32)] * 2, "float16", 32, "ANY", "block token head dim", 32),
        ([(9, 16, 1, 512), (9, 16, 1, 64)], "float16", 1, "ANY", "block token head dim", 1),
        ([(8, 16, 4, 32)] * 2, "int8", 8, "ANY", "block ...", 2),
        ([(8, 16, 1, 656)], "int8", 1, "ANY", "block ...", 1),
        ([(8, 2, 16, 4, 32)], "float16", 8, "ANY", "block ...", 2),
    ],
)
def test_only_known_layouts_are_ever_cut(shapes, dtype, heads, backend, axes, shard_heads):
    with kvflow.blocking.Engine() as engine:
        cache = registered(engine, [np.zeros(shape, dtype) for shape in shapes], heads, backend)
        assert (cache.layout.axes, cache.layout.shard.heads, cache.num_blocks) == (axes, shard_heads, 8)


def test_a_tensor_that_does_not_begin_with_its_blocks_is_refused():
    with kvflow.blocking.Engine() as engine, pytest.raises(kvflow.InvalidArgumentError, match="its 8 blocks"):
        registered(engine, np.zeros((2, 8, 16, 4, 32), "float16"), heads=8)


@pytest.mark.parametrize(("rows", "tokens", "block_shape"), [(20, 16, (4, 16, 8)), (40, 8, (2, 4, 8, 8))])
def test_rows_that_are_only_reserved_are_not_taken_for_kernel_blocks(torch, rows, tokens, block_shape):
    with kvflow.blocking.Engine() as engine:
        cache = registered(engine, torch.zeros(4, rows, tokens, 8).transpose(0, 1), heads=8)
        [(_, [spec])] = cache.layout.layers
        assert (cache.num_blocks, spec.shape) == (8, block_shape)


def test_a_block_is_all_of_its_kernel_blocks(torch):
    keys = torch.arange(32.0).reshape(32, 1, 1, 1).repeat(1, 4, 2, 8)
    with kvflow.blocking.Engine() as engine:
        cache = registered(engine, (keys,), heads=4)
        engine.copy_blocks(cache, cache, [1], [0])
    assert keys[:8, 0, 0, 0].tolist() == [4, 5, 6, 7] * 2
