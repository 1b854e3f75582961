"""Arguments: TypeError for a type, ValueError outside the C range, and LLM_PARAM_INVALID for the rest."""

import operator
from collections.abc import Iterable
from typing import Any, TypeVar

from ._status import LLMException, LLMStatusCode

T = TypeVar("T")

UINT16, UINT32, UINT64 = (range(1 << bits) for bits in (16, 32, 64))
INT32, INT64 = (range(-(1 << bits), 1 << bits) for bits in (31, 63))


def require(condition: object, message: str) -> None:
    if not condition:
        raise LLMException(message, status_code=LLMStatusCode.LLM_PARAM_INVALID)


def typed(value: T, what: str, *kinds: type) -> T:
    if not isinstance(value, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{what} must be {wanted}, not {type(value).__name__}")
    return value


def each_typed(values: Iterable[T], what: str, *kinds: type) -> list[T]:
    return [typed(value, f"each of {what}", *kinds) for value in typed(values, what, list, tuple)]


def integer(value: Any, what: str, within: range) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be int, not {type(value).__name__}") from None
    if number not in within:
        raise ValueError(f"{what} must be from {within.start} to {within.stop - 1}, not {number}")
    return number


def integers(values: Any, what: str) -> list[int]:
    """A copy, since the caller may change its list while a task runs. None is empty."""
    try:
        return [] if values is None else list(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{what} must be a list of int, not {values!r:.80}") from None


def layer_range(layers: range, what: str) -> range:
    typed(layers, what, range)
    require(
        layers.step == 1 and 0 <= layers.start < layers.stop <= UINT32.stop,
        f"{what} must have a step of 1, start at 0 or above and not be empty, unlike {layers}",
    )
    return layers
