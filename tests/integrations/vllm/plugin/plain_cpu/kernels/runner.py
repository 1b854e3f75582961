"""How the CPU model runner prepares a batch, and samples from it.

`requests` maps each row of a batch to its request's row in the runner's tables, and `starts` gives each row's
first token in the batch.
"""

import torch

from .common import batch, kernel


@kernel
def init_cpu_memory_env(numa_nodes):
    """Memory stays where the system puts it."""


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
