"""The `Accelerator` for NVIDIA GPUs: torch's streams, and other libraries' names for theirs."""

import contextlib
import ctypes
import operator
import os
import sys
from typing import Any

from .._util.text import words_of
from ..errors import InvalidArgumentError
from .dtypes import DType

DESCRIPTION = "NVIDIA GPU"
LOCATES_EVERY_ADDRESS = True
IPC_VARIABLE = "KVFLOW_CUDA_IPC"


def is_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    # Importing torch may load it. This call fails until the driver is started.
    return not driver.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p()))


def started_torch() -> Any:
    """torch, if it has started CUDA, and otherwise None. Asking it about a GPU any sooner would start it."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def ipc_kinds() -> list[str]:
    """The kinds of handle that this process imports. Mirrors `Importable` in _native/device/cuda."""
    return words_of(os.environ.get(IPC_VARIABLE, "").lower())


def on_default_stream(index: int) -> bool:
    return stream_handle(index, None) == 0


def stream_handle(index: int, stream: Any) -> int:
    if stream is None:
        # The default stream also comes after every blocking stream, such as CuPy's and Numba's.
        return int(torch.cuda.current_stream(index).cuda_stream) if (torch := started_torch()) else 0
    if hasattr(stream, "__cuda_stream__"):
        _, handle = stream.__cuda_stream__()
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    with contextlib.suppress(TypeError):
        if 0 <= (number := operator.index(handle)) < 1 << 64:
            return number
    raise InvalidArgumentError(f"stream must be a torch.cuda.Stream or CUDA's handle for one, not {stream!r}")


def opaque_blocks(tensor: Any, dtype: DType) -> None:
    return None
