"""What the vLLM connector reads in a server's configuration and layers, and what it refuses."""

from types import SimpleNamespace

import pytest

import kvflow
from kvflow.integrations.vllm.configuration import cache_access, can_prefill, check_supported
from kvflow.integrations.vllm.heads import total_heads
from kvflow.integrations.vllm.options import Options

from .models import configuration, model

STORE = {"store": True, "registry": "127.0.0.1:1"}
MLA, INDEXER = {"kv_lora_rank": 512, "num_kv_heads": 1}, {}


@pytest.mark.parametrize(
    ("layer", "ranks", "target", "draft", "total"),
    [
        (MLA, 4, "mla", 8, 1),
        (INDEXER, 4, "mla", 8, 1),
        ({"num_kv_heads": 2}, 4, "mla", 8, 8),
        ({"num_kv_heads": 1}, 8, "mla", 8, 8),
        ({"num_kv_heads": 1}, 16, "mla", 8, 8),
        (MLA, 4, {"num_key_value_heads": 8}, None, 1),
        ({"num_kv_heads": 1}, 16, {"num_key_value_heads": 4}, None, 4),
        ({"num_kv_heads": 1}, 4, {"num_key_value_heads": 2}, 32, 2),
        # Where it may be either, the higher count is the safe one.
        ({"num_kv_heads": 1}, 16, {"num_key_value_heads": 2}, 8, 8),
        ({"num_kv_heads": 1}, 8, {"num_key_value_heads": 4, "swa_num_key_value_heads": 8}, None, 8),
        ({}, 4, {"num_key_value_heads": 2}, None, 4),
    ],
    ids=str,
)
def test_heads_are_counted_for_each_layer(layer, ranks, target, draft, total):
    fields = {"hf": {"num_key_value_heads": 128}, "use_mla": True} if target == "mla" else {"hf": target}
    config = configuration(draft=draft and model(hf={"num_key_value_heads": draft}), **fields)
    assert total_heads(SimpleNamespace(**layer), ranks, config) == total


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"cache": {"enable_prefix_caching": False}}, "prefix caching"), ({"load_format": "dummy"}, "model_id")],
)
def test_the_store_is_refused_where_tokens_do_not_decide_the_kv(changes, cause):
    check_supported(configuration(**changes), Options())
    with pytest.raises(kvflow.InvalidArgumentError, match=cause):
        check_supported(configuration(**changes), Options(**STORE))


def test_the_store_is_refused_for_weights_that_a_trainer_updates():
    config = configuration()
    config.weight_transfer_config = object()
    with pytest.raises(kvflow.InvalidArgumentError, match="weight transfer"):
        check_supported(config, Options(model_id="named", **STORE))


def test_scales_that_each_server_works_out_are_refused():
    with pytest.raises(kvflow.InvalidArgumentError, match="calculate_kv_scales"):
        check_supported(configuration(cache={"calculate_kv_scales": True}), Options())


@pytest.mark.parametrize("value", [True, "false", "0"])
def test_the_nz_layout_is_refused_whenever_vllm_ascend_would_use_it(value):
    config = configuration()
    config.additional_config = {"enable_kv_nz": value}
    with pytest.raises(kvflow.InvalidArgumentError, match="enable_kv_nz"):
        check_supported(config, Options())


def test_sleep_mode_is_refused():
    with pytest.raises(kvflow.InvalidArgumentError, match="sleep mode"):
        check_supported(configuration(enable_sleep_mode=True), Options())


@pytest.mark.parametrize(
    ("kinds", "access"), [("", "IN_PROCESS"), ("VMM", "EXPORTS_FD"), ("vmm, legacy", "LEGACY_IPC")]
)
def test_vllm_is_asked_for_a_cache_that_peers_can_import(monkeypatch, kinds, access):
    monkeypatch.setenv("KVFLOW_CUDA_IPC", kinds)
    assert cache_access() == access


def test_freed_prefill_weights_are_noticed():
    def layer(weight):
        return SimpleNamespace(impl=SimpleNamespace(fused_qkv_a_proj=SimpleNamespace(weight=weight)))

    assert can_prefill([object(), layer(weight=object())])
    assert not can_prefill([layer(weight=object()), layer(weight=None)])
