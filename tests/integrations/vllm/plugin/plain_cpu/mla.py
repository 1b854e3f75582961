"""The attention back end for MLA."""

import torch
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend


class PlainMla(CPUMLABackend):
    """Like a GPU's back ends, and unlike CPU_MLA, it takes larger blocks, and verifies drafts as a decode."""

    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_builder_cls():
        return _Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]

    @classmethod
    def supports_block_size(cls, block_size):
        return block_size is None or block_size % 16 == 0


class _Builder(MLACommonMetadataBuilder):
    # The prefill path takes its lengths from the scheduler, which counts drafts before they are rejected.
    query_len_support = QueryLenSupport.VARLEN

    def _build_decode(self, block_table_tensor, seq_lens_device, query_start_loc_cpu, **_):
        """The kernel takes one token for each row, so give every token a row, which ends at that token."""
        counts = query_start_loc_cpu.diff()
        later = torch.cat([torch.arange(count).flip(0) for count in counts.tolist()])
        return MLACommonDecodeMetadata(
            block_table=block_table_tensor.repeat_interleave(counts, dim=0),
            seq_lens=seq_lens_device.repeat_interleave(counts) - later,
            dcp_tot_seq_lens=None,
        )
