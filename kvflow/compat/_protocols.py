"""Which transports a layer uses: the originals' names for them, and KVFLOW_TRANSPORTS."""

import dataclasses
import os
from collections.abc import Callable
from typing import TypeVar

from .._util.text import unquoted, words_of
from ..engine.engine import Engine
from ..engine.lowlevel import DEFAULT_TRANSPORTS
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
        # It is never started. With these arguments it reads no other variable that could be at fault.
        Engine(transports=text, secret=_VARIABLE, insecure=True, encrypt=True)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{_VARIABLE}: {error}") from None
    return words_of(text.lower())


def preferring_rdma(transports: list[str] | None, rdma: RdmaOptions | None, start: Callable[..., T]) -> T:
    """Call `start` with an engine's `transports=` and `rdma=`, and again with less if they cannot be used.

    Other devices may stand in for those that are named. The other options say which network to use and how,
    so there is no RDMA without them.
    """
    others = [name for name in transports or DEFAULT_TRANSPORTS if name != "rdma"]
    try:
        return start(transports=transports, rdma=rdma)
    except DeviceError as error:
        if not rdma or not (rdma.devices or others):
            raise
        cause = str(error)
    if rdma.devices:
        log.warning(
            "taking the best transport without the RDMA devices %r: %s", ",".join(rdma.devices), cause
        )
        rest = dataclasses.replace(rdma, devices=())
        return preferring_rdma(transports, None if rest == RdmaOptions() else rest, start)
    log.warning("going without RDMA, since its options cannot be used: %s", cause)
    return start(transports=others, rdma=None)
