"""`memfabric_hybrid`: MemFabric's transfer engine and its control collectives."""

from types import ModuleType as _ModuleType
from typing import NoReturn as _NoReturn

from .._failures import unsupported as _unsupported
from . import shm
from ._config_store import create_config_store
from ._engine import TransDataOpType, TransferEngine, TransferOpcode
from ._reports import get_and_clear_last_err_msg, get_last_err_msg, set_extern_logger, set_log_level

__all__ = [
    "TransDataOpType",
    "TransferEngine",
    "TransferOpcode",
    "bm",
    "create_config_store",
    "get_and_clear_last_err_msg",
    "get_include_path",
    "get_last_err_msg",
    "get_lib_path",
    "initialize",
    "offload",
    "set_conf_store_tls",
    "set_conf_store_tls_key",
    "set_extern_logger",
    "set_log_level",
    "shm",
    "uninitialize",
]

_NO_TLS = "peers prove KVFLOW_SECRET to each other instead, and nothing is encrypted"
_NO_C_API = "it has no C interface"


def initialize(flags: int = 0) -> int:
    """kvflow has no state of the whole process to set up."""
    return 0


def uninitialize() -> None:
    """Each engine and each `shm` handle is closed by its own call."""


def set_conf_store_tls(enable: bool, tls_info: str) -> int:
    """Only turning it off is supported."""
    if enable:
        _unsupported("TLS for the config store", _NO_TLS)()
    return 0


set_conf_store_tls_key = _unsupported("set_conf_store_tls_key", _NO_TLS)
get_include_path = _unsupported("get_include_path", _NO_C_API)
get_lib_path = _unsupported("get_lib_path", _NO_C_API)


class _Absent(_ModuleType):
    """Can be imported, as programs do at their top, and says so when it is used."""

    def __getattr__(self, name: str) -> _NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _unsupported(f"{self.__name__}.{name}", self.__doc__ or "")()


bm = _Absent("memfabric_hybrid.bm", "it has no global address space; use kvflow.Store")
offload = _Absent("memfabric_hybrid.offload", "it has no device kernels; use Engine.copy_blocks")
