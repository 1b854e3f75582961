"""Network addresses, as people type them."""

import codecs
import contextlib
import functools
import ipaddress
import re
import socket
from typing import Any, NamedTuple

from .._util.text import unquoted
from .._util.threads import in_thread
from ..errors import InvalidArgumentError
from .interfaces import IP, interface_hosts

AddressLike = str | tuple[str, int]

_MAX_HOST = 253
_LABELS = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", re.A)
_MAX_INTERFACE = 15
# The look-up imports the codec, which would fail if the first dial came when no descriptor is left.
_IDNA = codecs.lookup("idna")
_SCHEME = re.compile(r"\Atcp://", re.I)
# No network has these, so the route to one is the default route.
_DOCUMENTATION_HOSTS = "2001:db8::1", "203.0.113.1"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def of(cls, name: tuple[Any, ...]) -> "Address":
        """From a socket's name. A link-local address keeps its interface, without which it has no route."""
        host, port, *rest = name
        return cls(f"{host}%{socket.if_indextoname(rest[1])}" if rest and rest[1] else host, port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def wildcard(self) -> bool:
        ip = _ip(self.host)
        return ip is not None and ip.is_unspecified

    @property
    def loopback(self) -> bool:
        """Whether it is a loopback address or `localhost`. Other names are not resolved."""
        if ip := _ip(self.host):
            return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback
        return self.host.removesuffix(".").rpartition(".")[2] == "localhost"

    @property
    def own_name(self) -> bool:
        """Whether it is this host's name. Debian resolves that to 127.0.1.1, for this host alone."""
        own = socket.gethostname().lower().partition(".")[0]
        return self.host.partition(".")[0] == own and not self.loopback


@functools.lru_cache(maxsize=1024)  # One link asks about the same two hosts many times.
def _ip(host: str) -> IP | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def parse_address(value: object, *, default_port: int | None = None) -> Address:
    """Read `host:port`, `[v6]:port`, `:port`, `tcp://host:port` or `(host, port)`."""
    if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], str | IP):
        host, port = unquoted(str(value[0])).strip("[]"), unquoted(str(value[1]))
        # Errors quote this, since a command line's user typed no tuple.
        value = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    elif isinstance(value, str) and (text := _SCHEME.sub("", unquoted(value)).removesuffix("/")):
        host, port = map(str.strip, _split(text, default_port))
    else:
        raise InvalidArgumentError(f"an address is text such as '127.0.0.1:26000', not {value!r}")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
        raise InvalidArgumentError(f"address {value!r} needs a port from 0 to 65535, as in 'host:26000'")
    host = "0.0.0.0" if host in ("", "*") else host
    if not (normalized := _normalized(host)):
        raise InvalidArgumentError(f"address {value!r}: {host!r} is neither a host name nor an IP address")
    return Address(normalized, int(port))


def _normalized(host: str) -> str | None:
    """The host as the resolver takes it, and as a ticket or a URL can carry it."""
    try:
        host = _IDNA.encode(host)[0].decode() if len(host) <= _MAX_HOST else ""
    except UnicodeError:
        return None
    if ip := _ip(host):
        interface = host.partition("%")[2] or "none"
        return str(ip) if _LABELS.fullmatch(interface) and len(interface) <= _MAX_INTERFACE else None
    labels = host.removesuffix(".").split(".")
    named = _LABELS.fullmatch(host) and all(label.strip("-_") for label in labels)
    return host.lower() if named and not labels[-1].isdigit() and len(host) <= _MAX_HOST else None


def _split(text: str, default_port: int | None) -> tuple[str, str]:
    if "@" in text:  # The message leaves the text out, since it may hold a password.
        raise InvalidArgumentError("an address holds no user, password or ticket; write 'host:port'")
    if "," in text or ";" in text:
        raise InvalidArgumentError(f"address {text!r} is a list; give one address here")
    if "://" in text:
        raise InvalidArgumentError(f"address {text!r} has an unknown scheme; write 'host:port'")
    if "/" in text:
        raise InvalidArgumentError(f"address {text!r} has a path or a netmask; write 'host:port'")
    if text.startswith("["):
        host, closed, rest = text[1:].partition("]")
        if not closed or rest[:1] not in ("", ":"):
            raise InvalidArgumentError(f"address {text!r} is malformed; write IPv6 as in '[::1]:26000'")
        return host, rest[1:] if rest else str(default_port)
    if text.count(":") > 1:
        whole, less_a_port = _ip(text), _ip(text.rpartition(":")[0])
        if whole and not less_a_port and default_port is not None:
            return text, str(default_port)
        if whole or less_a_port:
            raise InvalidArgumentError(
                f"address {text!r} is ambiguous; put IPv6 in brackets, as in '[::1]:26000'"
            )
        raise InvalidArgumentError(f"address {text!r} has too many colons; write 'host:port'")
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


def route_to(address: Address) -> tuple[str, str]:
    """The IP addresses at both ends of this host's route. A name blocks to be resolved. Raises OSError."""
    # IPv4 first, as for a listener.
    *others, last = sorted(_look_up(address), key=lambda found: found[0] != socket.AF_INET)
    for family, *_, where in others:
        with contextlib.suppress(OSError):
            return _ends_of_route(family, where)
    return _ends_of_route(last[0], last[-1])


def _ends_of_route(family: int, where: Any) -> tuple[str, str]:
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(where)  # It picks a route, and sends nothing.
        return Address.of(probe.getsockname()).host, Address.of(where).host


def host_towards(address: Address) -> str:
    return route_to(address)[0]


def outward_hosts(bound: Address, preferred: str = "127.0.0.1") -> list[str]:
    """Where others may reach a listener. There are several only if nothing says which of them is best.

    For a wildcard that is `preferred`, the address on the default route or those of the interfaces: the
    first of these that is neither loopback nor link-local. Loopback is left for a host with no network.
    """
    if not bound.wildcard:
        return [bound.host]
    ipv6 = ":" in bound.host
    hosts = [preferred]
    for far_away in _DOCUMENTATION_HOSTS:
        with contextlib.suppress(OSError):
            hosts.append(host_towards(Address(far_away, 9)))
    usable = [host for host in hosts if _is_routable(host) and (ipv6 or ":" not in host)]
    return usable[:1] or interface_hosts(ipv6=ipv6) or ["::1" if ipv6 else "127.0.0.1"]


def _is_routable(host: str) -> bool:
    # A link-local IPv6 address is of no use without the name of the other host's interface.
    ip = _ip(host)
    return not (Address(host, 0).loopback or (ip and ip.version == 6 and ip.is_link_local))


def nominal_address(listen: Address) -> str | None:
    """What to advertise where peers dial the address that they are given: any one of a wildcard's will do."""
    return str(Address(outward_hosts(listen)[0], 0)) if listen.wildcard else None


def reachable_address(listener: socket.socket) -> Address:
    """An address on which the listener answers, for a URL. It is never a wildcard."""
    bound = Address.of(listener.getsockname())
    return Address(outward_hosts(bound)[0], bound.port)
