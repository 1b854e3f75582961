"""Host memory that a peer on the same host can map."""

import functools
import math
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy

from .._native import Segment
from .._util.free_memory import FreeMemory
from ..errors import CapacityError, InvalidArgumentError
from .dimensions import shape_of
from .dtypes import dtype_of, is_torch


def installed_nbytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def empty(shape: int | Sequence[int], dtype: Any) -> Any:
    """Allocate 2 MiB-aligned host memory, the fastest source for a peer on the same host.

    Gives a torch tensor for a torch dtype, else a NumPy array. The pages are committed now, which
    takes time, so allocate at start-up. Each allocation holds one file descriptor, and a forked
    child shares its pages with the parent. They are freed with the last array or tensor that views them.

    Raises:
        CapacityError: if the host or the cgroup has too little memory free, or descriptors have run out.
        InvalidArgumentError: if `shape` is malformed, or `dtype` is unknown or is one that NumPy lacks.
    """
    shape, element = shape_of(shape), dtype_of(dtype)
    nbytes = math.prod(shape) * element.nbytes
    if nbytes > (installed := installed_nbytes()):
        raise CapacityError(f"cannot allocate {nbytes:,} bytes: this host has {installed:,}")
    if is_torch(dtype, "dtype"):
        torch = sys.modules["torch"]
        if not nbytes:
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(_segment(nbytes), dtype=torch.uint8).view(dtype).view(shape)
    try:
        dtype = numpy.dtype(element.name if isinstance(dtype, str) else dtype)
    except TypeError:
        raise InvalidArgumentError(f"NumPy has no {element.name}; pass torch.{element.name}") from None
    return numpy.ndarray(shape, dtype, memoryview(_segment(nbytes)))


def _segment(nbytes: int) -> Segment:
    # It is checked again as the pages are committed, since other ranks may be allocating too.
    check_room = functools.partial(FreeMemory().check, nbytes)
    check_room(0)
    return Segment(nbytes, check_room)
