"""The kernels of a Gated DeltaNet layer, a token at a time. Each updates its requests' slots of a state."""

import itertools

import hollow
import torch
from torch.nn import functional


def register():
    from sglang.kernels.ops.attention.fla import fused_norm_gate
    from sglang.kernels.ops.elementwise import elementwise

    fused_norm_gate.rms_norm_gated = gated_norm
    elementwise._launch_fused_gate_sigmoid_mul = add_shared_expert
    hollow.KERNELS.update(
        causal_conv1d_fn_cpu=convolve,
        causal_conv1d_update_cpu=convolve_one_token,
        chunk_gated_delta_rule_cpu=recur,
    )
    torch.ops.sgl_kernel.fused_gdn_gating_cpu = gates
    torch.ops.sgl_kernel.fused_sigmoid_gating_delta_rule_update_cpu = gate_and_recur


def convolve(
    x,
    weight,
    bias,
    *,
    activation,
    conv_states,
    has_initial_state,
    cache_indices,
    query_start_loc,
    seq_lens_cpu,
):
    """`x` is (channel, token). A state is (channel, token) too: the inputs that the next token needs."""
    assert activation == "silu"
    outputs = []
    for tokens, slot, resumes in zip(_spans(query_start_loc), cache_indices, has_initial_state, strict=True):
        state = conv_states[slot]
        inputs = torch.cat([state if resumes else torch.zeros_like(state), x[:, tokens]], 1)
        outputs.append(functional.conv1d(inputs, weight[:, None], bias, groups=len(weight)))
        state[:] = inputs[:, -state.shape[1] :]
    return functional.silu(torch.cat(outputs, 1))


def convolve_one_token(x, conv_states, weight, bias, activation, *, conv_state_indices):
    """`x` is (request, channel)."""
    assert activation == "silu"
    inputs = torch.cat([conv_states[conv_state_indices], x[..., None]], 2)
    conv_states[conv_state_indices] = inputs[..., 1:].to(conv_states.dtype)
    return functional.silu(functional.conv1d(inputs, weight[:, None], bias, groups=len(weight))[..., 0])


def gates(A_log, a, b, dt_bias):
    """The logarithm of each head's decay, and the rate at which it learns, as (1, token, head)."""
    return (-A_log.exp() * functional.softplus(a + dt_bias))[None], b.sigmoid()[None]


def recur(*, q, k, v, g, beta, initial_state, initial_state_indices, cu_seqlens, **options):
    """`q`, `k` and `v` are (1, token, head, dim), and a state is (head, value dim, key dim)."""
    assert options["use_qk_l2norm_in_kernel"] and not options.get("head_first")
    q, k = (_unit(each[0]).repeat_interleave(v.shape[2] // each.shape[2], 1) for each in (q, k))
    output = torch.zeros_like(v)
    for tokens, slot in zip(_spans(cu_seqlens), initial_state_indices, strict=True):
        state = initial_state[slot]
        for token in tokens:
            state *= g[0, token, :, None, None].exp()
            error = v[0, token] - torch.einsum("hvk,hk->hv", state, k[token])
            state += torch.einsum("h,hv,hk->hvk", beta[0, token], error, k[token])
            output[0, token] = torch.einsum("hvk,hk->hv", state, q[token]) / q.shape[-1] ** 0.5
    return output, None, None  # It keeps no states from within a chunk.


def gate_and_recur(*, A_log, dt_bias, a, b, initial_state_source, softplus_beta, softplus_threshold, **more):
    assert (softplus_beta, softplus_threshold) == (1, 20)  # Those of torch's.
    g, beta = gates(A_log, a, b, dt_bias)
    return recur(g=g, beta=beta, initial_state=initial_state_source, **more)[0]


def gated_norm(x, gate, weight, bias, activation, *, residual, eps, prenorm, residual_in_fp32):
    assert activation == "silu" and bias is None and residual is None and not prenorm
    return functional.rms_norm(x, weight.shape, weight, eps) * functional.silu(gate)


def add_shared_expert(hidden_states, gate_weight, shared_output, output, *, do_add):
    """Qwen3-Next has experts in every layer."""
    assert do_add
    output += (hidden_states @ gate_weight).sigmoid()[:, None] * shared_output


def _unit(vectors):
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _spans(bounds):
    return itertools.starmap(range, itertools.pairwise(bounds.tolist()))
