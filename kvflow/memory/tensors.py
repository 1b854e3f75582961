"""Finds where a torch tensor, an array, a DLPack object, a buffer or a Pointer lies. Never copies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from .._native import read_dlpack
from ..errors import InvalidArgumentError
from .access import check_readable, is_writable
from .devices import ACCELERATORS, HOST, Device, device_at, unsupported
from .dimensions import dense_strides
from .dtypes import DType, dlpack_dtype, dtype_of, is_torch
from .keepalive import keep_alive
from .pointer import Pointer

_DLPACK_HOST_DEVICES = (1, 3)  # Ordinary and pinned.


@dataclass(eq=False, slots=True)
class Tensor:
    owner: object
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    dtype: DType
    read_only: bool = False
    device: Device = HOST
    tiled: bool = False
    nbytes: int = field(init=False)
    _bounds: tuple[int, int] = field(init=False)
    _broadcast: bool = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = math.prod(self.shape) * self.dtype.nbytes
        low, high, broadcast = 0, self.dtype.nbytes, False
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride > 0:
                high += (size - 1) * stride
            elif size > 1:
                low += (size - 1) * stride
                broadcast |= not stride
        self._bounds, self._broadcast = ((low, high), broadcast) if self.nbytes else ((0, 0), False)

    @property
    def writable(self) -> bool:
        """False also for a broadcast view, where one write would land in many places."""
        return not (self.read_only or self._broadcast)

    @property
    def dense(self) -> bool:
        row_major = _in_bytes(dense_strides(self.shape), self.dtype)
        pairs = zip(self.shape, self.strides, row_major, strict=True)
        return not self.nbytes or all(size == 1 or stride == wanted for size, stride, wanted in pairs)

    def extent(self) -> tuple[int, int, int]:
        """Its address, and the bounds of its bytes from there."""
        return self.address, *self._bounds


def tensor_of(value: Any) -> Tensor:
    """The memory stays where it is for as long as the result lives."""
    tensor = _locate(value)
    extent = address, low, high = tensor.extent()
    if low < high and not 0 < address + low < address + high < 1 << 63:
        raise InvalidArgumentError(f"the memory at {address:#x} reaches outside the address space")
    tensor.owner = kept = keep_alive(tensor.owner, address + low, address + high)
    # Only what torch has allocated itself is resizable, and known to be readable and writable.
    if tensor.device.on_host and not kept.cleared_flag:
        if tensor.read_only:
            check_readable([extent])
        else:
            tensor.read_only = not is_writable([extent])
    return tensor


def _locate(value: Any) -> Tensor:
    if isinstance(value, Pointer):
        return _from_pointer(value)
    if is_torch(value, "Tensor"):
        return _from_torch(value)
    if isinstance(value, numpy.ndarray):
        return _from_numpy(value)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value)
    try:
        return _from_numpy(numpy.asarray(memoryview(value)))
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"expected a torch tensor, a NumPy array, a DLPack object, a buffer or a kvflow.Pointer, "
            f"not {type(value).__name__}"
        ) from None


def _in_bytes(strides: Sequence[int], dtype: DType) -> tuple[int, ...]:
    return tuple(stride * dtype.nbytes for stride in strides)


def _from_pointer(pointer: Pointer) -> Tensor:
    dtype, device = pointer._dtype, device_at(pointer.address, pointer._device)
    strides = _in_bytes(pointer.strides, dtype)
    return Tensor(pointer, pointer.address, pointer.shape, strides, dtype, device=device)


def _from_torch(tensor: Any) -> Tensor:
    accelerator = ACCELERATORS.get(tensor.device.type)
    if not accelerator and tensor.device.type != "cpu":
        raise unsupported(tensor.device)
    if str(tensor.layout) != "torch.strided" or tensor.is_conj() or tensor.is_neg():
        raise InvalidArgumentError("a sparse, conjugated or negated tensor does not hold its values in place")
    address = tensor.data_ptr()
    if tensor.numel() and address == tensor.storage_offset() * tensor.element_size():
        raise InvalidArgumentError(
            f"this {type(tensor).__name__} has no memory of its own: it was freed, or wraps other tensors"
        )
    dtype, device = dtype_of(tensor.dtype), device_at(address, str(tensor.device))
    if accelerator and (tiled := accelerator.opaque_blocks(tensor, dtype)):
        shape, dtype = tiled
        return Tensor(tensor, address, shape, dense_strides(shape), dtype, device=device, tiled=True)
    strides = _in_bytes(tensor.stride(), dtype)
    found = Tensor(tensor, address, tuple(tensor.shape), strides, dtype, device=device)
    held = max(tensor.untyped_storage().nbytes() - tensor.storage_offset() * dtype.nbytes, 0)
    if (needed := found.extent()[2]) > held:
        raise InvalidArgumentError(
            f"the tensor spans {needed:,} bytes, but its storage holds {held:,}; it has been resized"
        )
    return found


def _from_numpy(array: numpy.ndarray[Any, Any]) -> Tensor:
    address, read_only = array.__array_interface__["data"]
    return Tensor(array, address, array.shape, array.strides, dtype_of(array.dtype), read_only)


def _from_dlpack(value: Any) -> Tensor:
    device = value.__dlpack_device__()
    if device[0] not in _DLPACK_HOST_DEVICES:
        raise unsupported(f"{tuple(map(int, device))} (DLPack's numbering)")
    try:
        capsule = value.__dlpack__(max_version=(1, 0), copy=False)
    except TypeError:  # A producer older than DLPack 1.0.
        capsule = value.__dlpack__()
    address, shape, strides, code, bits, writable = read_dlpack(capsule)
    dtype = dlpack_dtype(code, bits)
    strides = _in_bytes(strides or dense_strides(shape), dtype)
    return Tensor((value, capsule), address, shape, strides, dtype, not writable)
