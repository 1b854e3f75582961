"""One name for each element type, whichever library it came from."""

import sys
from typing import Any, NamedTuple

import numpy

from ..errors import InvalidArgumentError


class DType(NamedTuple):
    name: str
    nbytes: int


# DLPack's `DLDataTypeCode`.
_DLPACK_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_FLOAT8 = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"
_DLPACK_NAMES = {6: "bool", **dict(enumerate(_FLOAT8, start=10))}

_NBYTES = {"bfloat16": 2, **dict.fromkeys(_FLOAT8, 1)}  # Of the types that NumPy alone does not know.
_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def is_torch(value: object, kind: str) -> bool:
    """Ask without importing torch: whoever holds one of its objects has imported it."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, kind))


def dtype_of(dtype: Any) -> DType:
    if is_torch(dtype, "dtype"):
        return DType(str(dtype).removeprefix("torch."), dtype.itemsize)
    if isinstance(dtype, str):
        dtype = dtype.removeprefix("torch.")
        dtype = _ALIASES.get(dtype, dtype)
        if dtype in _NBYTES:
            return DType(dtype, _NBYTES[dtype])
    try:
        known = numpy.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):  # NumPy reads a repeat count as Python source.
        raise InvalidArgumentError(f"unknown dtype {dtype!r}") from None
    if isinstance(dtype, str) and (known.fields or known.subdtype):  # Its name could not be read back.
        raise InvalidArgumentError(f"unknown dtype {dtype!r}; text names one element type")
    if known.hasobject or known.itemsize == 0:
        raise InvalidArgumentError(f"dtype {known} does not hold plain bytes of a fixed size")
    return DType(str(known), known.itemsize)


def dlpack_dtype(code: int, bits: int) -> DType:
    if bits % 8 or not (code in _DLPACK_NAMES or code in _DLPACK_FAMILIES):
        raise InvalidArgumentError(f"unknown DLPack dtype: code {code}, {bits} bits")
    return DType(_DLPACK_NAMES.get(code) or f"{_DLPACK_FAMILIES[code]}{bits}", bits // 8)
