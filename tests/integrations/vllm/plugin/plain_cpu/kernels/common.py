"""What the kernels share."""

import itertools

import torch


def kernel(function):
    setattr(torch.ops._C, function.__name__, function)
    return function


def batch(requests, starts):
    """Each row, its request, and the bounds of its tokens."""
    bounds = itertools.pairwise(starts.tolist())
    for row, (request, (start, stop)) in enumerate(zip(requests.tolist(), bounds, strict=False)):
        yield row, request, start, stop
