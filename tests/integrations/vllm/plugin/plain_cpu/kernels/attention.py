"""Attention over a paged cache, with K and V for each head, or with MLA's latents."""

import torch
from torch.nn import functional

from .common import batch, kernel


def paged(key_cache):
    """The whole cache as (block, head, token, K or V, dim). The back end passes it cut in halves."""
    blocks, heads, tokens, dim = key_cache.shape
    return key_cache.as_strided((blocks, heads, tokens, 2, dim), (*key_cache.stride()[:2], 2 * dim, dim, 1))


@kernel
def get_scheduler_metadata(*_):
    """Attention below needs no plan."""
    return torch.empty(0)


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, _, slots, *__):
    block_size, used = key_cache.shape[2], slots >= 0
    both = torch.stack([key, value], dim=2)[: len(slots)]
    paged(key_cache)[slots[used] // block_size, :, slots[used] % block_size] = both[used]


@kernel
def cpu_attention_with_kv_cache(
    query, key_cache, _, output, starts, lengths, scale, causal, alibi_slopes, window, block_table, *__
):
    cache, block_size = paged(key_cache), key_cache.shape[2]
    for row, length, start, stop in batch(lengths, starts):
        if start == stop:
            continue
        reach = window if window > 0 else length
        queried = torch.arange(length - (stop - start), length)
        first = max(int(queried[0]) - reach + 1, 0)
        blocks = block_table[row, : -(-length // block_size)].long()
        keys, values = cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, first:length].unbind(3)
        distance = queried[:, None] - torch.arange(first, length)
        queries, mask = query[None, start:stop].transpose(1, 2), (distance >= 0) & (distance < reach)
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=True
        )
        output[start:stop] = attended[0].transpose(0, 1)


@kernel
def mla_decode_kvcache(output, query, cache, scale, block_table, lengths):
    """One token for each request. Every head attends to the same keys, whose latent part is the value."""
    for row, length in enumerate(lengths.tolist()):
        blocks = block_table[row, : -(-length // cache.shape[-2])].long()
        keys = cache[blocks].flatten(0, -2)[:length]
        output[row] = (query[row] @ keys.T * scale).softmax(-1) @ keys[:, : output.shape[-1]]
