"""Memory of every kind that kvflow takes, which a test reads and writes as a NumPy array."""

import math

import numpy as np

import kvflow

from . import acl


def allocate(shape, dtype, memory="ordinary"):
    """Uninitialised host memory: "ordinary", "shared" (from kvflow.empty) or "pinned" (from ACL)."""
    if memory == "pinned":
        nbytes = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
        return np.asarray(acl.Allocation(nbytes, acl.device(), "pinned")).view(dtype).reshape(shape)
    return {"ordinary": np.empty, "host": np.empty, "shared": kvflow.empty}[memory](shape, dtype)


def new_memory(shape, dtype, memory="ordinary"):
    """Host memory as for `allocate`, "npu", "npu_other" (a second NPU), "npu_expandable" or "npu_keyless"."""
    return (DeviceMemory if memory.startswith("npu") else HostMemory)(shape, dtype, memory)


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
        self._index = acl.device() ^ (memory == "npu_other")
        kind = "plain" if memory in ("npu", "npu_other") else memory.removeprefix("npu_")
        self._allocation = acl.Allocation(self.array.nbytes, self._index, kind)

    def tensor(self, view=None):
        view = self.array if view is None else view
        strides = [stride // view.itemsize for stride in view.strides]
        pointer = kvflow.Pointer(
            self.address(view), view.shape, view.dtype, strides=strides, device=f"npu:{self._index}"
        )
        pointer.allocation = self._allocation  # lives as long as the engine holds the pointer
        return pointer

    def upload(self, view=None):
        view = self.array if view is None else view
        self._copy(self.address(view), view.ctypes.data, view, acl.TO_DEVICE)

    def download(self, view=None):
        view = self.array if view is None else view
        self._copy(view.ctypes.data, self.address(view), view, acl.TO_HOST)
        return view

    def address(self, view=None):
        view = self.array if view is None else view
        return self._allocation.address + view.ctypes.data - self.array.ctypes.data

    def _copy(self, dst, src, view, kind):
        with acl.on(self._index):
            if view.flags.c_contiguous:
                acl.call("aclrtMemcpy", dst, view.nbytes, src, view.nbytes, kind)
            else:
                [pitch] = view.strides
                acl.call("aclrtMemcpy2d", dst, pitch, src, pitch, view.itemsize, len(view), kind)
