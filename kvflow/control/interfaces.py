"""The IP addresses that this host has."""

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


def is_local(ip: str) -> bool:
    """Whether the address is one of this host's."""
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((ip, 0))
            # This sends nothing, and fails where only ip_nonlocal_bind allowed the bind.
            probe.connect((ip, 9))
        except OSError:
            return False
    return True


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
