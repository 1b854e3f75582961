"""Run by test_older_interface.py, with vLLM 0.27.1 in the place of the installed one.

It calls the connector with vLLM's own requests and specs, and with tensors as vllm-ascend shapes them.
"""

import inspect
import time
from types import SimpleNamespace

import prometheus_client
import torch
import vllm
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import KVCacheBlock, get_request_block_hasher, init_none_hash
from vllm.v1.metrics.prometheus import unregister_vllm_metrics
from vllm.v1.request import Request, RequestStatus

from kvflow.integrations.vllm import KVFlowConnector, connector
from kvflow.integrations.vllm.metadata import StepMetadata
from kvflow.integrations.vllm.reporting import stored_events

BLOCKS, BLOCK_SIZE, PROMPT = 8, 128, list(range(200))
TRANSFER = KVTransferConfig(
    kv_connector="KVFlowConnector",
    kv_connector_module_path="kvflow.integrations.vllm",
    kv_role="kv_both",
    kv_connector_extra_config={"model_id": "model"},
)
SINCE_0_35 = {
    "get_external_cache_hit_sources",
    "get_loaded_kv_cache_group_ids",
    "get_transfer_results",
    "kv_cache_access",
    "may_load_async",
    "restore_kv_caches",
    "supports_sleep_mode",
    "supports_transfer_polling",
    "unregister_kv_caches",
}


class Backend:
    get_name = staticmethod(lambda: "CUSTOM")


def check_signatures():
    ours = {name for name in vars(KVFlowConnector) if not name.startswith("_")} | {"__init__"}
    for name in ours - SINCE_0_35:
        theirs = getattr(base.KVConnectorBase_V1, name, None) or getattr(base.SupportsHMA, name)
        parameters = (inspect.signature(each).parameters for each in (getattr(KVFlowConnector, name), theirs))
        assert list(next(parameters)) == list(next(parameters)), name
    assert not inspect.isabstract(KVFlowConnector) and not base.supports_hma(KVFlowConnector)


