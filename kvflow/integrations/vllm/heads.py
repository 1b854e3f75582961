"""How many KV heads one of vLLM's layers has over all ranks."""

from typing import Any

from ..common.heads import heads_over_ranks


def total_heads(layer: Any, ranks: int, config: Any) -> int:
    own: int | None = getattr(layer, "num_kv_heads", None)
    if hasattr(layer, "kv_lora_rank") or (own is None and config.model_config.use_mla):
        return 1  # MLA's latent, or its indexer's keys.
    if not own:
        return ranks
    speculative = config.speculative_config
    models = config.model_config, speculative and speculative.draft_model_config
    return heads_over_ranks(own, ranks, filter(None, models))
