"""The `Accelerator` for Ascend NPUs: torch_npu's streams and its tiled formats."""

import contextlib
import ctypes
import operator
import os
import sys
from typing import Any

from ..errors import DeviceError, InvalidArgumentError
from .dtypes import DType

DESCRIPTION = "Ascend NPU"
LOCATES_EVERY_ADDRESS = False

_PLAIN = (0, 1, 2, 30)
# The least rank at which the first dimension stays outermost. NZ tiles the last two.
_MIN_RANK = {3: 4, 32: 5, 29: 3, **dict.fromkeys(range(50, 55), 3)}


def is_started() -> bool:
    try:
        ctypes.CDLL("libascendcl.so", os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _torch_npu() -> Any:
    return sys.modules["torch"].npu if "torch_npu" in sys.modules else None


def on_default_stream(index: int) -> bool:
    # Not by their handles: reading one waits until torch_npu's queue of tasks is empty.
    return not (npu := _torch_npu()) or bool(npu.current_stream(index) == npu.default_stream(index))


def stream_handle(index: int, stream: Any) -> int | None:
    npu = _torch_npu()
    if npu and (stream is None or isinstance(stream, npu.Stream)):
        # Reading the handle gives ACL the tasks that torch_npu has queued, but only the current device's.
        with npu.device(index):
            handle = int((npu.current_stream(index) if stream is None else stream).npu_stream)
        # None of torch_npu's streams is ACL's default one. It gives 0 only if its queue has failed.
        if handle == 0:
            raise DeviceError(f"torch_npu could not hand its queued tasks to npu:{index}")
        return handle
    if stream is None:
        return None
    with contextlib.suppress(TypeError):
        if 0 <= (handle := operator.index(getattr(stream, "npu_stream", stream))) < 1 << 64:
            return handle
    raise InvalidArgumentError(f"stream must be a torch.npu.Stream or ACL's handle for one, not {stream!r}")


def opaque_blocks(tensor: Any, dtype: DType) -> tuple[tuple[int, int], DType] | None:
    tiling = int(sys.modules["torch_npu"].get_npu_format(tensor))
    if tiling in _PLAIN:
        return None
    nbytes, blocks = tensor.untyped_storage().nbytes(), tensor.shape[0] if tensor.dim() else 0
    whole = tensor.is_contiguous() and tensor.storage_offset() == 0 and blocks and nbytes % blocks == 0
    # Padding makes a storage larger too, so only a view that fills its storage is known to be all of it.
    whole = whole and (tensor._base is None or nbytes == tensor.numel() * dtype.nbytes)
    if tensor.dim() < _MIN_RANK.get(tiling, sys.maxsize) or not whole:
        raise InvalidArgumentError(
            f"a tensor in tiled NPU format {tiling} must be whole, not a view, with its blocks outermost; "
            "or cast it to format ND"
        )
    return (blocks, nbytes // blocks), DType(
        f"{dtype.name}{list(tensor.shape[1:])} in NPU format {tiling}", 1
    )
