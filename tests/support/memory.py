"""Memory of every kind that kvflow takes, which a test reads and writes as a NumPy array."""

import math

import numpy as np

import kvflow

from . import acl, cuda, real

VENDORS = {"npu": acl, "cuda": cuda}
_PINNED_BY = {"pinned": acl, "cuda_pinned": cuda}


def vendors_of(memory):
    """The harness's modules for the libraries that a memory, or a "near/far" pair of them, needs."""
    return [vendor for kind, vendor in VENDORS.items() if kind in memory]


def is_on_device(memory):
    return bool(vendors_of(memory)) and memory not in _PINNED_BY


def allocate(shape, dtype, memory="ordinary"):
    """Host memory, not cleared: "ordinary", "shared" (kvflow.empty), "pinned" (ACL's) or "cuda_pinned"."""
    if vendor := _PINNED_BY.get(memory):
        nbytes = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
        return np.asarray(vendor.Allocation(nbytes, real.device(), "pinned")).view(dtype).reshape(shape)
    return {"ordinary": np.empty, "host": np.empty, "shared": kvflow.empty}[memory](shape, dtype)


def new_memory(shape, dtype, memory="ordinary"):
    """Host memory as for `allocate`, or "npu" or "cuda".

    Those may end in "_other" (a second device), "_keyless" (it cannot be exported), or for a row of mappings
    "_expandable" on an NPU and "_vmm" on a GPU.
    """
    return (DeviceMemory if is_on_device(memory) else HostMemory)(shape, dtype, memory)


class HostMemory:
    """Write to `array` and `upload`; `download` and read it. Each takes a view, or does the whole."""

    def __init__(self, shape, dtype, memory):
        self.array = allocate(shape, dtype, memory)

    def tensor(self, view=None):
        """What to register for a view of `array`."""
        return self.array if view is None else view

    def address(self, view=None):
        return self.tensor(view).ctypes.data

    def upload(self, view=None):
        pass

    def download(self, view=None):
        return self.array if view is None else view


class DeviceMemory:
    """As `HostMemory`, with `array` a mirror of what is on the device."""

    def __init__(self, shape, dtype, memory):
        self.array = np.empty(shape, dtype)
        [self._vendor], kind = vendors_of(memory), memory.partition("_")[2]
        self._index = real.device() ^ (kind == "other")
        self.allocation = self._vendor.Allocation(
            self.array.nbytes, self._index, "plain" if kind in ("", "other") else kind
        )
        self.device = f"{self._vendor.KIND}:{self._index}"

    def tensor(self, view=None):
        view = self.array if view is None else view
        strides = [stride // view.itemsize for stride in view.strides]
        pointer = kvflow.Pointer(
            self.address(view), view.shape, view.dtype, strides=strides, device=self.device
        )
        pointer.allocation = self.allocation  # lives as long as the engine holds the pointer
        return pointer

    def upload(self, view=None):
        view = self.array if view is None else view
        self._copy(self.address(view), view.ctypes.data, view, to_device=True)

    def download(self, view=None):
        view = self.array if view is None else view
        self._copy(view.ctypes.data, self.address(view), view, to_device=False)
        return view

    def address(self, view=None):
        view = self.array if view is None else view
        return self.allocation.address + view.ctypes.data - self.array.ctypes.data

    def _copy(self, dst, src, view, *, to_device):
        with self._vendor.on(self._index):
            if view.flags.c_contiguous:
                self._vendor.copy(dst, src, view.nbytes, to_device=to_device)
            else:
                [pitch] = view.strides
                self._vendor.copy_column(dst, src, pitch, view.itemsize, len(view), to_device=to_device)
