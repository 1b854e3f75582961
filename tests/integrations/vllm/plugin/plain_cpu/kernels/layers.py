"""A model's layers other than attention."""

import torch
from torch.nn import functional

from .common import kernel


@kernel
def gelu_new(output, values):
    output.copy_(functional.gelu(values, approximate="tanh"))


@kernel
def rotary_embedding(positions, query, key, head_size, cosines_and_sines, is_neox):
    """NeoX pairs the two halves of a head, and GPT-J, as in DeepSeek, pairs neighbours."""
    cos, sin = cosines_and_sines[positions, None].chunk(2, dim=-1)
    for tensor in (query, key):
        rotated = tensor.view(len(positions), -1, head_size)[..., : cosines_and_sines.shape[-1]]
        first, second = rotated.chunk(2, dim=-1) if is_neox else (rotated[..., ::2], rotated[..., 1::2])
        first[:], second[:] = first * cos - second * sin, second * cos + first * sin


@kernel
def causal_conv1d_update_cpu_vec(values, states, weight, bias, activation, blocks, *_):
    """One token for each request, of a short convolution's state."""
    assert activation is None and bias is None
    recent = torch.cat([states[blocks.long()], values[..., None]], dim=-1)
    states[blocks.long()] = recent[..., 1:]
    return (recent * weight).sum(-1)


@kernel
def prepack_moe_weight(weight, packed, _):
    packed.copy_(weight)


@kernel
def cpu_fused_moe(output, tokens, gate_up, down, gate_up_bias, down_bias, weights, experts, weighted, act, _):
    assert gate_up_bias is None and down_bias is None and not weighted and act == "silu"
    output.zero_()
    for expert in experts[experts >= 0].unique().tolist():
        rows, choices = torch.where(experts == expert)
        gate, up = functional.linear(tokens[rows], gate_up[expert]).chunk(2, dim=-1)
        result = functional.linear(functional.silu(gate) * up, down[expert])
        output.index_add_(0, rows, result * weights[rows, choices, None])
