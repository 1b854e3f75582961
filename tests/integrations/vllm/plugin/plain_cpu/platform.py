"""The platform that vLLM loads."""

import importlib

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class PlainCpu(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # Selects the model runner that needs no Triton.

    @classmethod
    def import_kernels(cls):
        importlib.import_module("plain_cpu.kernels")

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, *args, **kwargs):
        if selected_backend:
            return super().get_attn_backend_cls(selected_backend, attn_selector_config, *args, **kwargs)
        if attn_selector_config.use_mla:
            return "plain_cpu.mla.PlainMla"
        return "plain_cpu.backend.PlainAttention"
