"""NPU tensors in tiled formats, whose shape and strides do not describe their bytes."""

import sys
from typing import Any

from ..errors import InvalidArgumentError
from .dtypes import DType

_PLAIN = (0, 1, 2, 30)
# The least rank at which the first dimension stays outermost. NZ tiles the last two.
_MIN_RANK = {3: 4, 32: 5, 29: 3, **dict.fromkeys(range(50, 55), 3)}


def opaque_blocks(tensor: Any, dtype: DType) -> tuple[tuple[int, int], DType] | None:
    """None for a plain format. Else the shape of its blocks as bytes, and a dtype that only its like has."""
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
