"""Addresses as the originals' users write them, and the one that a layer listens on."""

import contextlib
import functools
import ipaddress
import re
import socket

from .._util.text import unquoted
from .._util.threads import in_thread
from ..control.address import Address, parse_address, route_to
from ..control.interfaces import is_local
from ..control.trust import Trust
from ..engine.lowlevel import LowLevel
from ..errors import InvalidArgumentError, PeerLostError
from ..registry import host_facing
from ..registry.routes import leaves_host
from ._failures import log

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


def registry_url(url: str) -> str:
    """As `dialable`, and with no secret a `kvflow registry` on this host is on loopback. etcd need not be."""
    url = dialable(url)
    if not Trust().serves_other_hosts:
        with contextlib.suppress(InvalidArgumentError):
            if loopback := _loopback_for(parse_address(url)):
                return f"tcp://{loopback}"
    return url


def confined(address: Address, registry: str | None = None) -> Address:
    """Where to listen. With no secret, loopback stands for this host's own addresses, here and in `dialed`.

    Engines give the originals a LAN address even on one host. A wildcard, or a registry on another host,
    shows that loopback will not do. The address then stays as it is, and the listener refuses it.
    """
    if Trust().serves_other_hosts or not (loopback := _loopback_for(address)):
        return address
    with contextlib.suppress(InvalidArgumentError, PeerLostError):
        if leaves_host(registry):
            return address
    _say_confined(address.host)
    return loopback


async def dialed(lowlevel: LowLevel, address: Address) -> Address:
    """Where the peer that was given `address` listens."""
    if lowlevel.guarded or address.loopback:
        return address
    return await in_thread("kvflow-resolve", lambda: _loopback_for(address)) or address


def _loopback_for(address: Address) -> Address | None:
    """None for a wildcard, another host, or what leads to loopback anyway. A name blocks to be resolved."""
    try:
        # A route needs a port, and any will do.
        _, host = route_to(address._replace(port=9))
        if address.wildcard or Address(host, 0).loopback or not is_local(host):
            return None
    except OSError:
        return None
    return Address("::1" if ":" in address.host else "127.0.0.1", address.port)


@functools.cache
def _say_confined(host: str) -> None:
    log.warning(
        "listening on loopback in place of %s, since there is no secret; to be reached from other hosts or "
        "by other OS users, give every process the same KVFLOW_SECRET",
        host,
    )


def listening_address(named: Address, registry: str) -> Address:
    """Where a member listens, if its peers learn that from the registry.

    The originals listen everywhere, so their users leave the host at "localhost" or give a mere label.
    Such a member takes the address that faces the registry. It is yet to be `confined`.
    """
    usable = Trust().serves_other_hosts if named.wildcard else not named.loopback and _resolves(named.host)
    return Address(named.host if usable else host_facing(registry), 0)


def _resolves(host: str) -> bool:
    try:
        return bool(socket.getaddrinfo(host, None))
    except OSError:
        return False
