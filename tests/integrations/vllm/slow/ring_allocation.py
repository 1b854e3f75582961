"""Run by test_rings.py beside vLLM: its own allocator, with DeepSeek V4.1's kinds of group."""

import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.request import Request

from kvflow.integrations.vllm.groups import groups_of

BLOCK_SIZE, WINDOW, RING, HANDED = 16, 40, 32, 74


def spec(block_size):
    return AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=8, dtype=torch.float32)


def request(name, length):
    hasher = kv_cache_utils.get_request_block_hasher(BLOCK_SIZE, sha256)
    return Request(name, list(range(length)), SamplingParams(max_tokens=1), None, block_hasher=hasher)


if __name__ == "__main__":
    kv_cache_utils.init_none_hash(sha256)
    layers = [
        managers.FullAttentionManager.layer_config(spec(BLOCK_SIZE)),
        managers.SlidingWindowManager.layer_config(
            spec(BLOCK_SIZE), sliding_window=WINDOW, bounded_replay=True
        ),
        managers.CircularBufferManager.layer_config(spec(RING)),
    ]
    config = KVCacheConfig(
        64, [], [KVCacheGroup.from_layers({str(i): each}) for i, each in enumerate(layers)]
    )
    manager = KVCacheManager(config, 256, RING, BLOCK_SIZE)
    manager.allocate_slots(earlier := request("earlier", 65), 65)
    manager.free(earlier)

    hit, local_tokens, *_ = manager.get_computed_blocks(loading := request("loading", HANDED + 1))
    assert local_tokens == 64
    manager.allocate_slots(
        loading,
        0,
        num_new_computed_tokens=local_tokens,
        new_computed_blocks=hit,
        num_external_computed_tokens=HANDED - local_tokens,
        delay_cache_blocks=True,
    )
    # The load must fill each block that the hit did not, and no other.
    for group, blocks, cached in zip(
        groups_of(config), manager.get_block_ids("loading"), hit.get_block_ids(), strict=True
    ):
        span = group.span(blocks, range(local_tokens, HANDED))
        assert span.blocks == [block for block in blocks if block and block not in cached], group
        print(group.kind, len(span.blocks))
