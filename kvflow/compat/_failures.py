"""Failures, in the conventions of libraries that return a code."""

from collections.abc import Callable, Mapping
from typing import NoReturn, TypeVar

from .._util.log import child_log
from ..errors import KVFlowError

T = TypeVar("T")

log = child_log("compat")


def code_for(call: str, error: KVFlowError, codes: Mapping[type[KVFlowError], T]) -> T:
    """Log the cause, which a code cannot carry. `codes` must cover KVFlowError; the nearest base wins."""
    log.warning("%s failed: %s", call, str(error))  # A record must not keep the frames, and their engine.
    return next(codes[kind] for kind in type(error).__mro__ if kind in codes)


def unsupported(call: str, why: str) -> Callable[..., NoReturn]:
    """Stands where the original has a call that kvflow cannot serve."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"kvflow does not support {call}: {why}")

    return refuse
