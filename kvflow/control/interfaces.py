"""The IP addresses that this host has."""

import errno
import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

_SIOCGIFFLAGS, _SIOCGIFADDR = 0x8913, 0x8915
_IFF_UP, _IFF_LOOPBACK, _IFF_RUNNING = 0x1, 0x8, 0x40
_IFREQ = struct.Struct("16sH2x4s16x")  # The name, then the flags or a sockaddr_in.
_GLOBAL_SCOPE = "00"
_CANNOT_ASK = errno.EADDRINUSE, errno.EAGAIN, errno.ENOBUFS, errno.ENOMEM  # No port, or no memory, is left.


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
    hosts = _global_ipv6_hosts() if ipv6 else {}
    up: list[str] = []
    running: list[str] = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            if address := _ask(probe, _SIOCGIFADDR, name)[1]:
                hosts[name] = socket.inet_ntoa(address)
            flags = _ask(probe, _SIOCGIFFLAGS, name)[0]
            if name in hosts and flags & _IFF_UP and not flags & _IFF_LOOPBACK:
                (running if flags & _IFF_RUNNING else up).append(hosts[name])
    # One with no carrier, such as an idle container bridge, counts only if there is no other.
    return running or up


def _ask(probe: socket.socket, request: int, interface: str) -> tuple[int, bytes]:
    try:
        _, flags, address = _IFREQ.unpack(
            fcntl.ioctl(probe, request, _IFREQ.pack(os.fsencode(interface), 0, b""))
        )
    except OSError:  # It has no IPv4 address, or has just been removed.
        return 0, b""
    return flags, address


def _global_ipv6_hosts() -> dict[str, str]:
    rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
    return {
        name: str(ipaddress.IPv6Address(int(address, 16)))
        for address, _, _, scope, _, name in rows
        if scope == _GLOBAL_SCOPE
    }
