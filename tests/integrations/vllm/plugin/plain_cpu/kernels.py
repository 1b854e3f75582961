"""Stand-ins for the kernels that vLLM 0.36.0 and the older releases call. Their names are private to vLLM.

`requests` maps each row of a batch to its request's row in the runner's tables, and `starts` gives each row's
first token in the batch.
"""

import itertools

import torch
from torch.nn import functional


def kernel(function):
    setattr(torch.ops._C, function.__name__, function)
    return function


def batch(requests, starts):
    """Each row, its request, and the bounds of its tokens."""
    bounds = itertools.pairwise(starts.tolist())
    for row, (request, (start, stop)) in enumerate(zip(requests.tolist(), bounds, strict=False)):
        yield row, request, start, stop


def paged(key_cache):
    """The whole cache as (block, head, token, K or V, dim). The back end passes it cut in halves."""
    blocks, heads, tokens, dim = key_cache.shape
    return key_cache.as_strided((blocks, heads, tokens, 2, dim), (*key_cache.stride()[:2], 2 * dim, dim, 1))


@kernel
def init_cpu_memory_env(numa_nodes):
    """Memory stays where the system puts it."""


@kernel
def get_scheduler_metadata(*_):
    """Attention below needs no plan."""
    return torch.empty(0)


@kernel
def gather_block_table_cpu(block_table, output, requests, block_counts, _):
    for row, request in enumerate(requests.tolist()):
        count = int(block_counts[request])
        output[row, :count] = block_table[request, :count]


@kernel
def compute_slot_mapping_cpu(block_table, slots, requests, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    if enabled:
        for _, request, start, stop in batch(requests, starts):
            at = positions[start:stop]
            slots[start:stop] = block_table[request, at // block_size].long() * block_size + at % block_size


@kernel
def compute_slot_mapping_kernel_impl(starts, positions, block_table, slots, block_size):
    """The same for vLLM 0.27.1, whose tables are in the batch's order."""
    requests = torch.arange(len(starts) - 1)
    compute_slot_mapping_cpu(block_table, slots, requests, starts, positions, block_size, True, -1)


@kernel
def prepare_prefill_inputs_cpu(input_ids, _, requests, starts, tokens, prompt_lengths, computed):
    for _, request, start, stop in batch(requests, starts):
        if (done := int(computed[request])) < prompt_lengths[request]:
            input_ids[start:stop] = tokens[request, done : done + stop - start]


@kernel
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, request, start, stop in batch(requests, starts):
        done = int(computed[request])
        lengths[row] = done + stop - start
        positions[start:stop] = torch.arange(done, done + stop - start)


@kernel
def combine_sampled_and_draft_tokens_cpu(
    input_ids, requests, last_sampled, starts, lengths, prompt_lengths, *_
):
    """Feed back the last token, with no drafts, and give the positions to sample from."""
    for row, request, _, stop in batch(requests, starts):
        if lengths[row] > prompt_lengths[request]:
            input_ids[stop - 1] = int(last_sampled[request])
    return starts[1 : len(requests) + 1].long() - 1


@kernel
def post_update_cpu(
    requests, computed, last_sampled, counts, sampled, accepted, rejected, starts, tokens, lengths
):
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        for token in sampled[row, : int(accepted[row])].tolist():
            last_sampled[request] = tokens[request, int(lengths[request])] = token
            lengths[request] += 1
            if counts is not None:
                counts[request, token] += 1
        scheduled = 0 if starts is None else int(starts[row + 1] - starts[row])
        computed[request] += scheduled - int(rejected[row])


@kernel
def get_prompt_logprobs_token_ids_cpu(count, starts, requests, computed, tokens):
    """The token that follows each position of the batch."""
    following = torch.zeros(count, dtype=torch.long)
    for _, request, start, stop in batch(requests, starts):
        first = int(computed[request]) + 1
        following[start:stop] = tokens[request, first : first + stop - start]
    return following


@kernel
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@kernel
def apply_logit_bias_cpu(logits, requests, positions, *tables):
    """Only `min_tokens`: no stop token before then."""
    *_, least_lengths, stop_counts, _, stop_tokens, _ = tables
    for row, request in enumerate(requests.tolist()):
        if request >= 0 and positions[row] + 1 < least_lengths[request]:
            logits[row, stop_tokens[request, : int(stop_counts[request])].long()] = -torch.inf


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
def gelu_new(output, values):
    output.copy_(functional.gelu(values, approximate="tanh"))


@kernel
def rotary_embedding(positions, query, key, head_size, cosines_and_sines, is_neox):
    assert is_neox
    cos, sin = cosines_and_sines[positions, None].chunk(2, dim=-1)
    for tensor in (query, key):
        rotated = tensor.view(len(positions), -1, head_size)[..., : cosines_and_sines.shape[-1]]
        first, second = rotated.chunk(2, dim=-1)
        rotated.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))


@kernel
def causal_conv1d_update_cpu_vec(values, states, weight, bias, activation, blocks, *_):
    """One token for each request, of a short convolution's state."""
    assert activation is None and bias is None
    recent = torch.cat([states[blocks.long()], values[..., None]], dim=-1)
    states[blocks.long()] = recent[..., 1:]
    return (recent * weight).sum(-1)
