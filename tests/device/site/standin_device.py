"""What the stand-ins for torch's devices share: current streams, and a few operators in private torch API.

Tensors can be made, viewed, filled, summed and copied, and nothing else. A program that breaks one of the
vendor's rules ends with a traceback and status 1.
"""

import atexit
import contextlib
import functools
import math
import os
import threading
import traceback
import weakref

import numpy as np
import torch
from support import standin
from support.memory import allocate

# As from the caching allocator, a tensor does not start where its allocation does.
OFFSET = 512

_aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def check_index(device):
    index = device if isinstance(device, int) or device is None else torch.device(device).index
    assert not index, "a stand-in for torch has only device 0"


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


@atexit.register
def _audit():
    try:
        assert not (broken := standin.take_violations()), f"broken rules of the vendor's: {broken}"
    except AssertionError:
        traceback.print_exc()
        os._exit(1)


class Streams:
    """Each thread's current stream, and those that have work. `start` is called before one is handed out."""

    def __init__(self, default, start=lambda: None):
        self._default, self._start, self._chosen = default, start, threading.local()
        self.used = weakref.WeakSet()

    def current_stream(self, device=None):
        check_index(device)
        self._start()
        return getattr(self._chosen, "stream", self._default)

    @contextlib.contextmanager
    def stream(self, chosen):
        before, self._chosen.stream = self.current_stream(), chosen
        try:
            yield
        finally:
            self._chosen.stream = before

    def synchronize(self, device=None):
        for each in list(self.used):
            each.synchronize()


class Operators:
    """A subclass names its device, its dispatch key and its kind of pinned memory, and makes the rest."""

    DEVICE = KEY = PINNED = None

    def allocation(self, nbytes):
        raise NotImplementedError

    def blank(self, dtype):
        """A tensor of the device that has no memory."""
        raise NotImplementedError

    def current_stream(self):
        """It has `synchronize()`, and `enqueue(copies, dst, src)` for (dst, src, nbytes) of two tensors."""
        raise NotImplementedError

    def register(self):
        operators = {
            "empty_strided": self._empty_strided,
            "empty.memory_format": self.empty,
            "copy_": self._copy,
            "fill_.Scalar": self._fill,
            "zero_": lambda tensor: self._fill(tensor, 0),
            "_local_scalar_dense": lambda tensor: tensor.cpu().item(),
            "random_.from": self._random,
            "sum": lambda tensor, dtype=None: tensor.cpu().sum(dtype=dtype).to(tensor.device),
        }
        for name in ("as_strided", "view", "_reshape_alias"):
            operators[name] = functools.partial(getattr(_aten, name).default.redispatch, _CPU)
        for name, function in operators.items():
            _library.impl(name, function, self.KEY)
        for name in ("empty", "zeros", "ones"):
            setattr(torch, name, self._pinning(getattr(torch, name)))

    def empty(self, size, dtype=None, device=None, **_):
        return self._empty_strided(size, torch.empty(size, device="meta").stride(), dtype, device)

    def _empty_strided(self, size, stride, dtype=None, device=None, **_):
        check_index(device)
        dtype = dtype or torch.get_default_dtype()
        nbytes = torch.empty_strided(size, stride, dtype=dtype, device="meta").untyped_storage().nbytes()
        allocation = self.allocation(OFFSET + nbytes + 32)
        address = allocation.address + OFFSET
        storage = torch._C._construct_storage_from_data_pointer(address, torch.device(self.DEVICE), nbytes)
        storage.allocation = allocation  # torch keeps a storage's Python object for as long as the storage
        tensor = self.blank(dtype)
        _aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, 0, size, stride)
        return tensor

    def _pinned_like(self, tensor):
        memory = allocate(math.prod(tensor.shape) * tensor.itemsize, np.uint8, self.PINNED)
        return torch.from_numpy(memory).view(tensor.dtype).view(tensor.shape)

    def _scatter(self, dense, tensor):
        self.current_stream().enqueue(_runs(tensor, dense.data_ptr()), tensor, dense)

    def _gather(self, tensor, dense):
        copies = [(flat, at, nbytes) for at, flat, nbytes in _runs(tensor, dense.data_ptr())]
        self.current_stream().enqueue(copies, dense, tensor)

    def _copy(self, dst, src, non_blocking=False):
        if not dst.numel():
            return dst
        if src.is_cpu or (src.dtype != dst.dtype and not dst.is_cpu):
            self._scatter(self._pinned_like(dst).copy_(src), dst)
            if not non_blocking:
                self.current_stream().synchronize()
        elif dst.is_cpu:
            self._gather(src, dense := self._pinned_like(src))
            self.current_stream().synchronize()
            dst.copy_(dense)
        else:
            self._gather(src.expand(dst.shape), dense := self.empty(dst.shape, dst.dtype))
            self._scatter(dense, dst)
        return dst

    def _fill(self, tensor, value):
        return self._copy(tensor, torch.tensor(value, dtype=tensor.dtype), non_blocking=True)

    def _random(self, tensor, low, high, generator=None):
        return self._copy(tensor, torch.randint(low, high, tensor.shape, dtype=tensor.dtype))

    def _pinning(self, factory):
        """torch takes no allocator for pinned memory from Python."""

        @functools.wraps(factory)
        def make(*args, pin_memory=False, **kwargs):
            made = factory(*args, **kwargs)
            return self._pinned_like(made).copy_(made) if pin_memory else made

        return make
