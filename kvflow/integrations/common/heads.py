"""How many KV heads a layer has over all ranks. A draft's layers, or a model's own, may differ in that."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_COUNTS_HEADS = re.compile(r"(key_value|kv)_heads?|head_kv|query_groups|attention_groups|multi_query_group")


def heads_over_ranks(own: int, ranks: int, models: Iterable[Any]) -> int:
    """Too high a count only keeps unequal servers apart. Too low a one would mix up the ranks' heads.

    Each rank has `own`. `models` are the engine's configurations of the model and of its draft.
    """
    if own != 1:
        return own * ranks
    # A layer does not say whether its one head is a neighbour's too, nor which model it belongs to.
    possible = [heads for heads in _head_counts(models) if heads > 0 and ranks % heads == 0]
    return math.lcm(*possible) if possible else ranks


def _head_counts(models: Iterable[Any]) -> Iterator[int]:
    for model in models:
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
