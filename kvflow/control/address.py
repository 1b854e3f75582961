"""Network addresses, as people type them."""

import codecs
import contextlib
import ipaddress
import re
import socket
from typing import Any, NamedTuple

from .._threads import in_thread
from ..errors import InvalidArgumentError

AddressLike = str | tuple[str, int]

_LONGEST_HOST = 253
_LABELS = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", re.A)
_LONGEST_INTERFACE = 15
# Looked up now, since that imports it, and a first dial may come when no descriptor is left.
_IDNA = codecs.lookup("idna")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def wildcard(self) -> bool:
        ip = _ip(self.host)
        return ip is not None and ip.is_unspecified

    @property
    def loopback(self) -> bool:
        """Whether it means a different place on each host. No other name than `localhost` is looked into."""
        if ip := _ip(self.host):
            return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback
        return self.host.removesuffix(".").rpartition(".")[2] == "localhost"


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def parse_address(value: object, *, default_port: int | None = None) -> Address:
    """Read `host:port`, `[v6]:port`, `:port`, `tcp://host:port` or `(host, port)`."""
    if isinstance(value, tuple | list) and len(value) == 2:
        host, port = str(value[0]).strip("[]"), str(value[1])
        value = (
            f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        )  # A command line's user typed no tuple.
    elif isinstance(value, str) and value.strip():
        host, port = _split(value.strip().removeprefix("tcp://").removesuffix("/"), default_port)
    else:
        raise InvalidArgumentError(f"an address is text such as '127.0.0.1:26000', not {value!r}")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
        raise InvalidArgumentError(f"address {value!r} needs a port from 0 to 65535, as in 'host:26000'")
    host = "0.0.0.0" if host in ("", "*") else host
    if not (spelled := _spelled(host)):
        raise InvalidArgumentError(f"address {value!r}: {host!r} is neither a host name nor an IP address")
    return Address(spelled, int(port))


def _spelled(host: str) -> str | None:
    """The host as the resolver takes it, and as a ticket or a URL can carry it."""
    try:
        host = _IDNA.encode(host)[0].decode() if len(host) <= _LONGEST_HOST else ""
    except UnicodeError:
        return None
    if ip := _ip(host):
        interface = host.partition("%")[2] or "none"
        return str(ip) if _LABELS.fullmatch(interface) and len(interface) <= _LONGEST_INTERFACE else None
    labels = host.removesuffix(".").split(".")
    named = _LABELS.fullmatch(host) and all(label.strip("-_") for label in labels)
    return host.lower() if named and not labels[-1].isdigit() and len(host) <= _LONGEST_HOST else None


def _split(text: str, default_port: int | None) -> tuple[str, str]:
    if text.startswith("["):
        host, closed, rest = text[1:].partition("]")
        if not closed or rest[:1] not in ("", ":"):
            raise InvalidArgumentError(f"address {text!r} is malformed; write IPv6 as in '[::1]:26000'")
        return host, rest[1:] if rest else str(default_port)
    if "://" in text:
        raise InvalidArgumentError(f"address {text!r} has an unknown scheme; write 'host:port'")
    if text.count(":") > 1:
        raise InvalidArgumentError(
            f"address {text!r} is ambiguous; put IPv6 in brackets, as in '[::1]:26000'"
        )
    if text.isdigit():
        raise InvalidArgumentError(f"address {text!r} needs a host before its port, as in '127.0.0.1:26000'")
    host, colon, port = text.partition(":")
    return host, port if colon else str(default_port)


async def resolve(address: Address) -> list[tuple[socket.AddressFamily, Any]]:
    """Give each family and socket address that `address` stands for. Raises OSError."""
    if _ip(address.host):
        # A number needs no resolver, and so no thread.
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    else:
        found = await in_thread("kvflow-resolve", lambda: _look_up(address))
    return [(family, where) for family, _, _, _, where in found]


def _look_up(address: Address) -> list[Any]:
    try:
        return socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except socket.gaierror:
        # A resolver with no descriptor left says that the name is unknown. This raises the true cause.
        socket.socket().close()
        raise


def reachable_address(listener: socket.socket) -> Address:
    """What others can dial: never a wildcard."""
    bound = Address(*listener.getsockname()[:2])
    return Address(_outward_host(bound.host), bound.port) if bound.wildcard else bound


def host_towards(address: Address) -> str:
    """This host's address on its route to `address`. A name blocks to be resolved. Raises OSError."""
    # IPv4 first, as for a listener.
    *others, last = sorted(_look_up(address), key=lambda found: found[0] != socket.AF_INET)
    for family, *_, where in others:
        with contextlib.suppress(OSError):
            return _source_of_route(family, where)
    return _source_of_route(last[0], last[-1])


def _source_of_route(family: int, where: Any) -> str:
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(where)  # It picks a route, and sends nothing.
        return str(probe.getsockname()[0])


def _outward_host(wildcard: str) -> str:
    """This host's address on its default route, for a listener that is bound to all of them."""
    documentation_hosts = ["2001:db8::1", "192.0.2.1"] if ":" in wildcard else ["192.0.2.1"]
    for far_away in documentation_hosts:
        with contextlib.suppress(OSError):
            return host_towards(Address(far_away, 9))
    return "::1" if ":" in wildcard else "127.0.0.1"
