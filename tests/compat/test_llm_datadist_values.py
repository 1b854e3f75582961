"""LLM-DataDist's value types, options and life cycle."""

import json

import pytest

from kvflow.compat import llm_datadist as ld
from kvflow.compat.llm_datadist._rank_table import rank_addresses

from .datadist_rig import described, status_of
from .signatures import assert_absent

Code = ld.LLMStatusCode


@pytest.fixture
def datadist():
    made = ld.LLMDataDist(ld.LLMRole.PROMPT, 1)
    yield made
    made.finalize()


def test_a_config_gives_only_what_was_set():
    config = ld.LLMConfig()
    assert config.generate_options() == {"llm.MemoryUtilization": "0.95"}
    assert (config.link_retry_count, config.enable_cache_manager, config.device_id) == (1, False, None)
    config.device_id, config.local_comm_res, config.enable_cache_manager = [2, 3], "", True
    config.sync_kv_timeout, config.mem_pool_cfg = 500, ""
    config.ge_options["ge.other"] = "x"
    assert config.gen_options() == {
        "ge.exec.deviceId": "2;3",
        "ge.session_device_id": "2",
        "ge.other": "x",
        "llm.LocalCommRes": "",
        "llm.EnableCacheManager": "1",
        "llm.SyncKvCacheWaitTime": "500",
        "llm.MemoryUtilization": "0.95",
    }
    assert ld.LLMConfig().ge_options == {}


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda: setattr(ld.LLMConfig(), "device_id", -1), ld.LLMException),
        (lambda: setattr(ld.LLMConfig(), "device_id", "0"), TypeError),
        (lambda: setattr(ld.LLMConfig(), "sync_kv_timeout", 0), ld.LLMException),
        (lambda: setattr(ld.LLMConfig(), "link_retry_count", 101), ld.LLMException),
        (lambda: setattr(ld.LLMClusterInfo(), "remote_cluster_id", 2**64), ValueError),
        (lambda: ld.LLMClusterInfo().append_remote_ip_info("not an address", 1), RuntimeError),
        (lambda: ld.LLMDataDist("prompt", 0), TypeError),
        (lambda: ld.CacheKey(req_id=1), ld.LLMException),
        (lambda: ld.CacheKeyByIdAndIndex(0, 1, -1), ValueError),
        (lambda: ld.CacheDesc(1, [2], "float"), TypeError),
        (lambda: ld.CacheDesc(1, [2], ld.DataType.DT_INT8, batch_dim_index=1), ld.LLMException),
        (lambda: ld.Cache.create_cpu_cache(described(), [1, 2, 3, 4]), ld.LLMException),
        (lambda: ld.TransferWithCacheKeyConfig(ld.BlocksCacheKey(0), range(1), range(2)), ld.LLMException),
        (lambda: ld.TransferConfig(0, [-1]), ValueError),
    ],
)
def test_a_mistake_raises_the_originals_kind_of_error(mistake, error):
    with pytest.raises(error) as failure:
        mistake()
    assert failure.type is error


def test_values_read_as_in_the_original():
    assert f"{ld.LLMRole.MIX} {ld.Placement.HOST!s} {Code(0x5010B01A)}" == (
        "LLMRole.MIX Placement.HOST LLMStatusCode.LLM_TIMEOUT"
    )
    assert ld.Status(Code.LLM_SUCCESS).is_ok() and not ld.Status(Code.LLM_FAILED).is_ok()
    key = ld.CacheKey(prompt_cluster_id=3, req_id=4)
    assert (key.cluster_id, key.prompt_cluster_id, key.model_id, key.prefix_id) == (3, 3, 0, 2**64 - 1)
    info = ld.LLMClusterInfo()
    info.append_local_ip_info("127.0.0.1", 26000)
    assert info.local_ip_info_list == [(0x0100007F, 26000)]
    desc = ld.CacheDesc(2, (3, 10), ld.DataType.DT_FLOAT)
    desc.update_dim(0, 5)
    assert (desc.size, desc.batch_size, desc.batch_dim) == (200, 5, 0)


def test_a_process_has_one_live_instance(datadist):
    with pytest.raises(RuntimeError, match="not initialized"):
        datadist.link_clusters([])
    datadist.init({})
    manager, second = datadist.cache_manager, ld.LLMDataDist(ld.LLMRole.DECODER, 2)
    datadist.init({})
    assert datadist.cache_manager is manager
    assert status_of(second.init, {}) is Code.LLM_FAILED
    datadist.finalize()
    assert status_of(manager.unregister_cache, 1) is Code.LLM_ENGINE_FINALIZED
    second.init({})
    second.finalize()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"llm.listenIpInfo": "127.0.0.1"}, "needs a port"),
        ({"llm.MemPoolConfig": "{}"}, "memory_size"),
        ({"llm.SyncKvCacheWaitTime": "soon"}, "whole number"),
    ],
)
def test_a_bad_option_leaves_it_ready_for_another_init(datadist, options, cause):
    with pytest.raises(ld.LLMException, match=cause):
        datadist.init(options)
    datadist.init({})


def test_what_cannot_be_served_says_so(datadist):
    datadist.init({})
    manager = datadist.cache_manager
    assert_absent(datadist, "kv_cache_manager", "older interface")
    assert_absent(ld, "Tensor", "older interface")
    assert_absent(manager, "remap_registered_memory", "register the repaired memory")
    with pytest.raises(ld.LLMException, match="mem_pool_cfg"):
        manager.allocate_cache(described())
    with pytest.raises(ld.LLMException, match="outermost"):
        manager.register_blocks_cache(ld.CacheDesc(1, [2, 8], ld.DataType.DT_INT8, batch_dim_index=1), [1])
    with pytest.raises(ld.LLMException, match="lacks 'server_list'"):
        datadist.link("pd", {1: 0, 2: 1}, "{}")


def test_a_rank_meets_the_others_on_its_hosts_address():
    servers = [
        {"server_id": "1", "host_ip": "127.0.0.2", "device": [{"device_id": "3", "rank_id": "0"}]},
        {"server_id": "127.0.0.3", "device": [{"device_id": "0", "rank_id": "1", "host_port": "7"}]},
    ]
    assert rank_addresses(json.dumps({"server_list": servers})) == {
        0: ("127.0.0.2", 26603),
        1: ("127.0.0.3", 7),
    }
    servers[0] |= {"host_ip": "", "host_nic_ip": "127.0.0.4"}
    assert rank_addresses(json.dumps({"server_list": servers}))[0] == ("127.0.0.4", 26603)
    servers[0]["host_ip"] = "192.0.2.1"
    with pytest.raises(ValueError, match=r"rank 1 at 127\.0\.0\.3, which is loopback.*host_ip"):
        rank_addresses(json.dumps({"server_list": servers}))
    del servers[0]["host_ip"]
    servers[0]["host_nic_ip"] = "reserve"
    assert rank_addresses(json.dumps({"server_list": servers[:1]})) == {0: ("127.0.0.1", 26603)}
    with pytest.raises(ValueError, match="needs a host_ip"):
        rank_addresses(json.dumps({"server_list": servers}))
