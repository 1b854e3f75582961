"""The operators of the `npu` device, and its tiled formats."""

import os

import torch
from standin_device import Operators
from support import acl

from . import npu

ND = 2


class _NpuOperators(Operators):
    DEVICE, KEY, PINNED = "npu:0", "PrivateUse1", "pinned"

    def allocation(self, nbytes):
        expandable = "expandable_segments:True" in os.environ.get("PYTORCH_NPU_ALLOC_CONF", "")
        return acl.Allocation(nbytes, 0, "expandable" if expandable else "plain")

    def blank(self, dtype):
        return torch._C._acc.create_empty_tensor((0,), dtype)

    def current_stream(self):
        return npu.current_stream()


_operators = _NpuOperators()
_operators.register()


def get_npu_format(tensor):
    return getattr(tensor.untyped_storage(), "npu_format", ND)


def npu_format_cast(tensor, npu_format):
    """A copy that claims to be in that format. Its bytes stay in their order."""
    cast = _operators.empty(tensor.shape, tensor.dtype).copy_(tensor)
    cast.untyped_storage().npu_format = npu_format
    return cast
