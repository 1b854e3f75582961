"""The settings of a server that the connector refuses, or depends on."""

from collections.abc import Iterable
from typing import Any

from ...errors import InvalidArgumentError
from ...memory.cuda import ipc_kinds
from .options import Options


def check_supported(config: Any, options: Options) -> None:
    parallel, additional = config.parallel_config, config.additional_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise InvalidArgumentError("kvflow's connector does not support context parallelism")
    # vllm-ascend takes any text for on, even "false".
    if isinstance(additional, dict) and additional.get("enable_kv_nz"):
        raise InvalidArgumentError(
            "kvflow's connector cannot reorder blocks for enable_kv_nz; set it to false, without quotes"
        )
    if getattr(config.cache_config, "calculate_kv_scales", False):
        raise InvalidArgumentError(
            "with calculate_kv_scales, KV is scaled in a way that no other server knows; turn it off"
        )
    # vLLM 0.27 does not ask a connector whether it can sleep.
    if getattr(config.model_config, "enable_sleep_mode", False):
        raise InvalidArgumentError("kvflow's connector does not support sleep mode")
    if options.store:
        _check_store(config, options)


def cache_access() -> str:
    """The name of the `KVCacheAccess` under which vLLM allocates a GPU cache that peers can import.

    Its extensible cache can be exported only if it is asked beforehand. Staging takes any memory.
    """
    kinds = ipc_kinds()
    return "LEGACY_IPC" if "legacy" in kinds else "EXPORTS_FD" if "vmm" in kinds else "IN_PROCESS"


def can_prefill(layers: Iterable[Any]) -> bool:
    """vllm-ascend may have freed the MLA weights that only a prefill reads, and would then crash on one."""
    projections = (getattr(getattr(layer, "impl", None), "fused_qkv_a_proj", None) for layer in layers)
    return all(getattr(projection, "weight", True) is not None for projection in projections)


def draft_lookahead(config: Any) -> int:
    """On how many of the tokens after a position the KV of a draft model there depends."""
    if hasattr(config, "num_hash_lookahead_tokens"):
        return int(config.num_hash_lookahead_tokens)
    return int(bool(config.speculative_config and config.speculative_config.use_eagle()))  # vLLM 0.27.


def started_at(config: Any) -> int:
    """The `time.time_ns()` at which the server was configured, which was before it loaded any weights."""
    return int(config.instance_id.partition("_")[0])


def _check_store(config: Any, options: Options) -> None:
    if not config.cache_config.enable_prefix_caching:
        raise InvalidArgumentError(
            "the store needs vLLM's prefix caching, which vLLM turns off for models whose KV depends on "
            "later tokens"
        )
    if config.weight_transfer_config:
        raise InvalidArgumentError(
            "the store would give the KV of earlier weights as a hit; turn off either it or weight transfer"
        )
    if config.load_config.load_format == "dummy" and not options.model_id:
        raise InvalidArgumentError(
            "trainers start with dummy weights and then replace them, which the store would not notice; "
            'if these are to stay, name them with "model_id"'
        )
