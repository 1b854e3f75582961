"""Failures, in the conventions of libraries that return a code."""

import functools
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from .._util.log import child_log
from ..errors import KVFlowError

P = ParamSpec("P")
T = TypeVar("T")
Codes = Mapping[type[KVFlowError], T]

log = child_log("compat")


def code_for(call: str, error: KVFlowError, codes: Codes[T]) -> T:
    """Log the cause, which a code cannot carry. `codes` must cover KVFlowError; the nearest base wins."""
    log.warning("%s failed: %s", call, str(error))  # A record must not keep the frames, and their engine.
    return next(codes[kind] for kind in type(error).__mro__ if kind in codes)


def on_error(
    call: str, codes: Codes[T], report: Callable[[str, KVFlowError, Codes[T]], T] = code_for
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function return the code for a KVFlowError that it raises."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def with_code(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except KVFlowError as error:
                return report(call, error, codes)

        return with_code

    return decorate