def server(spec, dims, ranks):
    """A scheduler's connector, its workers', and each worker's tuple of tensors."""
    mla = isinstance(spec, specs.MLAAttentionSpec)
    heads, workers, memory = max(spec.num_kv_heads // ranks, 1), [], []
    layer = SimpleNamespace(
        get_attn_backend=lambda: Backend, **{"kv_lora_rank": 512} if mla else {"num_kv_heads": heads}
    )
    config = SimpleNamespace(
        kv_transfer_config=TRANSFER,
        parallel_config=vllm.config.ParallelConfig(),
        cache_config=vllm.config.CacheConfig(),
        additional_config={},
        instance_id=str(time.time_ns()),
        kv_events_config=None,
        lora_config=None,
        speculative_config=None,
        load_config=vllm.config.LoadConfig(),
        model_config=SimpleNamespace(
            hf_text_config=None,
            dtype=spec.dtype,
            use_mla=mla,
        ),
        compilation_config=SimpleNamespace(static_forward_context={"layer": layer}),
    )
    caches = specs.KVCacheConfig(BLOCKS, [], [specs.KVCacheGroupSpec(["layer"], spec)])
    assert spec.page_size_bytes == BLOCK_SIZE * spec.num_kv_heads * sum(dims) * spec.dtype.itemsize
    connector.get_pp_group = lambda: SimpleNamespace(rank_in_group=0, world_size=1)
    for rank in range(ranks):
        connector.get_tp_group = lambda rank=rank: SimpleNamespace(rank_in_group=rank, world_size=ranks)
        memory.append(tuple(torch.randn(BLOCKS, BLOCK_SIZE, heads, dim).to(spec.dtype) for dim in dims))
        workers.append(KVFlowConnector(config, base.KVConnectorRole.WORKER, caches))
        workers[-1].register_kv_caches({"layer": memory[-1]})
    scheduler = KVFlowConnector(config, base.KVConnectorRole.SCHEDULER, caches)
    scheduler.set_xfer_handshake_metadata_pp_aware(
        {(0, rank): worker.get_handshake_metadata() for rank, worker in enumerate(workers)}
    )
    return scheduler, workers, memory


def step(scheduler, workers):
    metadata = scheduler.build_connector_meta(None)
    for worker in workers:
        worker.bind_connector_metadata(metadata)


def ended(worker):
    while not any(finished := worker.get_finished(set())):
        worker.bind_connector_metadata(connector._Step(StepMetadata()))
        time.sleep(0.002)
    return *finished, worker.get_block_ids_with_load_errors()


def arriving(scheduler, name, params):
    sampling = vllm.SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
    scheduler.on_new_request(request := Request(name, PROMPT, sampling, None))
    return request


def load(decode, readers, name, params, blocks):
    request = arriving(decode, name, params)
    assert decode.get_num_new_matched_tokens(request, 0) == (len(PROMPT) - 1, True)
    decode.update_state_after_alloc(
        request, KVCacheBlocks((list(map(KVCacheBlock, blocks)),)), len(PROMPT) - 1
    )
    step(decode, readers)
    reports = [ended(reader) for reader in readers]
    request.status = RequestStatus.FINISHED_STOPPED
    assert decode.request_finished(request, blocks) == (False, None)
    return reports


def check_stats(readers):
    """Each reader has had one load that worked, and one that failed."""
    first, second = (reader.get_kv_connector_stats() for reader in readers)
    data, lines = first.aggregate(second).data, []
    logger = KVConnectorLogging(TRANSFER)
    logger.observe(data)
    logger.log(lambda text, *arguments: lines.append(text % arguments))
    assert "handoff_loads=4, handoff_load_failures=2" in lines[0]
    unregister_vllm_metrics()
    KVConnectorProm(SimpleNamespace(kv_transfer_config=TRANSFER), ["engine"], {0: ["0"]}).observe(data)
    labels = {"engine": "0", "kind": "handoff_load"}
    assert prometheus_client.REGISTRY.get_sample_value("vllm:kvflow_transfer_failures_total", labels) == 2


def check_events():
    init_none_hash(sha256)
    hasher = get_request_block_hasher(BLOCK_SIZE, sha256)
    request = Request("saved", PROMPT, vllm.SamplingParams(max_tokens=1), None, block_hasher=hasher)
    pool = BlockPool(BLOCKS, True, BLOCK_SIZE, enable_kv_cache_events=True)
    pool.cache_full_blocks(request, pool.get_new_blocks(1), 0, 1, BLOCK_SIZE, 0)
    [stored], [own] = stored_events(pool, [(request, 1)], BLOCK_SIZE), pool.take_events()
    assert (stored.medium, stored.block_hashes, stored.token_ids) == (
        "STORAGE",
        own.block_hashes,
        own.token_ids,
    )


def check_handoff(spec, dims):
    prefill, [holder], [computed] = server(spec, dims, ranks=1)
    decode, readers, received = server(spec, dims, ranks=2)

    request = arriving(prefill, "computed", {"do_remote_decode": True})
    request.append_output_token_ids(0)
    request.num_computed_tokens, request.status = len(PROMPT), RequestStatus.FINISHED_LENGTH_CAPPED
    held, params = prefill.request_finished(request, [3, 1])
    step(prefill, [holder])

    assert load(decode, readers, "first", params, [2, 5]) == [(set(), {"first"}, set())] * 2
    assert held and ended(holder) == ({"computed"}, set(), set())
    for rank, tensors in enumerate(received):
        for theirs, ours in zip(computed, tensors, strict=True):
            share = theirs if spec.num_kv_heads == 1 else theirs.chunk(2, dim=2)[rank]
            assert torch.equal(ours[[2, 5]], share[[3, 1]])

    # The tickets have been used, so this load fails.
    assert load(decode, readers, "second", params, [6, 7]) == [(set(), {"second"}, {6, 7})] * 2
    check_stats(readers)
    for each in (prefill, holder, decode, *readers):
        each.shutdown()


if __name__ == "__main__":
    check_signatures()
    check_events()
    common = {"block_size": BLOCK_SIZE, "dtype": torch.bfloat16}
    check_handoff(specs.FullAttentionSpec(num_kv_heads=4, head_size=128, **common), dims=(128, 128))
    check_handoff(specs.MLAAttentionSpec(num_kv_heads=1, head_size=576, **common), dims=(512, 64))
    print(f"checked against {vllm.__version__}")
