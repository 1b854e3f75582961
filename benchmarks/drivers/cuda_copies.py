"""NVIDIA's driver alone: one copy for each run of bytes, or with `path=batch` one call for them all.

The calls are made through ctypes, whose cost counts against these rows. The batch call needs CUDA 12.8.
"""

import ctypes
from ctypes import CFUNCTYPE, byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np
from numpy.typing import NDArray

from benchmarks.conditions.stage import UnavailableError
from benchmarks.drivers.base import Options
from benchmarks.drivers.cuda_base import GpuDriver
from benchmarks.drivers.offload import TO_DEVICE, BaseOffload
from kvflow.cli.harness import gpu
from kvflow.cli.harness.pool import BlockPool
from kvflow.errors import DeviceError

Runs = NDArray[np.int64]

_NON_BLOCKING = _WITH_PEER_ACCESS = _IN_STREAM_ORDER = 1
# CUDA 13 dropped an argument, so the call is asked for at the version that has this signature.
_BATCH_VERSION = 12080
_Batch = CFUNCTYPE(c_int, *[c_void_p] * 3, c_size_t, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p)
_Copy = CFUNCTYPE(c_int, c_uint64, c_uint64, c_size_t, c_void_p)


class _BatchAttributes(ctypes.Structure):
    _fields_ = ("src_order", c_int), ("src_hint", c_int * 2), ("dst_hint", c_int * 2), ("flags", c_uint)


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_uint8 * 64),)


class _Stream:
    """Copies blocks between two pools that are laid out like `pool`."""

    def __init__(self, card: gpu.Gpu, pool: BlockPool, options: Options) -> None:
        self._card, self._pool, self.tasks = card, pool, 0
        self._batch = _batch_call() if options.get("path") == "batch" else None
        with card.current():
            self._handle = gpu.create("cuStreamCreate", _NON_BLOCKING)

    def copy(self, src_base: int, src: list[int], dst_base: int, dst: list[int]) -> None:
        srcs, dsts = self._pool.starts(src, src_base).ravel(), self._pool.starts(dst, dst_base).ravel()
        sizes = np.repeat(self._pool.block_nbytes, len(src))
        with self._card.current():
            (self._queue_batch if self._batch else self._queue_each)(dsts, srcs, sizes)
            gpu.call("cuStreamSynchronize", self._handle)

    def _queue_each(self, dsts: Runs, srcs: Runs, sizes: Runs) -> None:
        # Python's time counts against this baseline, so the loop holds nothing but the call.
        copy, handle = _Copy(("cuMemcpyAsync", gpu.library())), self._handle
        for dst, src, nbytes in zip(dsts.tolist(), srcs.tolist(), sizes.tolist(), strict=True):
            if code := copy(dst, src, nbytes, handle):
                gpu.check(code, "cuMemcpyAsync")
        self.tasks += len(sizes)

    def _queue_batch(self, dsts: Runs, srcs: Runs, sizes: Runs) -> None:
        attributes, first_with_them, blamed = _BatchAttributes(_IN_STREAM_ORDER), c_size_t(0), c_size_t()
        runs = dsts.ctypes.data, srcs.ctypes.data, sizes.ctypes.data, len(sizes)
        code = self._batch(*runs, byref(attributes), byref(first_with_them), 1, byref(blamed), self._handle)
        gpu.check(code, "cuMemcpyBatchAsync")
        self.tasks += 1


def _batch_call() -> _Batch:
    try:
        gpu.call(
            "cuGetProcAddress_v2", b"cuMemcpyBatchAsync", byref(found := c_void_p()), _BATCH_VERSION, 0, 0
        )
    except DeviceError:
        found = c_void_p()
    if not found.value:
        raise UnavailableError("cuMemcpyBatchAsync needs a driver of CUDA 12.8 or later")
    return _Batch(found.value)


class Offload(BaseOffload):
    async def open(self) -> None:
        self._stream = _Stream(self.gpu, self.host.pool, self.options)

    async def copy(self, way: str, src: list[int], dst: list[int]) -> None:
        bases = self.host.pool.memory.ctypes.data, self.device.mirror.address
        src_base, dst_base = bases if way == TO_DEVICE else bases[::-1]
        self._stream.copy(src_base, src, dst_base, dst)

    def tasks(self) -> int:
        return self._stream.tasks


class Driver(GpuDriver):
    """The initiator imports the target's pool by CUDA IPC."""

    async def open(self) -> bytes:
        gpu.call("cuIpcGetMemHandle", byref(handle := _IpcHandle()), self.address)
        return bytes(handle)

    async def connect(self, remote: bytes) -> None:
        if self.role == "initiator":
            handle = _IpcHandle.from_buffer_copy(remote)
            self._imported = gpu.create("cuIpcOpenMemHandle_v2", handle, _WITH_PEER_ACCESS)
            self._stream = _Stream(self.gpu, self.pool, self.options)

    def transfer(self, op: str, local: list[int], remote: list[int]) -> None:
        if op == "pull":
            self._stream.copy(self._imported, remote, self.address, local)
        else:
            self._stream.copy(self.address, local, self._imported, remote)
