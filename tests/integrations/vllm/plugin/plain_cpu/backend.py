"""The default attention back end."""

from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend


class PlainAttention(CPUAttentionBackend):
    """Its own name, since our kernels keep each token's K and V together, where CPU_ATTN's pack them."""

    @staticmethod
    def get_name():
        return "CUSTOM"
