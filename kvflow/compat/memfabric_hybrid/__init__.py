"""`memfabric_hybrid`: MemFabric's transfer engine and its control collectives."""

from typing import Any as _Any

from .._absent import absent_names as _absent_names
from .._absent import refuse as _refuse
from .._imports import original_of as _original_of
from . import shm
from ._config_store import create_config_store
from ._engine import TransDataOpType, TransferEngine, TransferOpcode
from ._reports import get_and_clear_last_err_msg, get_last_err_msg, set_extern_logger, set_log_level

__all__ = [
    "TransDataOpType",
    "TransferEngine",
    "TransferOpcode",
    "create_config_store",
    "get_and_clear_last_err_msg",
    "get_last_err_msg",
    "initialize",
    "set_conf_store_tls",
    "set_extern_logger",
    "set_log_level",
    "shm",
    "uninitialize",
]

_NO_TLS = "it takes no certificates; TCP between hosts is encrypted with keys from KVFLOW_SECRET"
_NEEDS_THE_ORIGINAL = "it comes from MemFabric itself; install that, and call kvflow.compat.install()"
_FROM_THE_ORIGINAL = ("bm", "offload", "get_include_path", "get_lib_path")
_absent = _absent_names(
    __name__, {"|".join(_FROM_THE_ORIGINAL): _NEEDS_THE_ORIGINAL, "set_conf_store_tls_key": _NO_TLS}
)


def __getattr__(name: str) -> _Any:
    if name in _FROM_THE_ORIGINAL and (original := _original_of("memfabric_hybrid")):
        return getattr(original, name)
    return _absent(name)


def initialize(flags: int = 0) -> int:
    """kvflow has no state of the whole process to set up."""
    return _tell_the_original("initialize", flags)


def uninitialize() -> None:
    """Each engine and each `shm` handle is closed by its own call."""
    _tell_the_original("uninitialize")


def set_conf_store_tls(enable: bool, tls_info: str) -> int:
    """Only turning it off is supported."""
    if enable:
        _refuse("TLS for the config store", _NO_TLS)
    return _tell_the_original("set_conf_store_tls", enable, tls_info)


def _tell_the_original(call: str, *args: object) -> int:
    """An installed original's `bm` and `offload` depend on its own state of the process."""
    try:
        function = getattr(_original_of("memfabric_hybrid"), call, None)
    except Exception:  # The layer works without it, and asking for `bm` or `offload` raises this again.
        return 0
    return (function and function(*args)) or 0
