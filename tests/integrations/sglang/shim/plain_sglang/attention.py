"""Extends `torch_native` attention to windows, head-major pages, MLA, data parallelism and drafts."""

import copy

import torch
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

NAME = "torch_native"


def register():
    register_attention_backend(NAME)(_for_runner)


def _for_runner(runner):
    if runner.use_mla_backend:
        from sglang.srt.models.deepseek_common import attention_backend_handler as mla

        # By default a first chunk passes expanded heads, but this back end reads only the latent cache.
        mla.AttentionBackendRegistry.register(NAME, lambda *_: mla.AttnForwardMethod.MLA)
    return Attention(runner)


class Attention(TorchNativeAttnBackend):
    """While a draft decodes, a batch's lengths leave out the `drafted` tokens of this step and earlier."""

    def __init__(self, runner, drafted=0):
        super().__init__(runner)
        self._drafted = drafted

    def get_cpu_graph_seq_len_fill_value(self):
        """The length of the requests with which data-parallel ranks pad their batches."""
        return 1

    def forward_extend(self, q, k, v, layer, forward_batch, save_kv_cache=True):
        batch = copy.copy(forward_batch)
        if batch.forward_mode.is_target_verify():  # Its lengths leave out the tokens to verify.
            batch.extend_prefix_lens = batch.seq_lens
            batch.extend_seq_lens = torch.full_like(batch.seq_lens, batch.spec_info.draft_token_num)
            batch.seq_lens = batch.extend_prefix_lens + batch.extend_seq_lens
        return super().forward_extend(q, k, v, layer, batch, save_kv_cache)

    def forward_decode(self, q, k, v, layer, forward_batch, save_kv_cache=True):
        batch = copy.copy(forward_batch)
        batch.seq_lens = batch.seq_lens + self._drafted
        return super().forward_decode(q, k, v, layer, batch, save_kv_cache)

    def _run_sdpa_forward_extend(self, query, output, keys, values, slots, *more, **named):
        slots = self._in_own_pool(slots, named["sliding_window_size"])
        return super()._run_sdpa_forward_extend(
            query, output, *_by_token(keys, values), slots, *more, **named
        )

    def _run_sdpa_forward_decode(self, query, output, keys, values, slots, *more, **named):
        slots = self._in_own_pool(slots, named["sliding_window_size"])
        return super()._run_sdpa_forward_decode(
            query, output, *_by_token(keys, values), slots, *more, **named
        )

    def _in_own_pool(self, slots, window):
        """SGLang's class writes a window's KV to its own pool's slots, but reads it from the full pool's."""
        if window is None or not self.use_sliding_window_kv_pool:
            return slots
        return self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots)


def _by_token(*caches):
    """Head-major ones are (page, head, token, dim)."""
    return [cache.transpose(1, 2).flatten(0, 1) if cache.dim() == 4 else cache for cache in caches]
