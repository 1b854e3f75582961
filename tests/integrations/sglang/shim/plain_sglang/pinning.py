"""LoRA's layers pin their small tensors, which a CPU build of torch refuses."""

import functools

import torch


def register():
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.tensor, torch.zeros = map(_unpinned, (torch.tensor, torch.zeros))


def _unpinned(make):
    return functools.wraps(make)(lambda *arguments, pin_memory=False, **named: make(*arguments, **named))
