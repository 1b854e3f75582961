"""The config store, which is a kvflow registry on a thread of this process."""

import threading

from ...blocking.threaded import Threaded
from ...control.address import Address
from ...registry import Registry
from .._endpoints import confined, endpoint_of
from ._reports import reports_errors

_lock = threading.Lock()
_stores: dict[Address, Threaded[Registry]] = {}


@reports_errors("create_config_store")
def create_config_store(store_url: str) -> int:
    """Serve at `tcp://ip:port` until the process ends. It is ready when this returns."""
    open_store(endpoint_of(store_url, default_port=None))
    return 0


def open_store(address: Address) -> bool:
    """Whether this call started it."""
    with _lock:
        if address in _stores:
            return False
        _stores[address] = Threaded(Registry(confined(address))).start()
        return True


def close_store(address: Address) -> None:
    with _lock:
        _stores.pop(address).close()
