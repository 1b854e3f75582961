"""Shapes and strides as callers give them."""

import operator
from collections.abc import Sequence
from typing import Any

from .._util.sizes import at_most
from ..errors import InvalidArgumentError

_MAX_DIMENSIONS = 64


def integers(values: Any, what: str) -> tuple[int, ...]:
    try:
        given = values if hasattr(values, "__iter__") else [values]
        return at_most(_MAX_DIMENSIONS, map(operator.index, given), f"dimensions in {what}")
    except TypeError:
        raise InvalidArgumentError(
            f"{what} must be an integer or a sequence of them, not {values!r}"
        ) from None


def shape_of(values: object) -> tuple[int, ...]:
    shape = integers(values, "shape")
    if any(size < 0 for size in shape):
        raise InvalidArgumentError(f"shape {shape} has a negative size")
    return shape


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Row-major strides, in elements."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))
