"""How much buffer HCCL needs, in MiB."""

import os
from collections.abc import Mapping
from typing import Any

from ..._util.sizes import whole_number
from ..._util.text import unquoted

_DEFAULT_MIB = 200
_SPARE_MIB = 11
_WINDOW_ALIGNMENT, _BUFFER_ALIGNMENT = 512, 32
_SCALE_AND_INDEX_NBYTES = 44
_FULL_MESH_PAYLOAD_NBYTES = 480  # Of each 512.


def buffer_mib(given: int | None) -> int:
    """The default is HCCL_BUFFSIZE, read here because HCCL ignores it for a group that has options."""
    if given is not None:
        return whole_number(given, "hccl_buffer_size", 1)
    text = unquoted(os.environ.get("HCCL_BUFFSIZE", "")) or str(_DEFAULT_MIB)
    return whole_number(int(text) if text.isdecimal() else text, "HCCL_BUFFSIZE", 1)


def get_global_routed_expert_num(config: Any) -> int | None:
    """The model's routed experts, under either of the names that configurations give them."""
    count: int | None = getattr(config, "n_routed_experts", None)
    return getattr(config, "num_experts", None) if count is None else count


def calc_moe_hccl_buffer_size(runner_settings: Any, config: Any, is_full_mesh_v2: bool = False) -> int:
    """The MiB that an expert-parallel group needs to dispatch and combine one step, and at least 200.

    `runner_settings` is a dict, or an object with `parallel_config`, `scheduler_config` and `model_config`.

    Raises:
        InvalidArgumentError: a size is not a whole number in its range.
        AttributeError: `config` lacks the count of experts, `hidden_size` or `num_experts_per_tok`.
    """
    world, batch, drafts, expert_ranks = _read(runner_settings)
    world = whole_number(world, "world_size", 1)
    if (experts := get_global_routed_expert_num(config)) is None:
        raise AttributeError(f"{type(config).__name__} has neither n_routed_experts nor num_experts")
    own_experts = experts // whole_number(expert_ranks, "moe_ep_size", 1, experts)
    # Some rank has a request even when the batch is smaller than the world.
    requests = max(whole_number(batch, "batch_size", 1) // world, 1)
    tokens = requests * (whole_number(drafts, "next_n", 0) + 1)

    token_nbytes = 2 * whole_number(config.hidden_size, "hidden_size", 1)
    if is_full_mesh_v2:
        sent_nbytes = _pieces(token_nbytes, _FULL_MESH_PAYLOAD_NBYTES) * _WINDOW_ALIGNMENT
    else:
        labelled = _aligned(token_nbytes, _BUFFER_ALIGNMENT) + _SCALE_AND_INDEX_NBYTES
        sent_nbytes = _aligned(labelled, _WINDOW_ALIGNMENT)
    dispatch = own_experts * world * sent_nbytes
    chosen = whole_number(config.num_experts_per_tok, "num_experts_per_tok", 1)
    combine = chosen * _aligned(token_nbytes, _WINDOW_ALIGNMENT)
    return max(_pieces(2 * tokens * (dispatch + combine), 1 << 20) + _SPARE_MIB, _DEFAULT_MIB)


def _read(settings: Any) -> tuple[int, int, int, int]:
    if isinstance(settings, Mapping):
        return (
            settings.get("world_size", 16),
            settings.get("data_config", {}).get("batch_size", 16),
            settings.get("model_config", {}).get("next_n", 0),
            settings.get("parallel_config", {}).get("moe_ep_size", 1),
        )
    parallel, batch = settings.parallel_config, settings.scheduler_config.batch_size
    return parallel.world_size, batch, settings.model_config.next_n, parallel.moe_ep_size


def _pieces(nbytes: int, piece_nbytes: int) -> int:
    return -(-nbytes // piece_nbytes)


def _aligned(nbytes: int, alignment: int) -> int:
    return _pieces(nbytes, alignment) * alignment
