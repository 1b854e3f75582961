"""The few operators of the `npu` device. All of this is private torch API."""

import functools
import math
import os

import numpy as np
import torch
from support import acl
from support.memory import allocate

from . import npu

ND = 2
# As from the caching allocator, a tensor does not start where its allocation does.
OFFSET = 512

_aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _operator(name):
    return lambda function: _library.impl(name, function, "PrivateUse1") or function


def _over(storage, dtype, offset, size, stride):
    tensor = torch._C._acc.create_empty_tensor((0,), dtype)
    _aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, offset, size, stride)
    return tensor


@_operator("empty_strided")
def _empty_strided(size, stride, dtype=None, device=None, **_):
    npu._index(device)
    dtype = dtype or torch.get_default_dtype()
    nbytes = torch.empty_strided(size, stride, dtype=dtype, device="meta").untyped_storage().nbytes()
    expandable = "expandable_segments:True" in os.environ.get("PYTORCH_NPU_ALLOC_CONF", "")
    allocation = acl.Allocation(OFFSET + nbytes + 32, 0, "expandable" if expandable else "plain")
    address = allocation.address + OFFSET
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("npu:0"), nbytes)
    storage.allocation = allocation  # torch keeps a storage's Python object for as long as the storage
    return _over(storage, dtype, 0, size, stride)


@_operator("empty.memory_format")
def _empty(size, dtype=None, device=None, **_):
    return _empty_strided(size, torch.empty(size, device="meta").stride(), dtype, device)


for _name in ("as_strided", "view", "_reshape_alias"):
    _operator(_name)(functools.partial(getattr(_aten, _name).default.redispatch, _CPU))


def _runs(tensor, flat_address):
    """Pair each run of a tensor's bytes with its place in a dense copy: (address, flat address, nbytes)."""
    dims = [
        (size, stride * tensor.itemsize) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    run = tensor.itemsize
    while dims and (dims[-1][0] == 1 or dims[-1][1] == run):
        run *= dims.pop()[0]
    starts = np.array([tensor.data_ptr()])
    for size, stride in dims:
        starts = (starts[:, None] + stride * np.arange(size)).ravel()
    return [(start, flat_address + i * run, run) for i, start in enumerate(starts.tolist()) if run]


def _pinned_like(tensor):
    nbytes = math.prod(tensor.shape) * tensor.itemsize
    return torch.from_numpy(allocate(nbytes, np.uint8, "pinned")).view(tensor.dtype).view(tensor.shape)


def _scatter(dense, tensor, kind):
    copies = [(at, flat, nbytes, kind) for at, flat, nbytes in _runs(tensor, dense.data_ptr())]
    npu.current_stream().enqueue(copies, dense, tensor)


def _gather(tensor, dense, kind):
    copies = [(flat, at, nbytes, kind) for at, flat, nbytes in _runs(tensor, dense.data_ptr())]
    npu.current_stream().enqueue(copies, dense, tensor)


@_operator("_copy_from")
def _copy_from(src, dst, non_blocking=False):
    if not dst.numel():
        return dst
    if src.is_cpu or (src.dtype != dst.dtype and not dst.is_cpu):
        _scatter(_pinned_like(dst).copy_(src), dst, acl.TO_DEVICE)
        if not non_blocking:
            npu.current_stream().synchronize()
    elif dst.is_cpu:
        _gather(src, dense := _pinned_like(src), acl.TO_HOST)
        npu.current_stream().synchronize()
        dst.copy_(dense)
    else:
        _gather(src.expand(dst.shape), dense := _empty(dst.shape, dst.dtype), acl.ON_DEVICE)
        _scatter(dense, dst, acl.ON_DEVICE)
    return dst


@_operator("fill_.Scalar")
def _fill(tensor, value):
    return _copy_from(torch.tensor(value, dtype=tensor.dtype), tensor, non_blocking=True)


@_operator("zero_")
def _zero(tensor):
    return _fill(tensor, 0)


@_operator("_local_scalar_dense")
def _item(tensor):
    return tensor.cpu().item()


@_operator("random_.from")
def _random(tensor, low, high, generator=None):
    return _copy_from(torch.randint(low, high, tensor.shape, dtype=tensor.dtype), tensor)


@_operator("sum")
def _sum(tensor, dtype=None):
    return tensor.cpu().sum(dtype=dtype).to(tensor.device)


def _pinning(factory):
    """torch takes no allocator for pinned memory from Python."""

    @functools.wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        made = factory(*args, **kwargs)
        return _pinned_like(made).copy_(made) if pin_memory else made

    return make


for _name in ("empty", "zeros", "ones"):
    setattr(torch, _name, _pinning(getattr(torch, _name)))


def get_npu_format(tensor):
    return getattr(tensor.untyped_storage(), "npu_format", ND)


def npu_format_cast(tensor, npu_format):
    """A copy that claims to be in that format. Its bytes stay in their order."""
    cast = _empty(tensor.shape, tensor.dtype).copy_(tensor)
    cast.untyped_storage().npu_format = npu_format
    return cast
