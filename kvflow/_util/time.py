"""Durations as callers give them, and deadlines for what Python itself waits on."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from numbers import Real

from ..errors import DeadlineError, InvalidArgumentError


def seconds(value: object, what: str, *, positive: bool = False) -> float:
    if isinstance(value, float | int | Real) and not isinstance(value, bool):
        try:
            duration = float(value)
        except OverflowError:
            duration = math.nan
        if duration > 0 or (duration == 0 and not positive):
            return duration
    least = "above 0" if positive else "0 or more"
    raise InvalidArgumentError(f"{what} must be a number of seconds, {least}, not {value!r}")


def timeout_or(value: object, default: float = math.inf) -> float:
    return default if value is None else seconds(value, "timeout")


@asynccontextmanager
async def deadline(timeout: float, doing: Callable[[], str], *, spent: float = 0) -> AsyncIterator[None]:
    """Raise DeadlineError after `timeout` seconds less those `spent`. Only then is `doing` called."""
    try:
        async with asyncio.timeout(timeout - spent if math.isfinite(timeout) else None) as scope:
            yield
    except TimeoutError:
        if not scope.expired():
            raise
        raise DeadlineError(f"{doing()}: timed out after {timeout:g} s") from None
