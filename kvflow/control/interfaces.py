"""The IP addresses that this host has."""

import ctypes
import errno
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator

IP = ipaddress.IPv4Address | ipaddress.IPv6Address

# IFF_LOWER_UP is the carrier. IFF_RUNNING follows it up to a second later, too late for a new container.
_IFF_UP, _IFF_LOOPBACK, _IFF_LOWER_UP = 0x1, 0x8, 0x1_0000
# The offset and the size of the IP address in each family's sockaddr.
_IP_IN_SOCKADDR: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}
_CANNOT_ASK = errno.EADDRINUSE, errno.EAGAIN, errno.ENOBUFS, errno.ENOMEM  # No port, or no memory, is left.

_libc = ctypes.CDLL(None, use_errno=True)


class _IfAddrs(ctypes.Structure):
    """The start of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def is_local(ip: str) -> bool:
    """Whether the address is one of this host's. Raises OSError if that cannot be asked."""
    family, *_, where = socket.getaddrinfo(ip, 9, flags=socket.AI_NUMERICHOST)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        try:
            # IPv6 sends to an address of its own from that address. IPv4 must be told to, and then refuses
            # any other address, even where ip_nonlocal_bind allows the bind.
            if family == socket.AF_INET or ipaddress.IPv6Address(ip).ipv4_mapped:
                probe.bind((ip, 0))
            probe.connect(where)  # It picks a route, and sends nothing.
        except OSError as error:
            if error.errno in _CANNOT_ASK:
                raise
            return False
        return bool(probe.getsockname()[0] == where[0])


def interface_hosts(*, ipv6: bool) -> list[str]:
    """One address for each interface that leads off this host. `ipv6` allows one where it has no IPv4."""
    found: dict[bytes, tuple[str, int]] = {}
    for name, flags, ip in sorted(_addresses(), key=lambda entry: entry[2].version):
        usable = ip.version == 4 or (ipv6 and not (ip.is_link_local or ip.is_site_local))
        if usable and flags & _IFF_UP and not flags & _IFF_LOOPBACK:
            found.setdefault(name, (str(ip), flags))
    # One with no carrier, such as an idle container bridge, counts only if there is no other.
    with_carrier = [host for host, flags in found.values() if flags & _IFF_LOWER_UP]
    return with_carrier or [host for host, _ in found.values()]


def _addresses() -> Iterator[tuple[bytes, int, IP]]:
    """Each IP address, after its interface's name and flags. The standard library has no `getifaddrs`."""
    first = ctypes.c_void_p()
    if _libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        at = first.value
        while at:
            entry = _IfAddrs.from_address(at)
            family = int.from_bytes(ctypes.string_at(entry.address, 2), sys.byteorder) if entry.address else 0
            if family in _IP_IN_SOCKADDR:
                offset, size = _IP_IN_SOCKADDR[family]
                ip = ipaddress.ip_address(ctypes.string_at(entry.address + offset, size))
                yield entry.name.partition(b":")[0], entry.flags, ip  # "eth0:1" is an alias on eth0.
            at = entry.next
    finally:
        _libc.freeifaddrs(first)
