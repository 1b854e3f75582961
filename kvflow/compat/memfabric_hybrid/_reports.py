"""MemFabric's return codes, its last error and its log."""

import functools
import logging
from collections.abc import Callable

from ..._util.log import log
from ...engine.lowlevel import UnequalListsError
from ...errors import CapacityError, DeadlineError, InvalidArgumentError, KVFlowError, NotFoundError
from .._failures import Codes, code_for, on_error

_CODES: Codes[int] = {
    KVFlowError: -1,
    UnequalListsError: -1,
    InvalidArgumentError: -2000,
    CapacityError: -2001,
    DeadlineError: -2004,
    NotFoundError: -2007,
}
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)

_last_error = ""


def failed(call: str, error: KVFlowError, codes: Codes[int] = _CODES) -> int:
    global _last_error
    _last_error = f"{call} failed: {error}"
    return code_for(call, error, codes)


reports_errors = functools.partial(on_error, codes=_CODES, report=failed)


def get_last_err_msg() -> str:
    return _last_error


def get_and_clear_last_err_msg() -> str:
    global _last_error
    message, _last_error = _last_error, ""
    return message


def set_log_level(level: int) -> int:
    """0 debug, 1 info, 2 warning, 3 error, 4 fatal, for the logger "kvflow"."""
    if level not in range(len(_LEVELS)):
        return failed("set_log_level", InvalidArgumentError(f"the level must be 0 to 4, not {level!r}"))
    log.setLevel(_LEVELS[level])
    return 0


def set_extern_logger(log_fn: Callable[[int, str], object]) -> int:
    """Call `log_fn(level, message)` for each record, in place of an earlier one."""
    if not callable(log_fn):
        raise TypeError(f"log_fn must be callable, not {log_fn!r}")
    for earlier in [handler for handler in log.handlers if isinstance(handler, _Forwarder)]:
        log.removeHandler(earlier)
    log.addHandler(_Forwarder(log_fn))
    return 0


class _Forwarder(logging.Handler):
    def __init__(self, log_fn: Callable[[int, str], object]) -> None:
        super().__init__()
        self._log_fn = log_fn

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._log_fn(sum(record.levelno >= level for level in _LEVELS[1:]), record.getMessage())
        except Exception:
            self.handleError(record)
