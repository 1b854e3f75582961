"""How many KV heads a layer has over all ranks. A draft's layers, or a model's own, may differ in that."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

_COUNTS_HEADS = re.compile(r"(key_value|kv)_heads?|head_kv|query_groups|attention_groups|multi_query_group")


def total_heads(layer: Any, ranks: int, config: Any) -> int:
    """Too high a count only keeps unequal servers apart. Too low a one would mix up the ranks' heads."""
    own: int | None = getattr(layer, "num_kv_heads", None)
    if hasattr(layer, "kv_lora_rank") or (own is None and config.model_config.use_mla):
        return 1  # MLA's latent, or its indexer's keys.
    if own != 1:
        return (own or 1) * ranks
    # A layer does not say whether its one head is a neighbour's too, nor which model it belongs to.
    possible = [heads for heads in _head_counts(config) if heads > 0 and ranks % heads == 0]
    return math.lcm(*possible) if possible else ranks


def _head_counts(config: Any) -> Iterator[int]:
    speculative = config.speculative_config
    for model in filter(None, (config.model_config, speculative and speculative.draft_model_config)):
        yield model.get_total_num_kv_heads()
        yield from _counts_in(model.hf_text_config.to_dict())


def _counts_in(value: object, key: str = "") -> Iterator[int]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _counts_in(each, str(name))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _counts_in(each, key)
    elif isinstance(value, int) and _COUNTS_HEADS.search(key):
        yield value
