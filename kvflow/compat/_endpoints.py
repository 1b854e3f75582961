"""Addresses as the originals' users write them, and the one that a layer listens on."""

import ipaddress
import re
import socket

from .._util.text import unquoted
from ..control.address import Address, parse_address
from ..control.trust import is_insecure, secret_of
from ..registry import host_facing

_SCHEME = re.compile(r"\Atcp6?://", re.I)
# As a host in a URL or in a list of endpoints, with the port after it.
_WILDCARD = re.compile(r"(?:\A|(?<=[/@,;\s]))(?:0\.0\.0\.0|(\[::\]))(?=:\d+[^@]*\Z)")


def without_device(name: str) -> str:
    """On Ascend an engine is given `host:port:npu_0`, and its peers call it `host:port`."""
    return re.sub(r":npu_\d+\Z", "", name)


def endpoint_of(name: str, *, default_port: int | None = 0) -> Address:
    """Read what `parse_address` does, and also `tcp6://`, `host:port:npu_0` and IPv6 with no brackets."""
    if not isinstance(name, str):
        raise TypeError(f"a host is named by text, not {name!r}")
    text = without_device(_SCHEME.sub("", unquoted(name)))
    host, _, port = text.rpartition(":")
    # As in Mooncake, the last group is a port only if the whole is no address.
    if _is_ipv6(text):
        text = f"[{text}]"
    elif _is_ipv6(host):
        text = f"[{host}]:{port}"
    return parse_address(text, default_port=default_port)


def _is_ipv6(text: str) -> bool:
    try:
        return ":" not in (ipaddress.IPv6Address(text).scope_id or "")
    except ValueError:
        return False


def dialable(url: str) -> str:
    """Users give a client the URL that its server listens on, in which a wildcard means this host."""
    if not isinstance(url, str):
        raise TypeError(f"a server is named by text, not {type(url).__name__}")
    url = _SCHEME.sub("tcp://", unquoted(url))
    return _WILDCARD.sub(lambda found: "[::1]" if found[1] else "127.0.0.1", url)


def may_serve_other_hosts() -> bool:
    return bool(secret_of(None)) or is_insecure(False)


def listening_address(named: Address, registry: str) -> Address:
    """Where a member listens, if its peers learn that from the registry.

    The originals listen everywhere, so their users leave the host at "localhost" or give a mere label.
    Such a member takes the address that faces the registry.
    """
    usable = may_serve_other_hosts() if named.wildcard else not named.loopback and _resolves(named.host)
    return Address(named.host if usable else host_facing(registry), 0)


def _resolves(host: str) -> bool:
    try:
        return bool(socket.getaddrinfo(host, None))
    except OSError:
        return False
