"""A vLLM plug-in that makes a decode worker behave as vllm-ascend's does without its prefill weights."""

from types import SimpleNamespace


def register():
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl as Attention

    forward = Attention.forward

    def only_decode(self, layer, query, key, value, kv_cache, attn_metadata, *args, **kwargs):
        assert attn_metadata is None or attn_metadata.max_query_len == 1, "it was asked to prefill"
        return forward(self, layer, query, key, value, kv_cache, attn_metadata, *args, **kwargs)

    Attention.fused_qkv_a_proj, Attention.forward = SimpleNamespace(weight=None), only_decode
