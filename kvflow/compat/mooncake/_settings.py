"""What Mooncake's engine and its store are both told: in arguments, and in its variables."""

import os
import re

from ..._util.switches import is_on
from ..._util.text import unquoted
from ...control.address import Address
from ...errors import InvalidArgumentError
from .._endpoints import dialable, endpoint_of, listening_address
from .._protocols import protocol_of

_DEFAULT_TIMEOUT, _MIN_TIMEOUT = 30, 5
_HTTP_PORT = 80


def chosen_protocol(protocol: str) -> str:
    return "tcp" if is_on(os.environ.get("MC_FORCE_TCP"), "MC_FORCE_TCP") else protocol_of(protocol)


def rdma_devices_for(protocol: str, devices: str | None) -> str:
    """Empty where the engine is to find them."""
    names = unquoted(devices or "")
    return names if protocol == "rdma" and names.lower() != "auto-discovery" else ""


def metadata_registry(server: str, kind: str) -> str | None:
    """The registry's URL, or None for "P2PHANDSHAKE". `kind` is the scheme of a server that has none."""
    if (server := dialable(server)).upper() == "P2PHANDSHAKE":
        return None
    url = server if "://" in server else f"{kind}://{server}"
    # `kvflow registry` takes the place of the HTTP metadata server.
    if found := re.fullmatch(r"http://([^/@]*?)(?::(\d+))?(/.*)?", url, re.I):
        return f"tcp://{found[1]}:{found[2] or _HTTP_PORT}"
    return url


def member_address(local_hostname: str, registry: str) -> Address:
    """The port is a free one: the original picks its own too, and the one named is often another engine's."""
    if bound := unquoted(os.environ.get("MC_TCP_BIND_ADDRESS", "")):
        return endpoint_of(bound)._replace(port=0)
    return listening_address(endpoint_of(local_hostname), registry)


def transfer_timeout() -> float:
    text = unquoted(os.environ.get("MC_TRANSFER_TIMEOUT", "")) or str(_DEFAULT_TIMEOUT)
    if not (found := re.fullmatch(r"([-+]?\d+(?:\.\d*)?)\s*s?", text, re.A)):
        raise InvalidArgumentError(f"MC_TRANSFER_TIMEOUT must be a number of seconds, not {text!r}")
    return max(float(found[1]), _MIN_TIMEOUT)
