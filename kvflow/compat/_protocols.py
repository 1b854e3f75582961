"""The originals' names for a way to move bytes."""

from collections.abc import Callable
from typing import TypeVar

from .._util.text import unquoted
from ..engine.rdma import RdmaOptions
from ..errors import DeviceError
from ._failures import log

T = TypeVar("T")


def protocol_of(name: object) -> str:
    return unquoted(str(name)).lower()


def transports_for(protocol: str) -> list[str] | None:
    """TCP if it is asked for by name. Any other protocol stands for the best transport that works."""
    return ["tcp"] if protocol_of(protocol) in ("tcp", "host_tcp") else None


def preferring_rdma(devices: str, start: Callable[[RdmaOptions | None], T]) -> T:
    """Start on the RDMA devices that are named, if any. If they cannot be used, start without them."""
    if devices:
        try:
            return start(RdmaOptions(devices=devices))
        except DeviceError as error:
            log.warning("taking the best transport without the RDMA devices %r: %s", devices, str(error))
    return start(None)
