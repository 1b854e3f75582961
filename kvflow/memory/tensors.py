"""Finds where a torch tensor, an array, a DLPack object, a CUDA array, a buffer or a Pointer lies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from .._native import read_dlpack
from ..errors import InvalidArgumentError
from .access import check_readable, is_writable
from .devices import ACCELERATORS, HOST, Device, Producer, device_at, unsupported
from .dimensions import dense_strides, integers, shape_of
from .dtypes import DType, dlpack_dtype, dtype_of, is_torch
from .keepalive import keep_alive
from .pointer import Pointer

_DLPACK_HOST_DEVICES = (1, 3)  # Ordinary and pinned.
_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13
_DLPACK_DEFAULT_STREAM = 1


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
    producer: Producer | None = None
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
    if (interface := getattr(value, "__cuda_array_interface__", None)) is not None:
        return _from_cuda_array(value, interface)
    try:
        return _from_numpy(numpy.asarray(memoryview(value)))
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"expected a torch tensor, a NumPy array, a DLPack object, a CUDA array, a buffer or a "
            f"kvflow.Pointer, not {type(value).__name__}"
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
    def export(**order: int) -> Any:
        try:
            return value.__dlpack__(max_version=(1, 0), copy=False, **order)
        except TypeError:  # A producer older than DLPack 1.0.
            return value.__dlpack__(**order)

    def order_before(stream: int) -> None:
        export(stream=stream or _DLPACK_DEFAULT_STREAM)

    kind, index = map(int, value.__dlpack_device__())
    if kind not in (*_DLPACK_HOST_DEVICES, _DLPACK_CUDA, _DLPACK_MANAGED):
        raise unsupported(f"{(kind, index)} (DLPack's numbering)")
    capsule = export()
    address, shape, strides, code, bits, writable = read_dlpack(capsule)
    dtype = dlpack_dtype(code, bits)
    strides = _in_bytes(strides or dense_strides(shape), dtype)
    tensor = Tensor((value, capsule), address, shape, strides, dtype, not writable)
    if kind not in _DLPACK_HOST_DEVICES:
        # DLPack gives managed memory no index.
        tensor.device = device_at(address, f"cuda:{index}" if kind == _DLPACK_CUDA else "cuda")
        tensor.producer = Producer(tensor.device, order_before)
    return tensor


def _from_cuda_array(value: Any, interface: Any) -> Tensor:
    try:
        (address, read_only), shape = interface["data"], shape_of(interface["shape"])
        dtype, strides = dtype_of(interface["typestr"]), interface.get("strides")
        strides = _in_bytes(dense_strides(shape), dtype) if strides is None else integers(strides, "strides")
        (address,) = integers([address], "address")
        if len(strides) != len(shape) or not 0 <= address < 1 << 63 or interface.get("mask") is not None:
            raise ValueError("its address or strides are wrong, or it has a mask")
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"this __cuda_array_interface__ cannot be used: {error}") from None
    device = device_at(address, "cuda")

    def named_stream(_: int) -> int | None:
        # It is read again for each call, since it may be whichever stream is current in that library.
        stream = value.__cuda_array_interface__.get("stream")
        return None if stream is None else ACCELERATORS["cuda"].stream_handle(device.index, stream)

    named_stream(0)  # A bad one is refused now.
    producer = Producer(device, named_stream)
    return Tensor(value, address, shape, strides, dtype, bool(read_only), device, producer=producer)
