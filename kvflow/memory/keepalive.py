"""Keeps memory where it is for as long as an engine relies on it."""

import os
import sys
import weakref
from typing import Any

import numpy

from .._native import KeepAlive, forget_kept
from ..errors import InvalidArgumentError
from .dtypes import is_torch
from .torch_guards import guard_torch, resizable_flag

# A forked child cannot use its parent's engines, so its copies of their memory are its own to move.
os.register_at_fork(after_in_child=forget_kept)


def keep_alive(owner: object, begin: int, end: int) -> KeepAlive:
    """Until the result is dropped, `owner` lives, and nothing that it is a view of can move or close."""
    if sys.modules.get("torch"):  # Even a bare address may be a tensor's.
        guard_torch()
    held: list[object] = []
    base: Any = owner
    while base is not None:
        if is_torch(base, "Tensor"):
            storage = base.untyped_storage()
            # `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
            return KeepAlive((owner, held, storage, weakref.ref(base)), begin, end, resizable_flag(storage))
        if isinstance(base, numpy.ndarray):
            held.append(weakref.ref(base))  # NumPy then refuses `resize`, even with `refcheck=False`.
            base = base.base
        elif (view := _view_of(base)) is not None:
            held.append(view)  # A bytearray or an mmap cannot be resized or closed while it is exported.
            base = view.obj if isinstance(base, memoryview) else None
        else:
            base = getattr(base, "__dict__", {}).get("base")  # As in the views of `stride_tricks`.
    return KeepAlive((owner, held), begin, end)


def _view_of(value: Any) -> memoryview | None:
    try:
        return memoryview(value)
    except TypeError:
        return None
    except ValueError as error:
        raise InvalidArgumentError(f"the memory under the array is gone: {error}") from None
