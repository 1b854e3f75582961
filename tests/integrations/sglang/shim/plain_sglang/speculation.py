"""Speculative decoding with top-k 1, where the tree of drafted tokens is a chain."""

import ctypes

import hollow
import torch

from .attention import Attention


def register():
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    DraftBackendFactory.create_decode_backend = lambda factory: DraftSteps(
        factory.draft_model_runner, factory.speculative_num_steps
    )
    DraftBackendFactory.create_draft_extend_backend = lambda factory: Attention(factory.draft_model_runner)
    hollow.KERNELS.update(
        assign_draft_cache_locs_contiguous_cpu=read_draft_slots,
        assign_extend_cache_locs_cpu=read_slots,
        assign_req_to_token_pool_cpu=write_slots,
        build_tree_kernel_efficient_cpu=build_chain,
        copy_all_layer_kv_cache_cpu=copy_slots,
        fill_bonus_tokens_cpu=last_accepted,
        verify_tree_greedy_cpu=verify_chain,
    )


class DraftSteps:
    """The first token of a chain comes from extending the draft, and each other from one of these steps."""

    def __init__(self, runner, steps):
        self.attn_backends = [Attention(runner, drafted) for drafted in range(1, steps)]

    def init_forward_metadata(self, batch):
        for step in self.attn_backends:
            step.init_forward_metadata(batch)


def read_slots(requests, table, starts, ends, slots, _width):
    found = table[_cells(requests, starts, ends)]
    slots[: len(found)] = found


def read_draft_slots(requests, table, lengths, slots, width, topk, steps):
    read_slots(requests, table, lengths, lengths + topk * steps, slots, width)


def write_slots(requests, table, starts, ends, slots, _width):
    rows, columns = _cells(requests, starts, ends)
    table[rows, columns] = slots[: len(rows)].to(table.dtype)


def _cells(requests, starts, ends):
    """The rows and columns, in the table of each request's slots, of a span of tokens for each."""
    columns = [torch.arange(start, end) for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    return requests.repeat_interleave(ends - starts), torch.cat(columns)


def copy_slots(addresses, slot_nbytes, targets, sources):
    for address, nbytes in zip(addresses.tolist(), slot_nbytes.tolist(), strict=True):
        # All are read first, since a target may be another's source.
        contents = [ctypes.string_at(address + slot * nbytes, nbytes) for slot in sources.tolist()]
        for slot, content in zip(targets.tolist(), contents, strict=True):
            ctypes.memmove(address + slot * nbytes, content, nbytes)


def build_chain(
    _parents, _chosen, lengths, mask, positions, index, child, sibling, topk, _steps, count, _mode
):
    if topk != 1:
        raise NotImplementedError("only a chain of drafted tokens is written")
    depths = torch.arange(count)
    mask[: len(lengths) * count**2].view(-1, count, count)[:] = depths[:, None] >= depths
    positions[:] = (lengths[:, None] + depths).flatten()
    index[:] = torch.arange(index.numel()).view_as(index)
    child[:, :-1], child[:, -1], sibling[:] = depths[1:], -1, -1


def verify_chain(
    predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_links
):
    """A drafted token is accepted if it and all before it are what the target predicts."""
    accept_token_num[:] = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    for request, accepted in enumerate(accept_token_num.tolist()):
        kept = retrive_index[request, : accepted + 1]
        accept_index[request, : len(kept)] = kept
        predicts[kept] = target_predict[request, : len(kept)].to(predicts.dtype)


def last_accepted(tokens, counts, last, width):
    last[:] = tokens.view(-1, width)[torch.arange(len(counts)), counts - 1]
