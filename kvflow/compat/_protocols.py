"""Which transports a layer uses: the originals' names for them, and KVFLOW_TRANSPORTS."""

import os
from collections.abc import Callable
from typing import TypeVar

from .._util.text import unquoted, words_of
from ..engine.engine import Engine
from ..engine.rdma import RdmaOptions
from ..errors import DeviceError, InvalidArgumentError
from ._failures import log

T = TypeVar("T")

_VARIABLE = "KVFLOW_TRANSPORTS"


def protocol_of(name: object) -> str:
    return unquoted(str(name)).lower()


def transports_for(protocol: str = "") -> list[str] | None:
    """TCP if it is asked for by name. Any other protocol stands for KVFLOW_TRANSPORTS, or the default ones.

    No protocol selects hixl, even if it means HIXL to the original, since the secret does not guard its port.
    """
    named = _named_transports()
    return ["tcp"] if protocol_of(protocol) in ("tcp", "host_tcp") else named


def store_transports_for(protocol: str) -> list[str] | None:
    """A store's values lie in host memory, so hixl would take device memory and carry nothing."""
    named = transports_for(protocol)
    return named and ["tcp" if name == "hixl" else name for name in named]


def _named_transports() -> list[str] | None:
    if not (text := unquoted(os.environ.get(_VARIABLE, ""))):
        return None
    try:
        # It is never started. With these two arguments it reads no other variable that could be at fault.
        Engine(transports=text, secret=_VARIABLE, insecure=True)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{_VARIABLE}: {error}") from None
    return words_of(text.lower())


def preferring_rdma(devices: str, start: Callable[[RdmaOptions | None], T]) -> T:
    """Start on the RDMA devices that are named, if any. If they cannot be used, start without them."""
    if devices:
        try:
            return start(RdmaOptions(devices=devices))
        except DeviceError as error:
            log.warning("taking the best transport without the RDMA devices %r: %s", devices, str(error))
    return start(None)
