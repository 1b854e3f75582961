"""What Mooncake's engine and its store are both told: in arguments, and in its variables."""

import dataclasses
import os
import re
from typing import Any

from ..._util.switches import is_on
from ..._util.text import unquoted
from ...control.address import Address
from ...engine.rdma import RdmaOptions
from ...errors import InvalidArgumentError
from .._endpoints import dialable, endpoint_of, listening_address, registry_url
from .._protocols import protocol_of

_DEFAULT_TIMEOUT, _MIN_TIMEOUT = 30, 5
_HTTP_PORT = 80
# Of two that set one option, the later wins.
_RDMA_VARIABLES = {
    "NCCL_IB_GID_INDEX": "gid_index",
    "MC_GID_INDEX": "gid_index",
    "MC_MTU": "mtu",
    "MC_IB_TC": "traffic_class",
    "MC_IB_SL": "service_level",
    "MC_PKEY_INDEX": "pkey_index",
}


def chosen_protocol(protocol: str) -> str:
    return "tcp" if is_on(os.environ.get("MC_FORCE_TCP"), "MC_FORCE_TCP") else protocol_of(protocol)


def rdma_options(protocol: str, devices: str | None) -> RdmaOptions | None:
    """None where the engine is to find everything by itself."""
    if protocol == "tcp":
        return None
    names = unquoted(devices or "")
    options = RdmaOptions(devices=names if protocol == "rdma" and names.lower() != "auto-discovery" else ())
    for variable, option in _RDMA_VARIABLES.items():
        # To NCCL, -1 means that it is not set.
        if (text := unquoted(os.environ.get(variable, ""))) not in ("", "-1"):
            change: dict[str, Any] = {option: int(text) if re.fullmatch(r"[0-9]{1,9}", text) else text}
            try:
                options = dataclasses.replace(options, **change)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{variable}: {error}") from None
    return None if options == RdmaOptions() else options


def metadata_registry(server: str, kind: str) -> str | None:
    """The registry's URL, or None for "P2PHANDSHAKE". `kind` is the scheme of a server that has none."""
    if (server := dialable(server)).upper() == "P2PHANDSHAKE":
        return None
    url = server if "://" in server else f"{kind}://{server}"
    # `kvflow registry` takes the place of the HTTP metadata server.
    if found := re.fullmatch(r"http://([^/@]*?)(?::(\d+))?(/.*)?", url, re.I):
        url = f"tcp://{found[1]}:{found[2] or _HTTP_PORT}"
    return registry_url(url)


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
