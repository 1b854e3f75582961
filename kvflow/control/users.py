"""Which OS user is at the other end of a TCP connection within this host. TCP has no SO_PEERCRED."""

import contextlib
import errno
import functools
import os
import socket
import struct
from pathlib import Path
from typing import Any, NamedTuple

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY_STATE, _NO_COOKIE = 0xFFFF_FFFF, b"\xff" * 8
# An nlmsghdr, then an inet_diag_req_v2 or an inet_diag_msg. Ports are big-endian.
_REQUEST = struct.Struct("=IHH8x BB2xI 2s2s16s16sI8s")
_REPLY = struct.Struct("=16x 4x 2x2s44x 12xII")
_ALL_UIDS = 0xFFFF_FFFF
_V4_MAPPED = bytes(10) + b"\xff\xff"
_CANNOT_INSPECT = PermissionError, FileNotFoundError, ProcessLookupError


class _End(NamedTuple):
    ip: bytes
    port: bytes
    interface: int

    @classmethod
    def of(cls, name: tuple[Any, ...]) -> "_End":
        ip = socket.inet_pton(socket.AF_INET6 if ":" in name[0] else socket.AF_INET, name[0].split("%")[0])
        # The kernel files a connection between v4-mapped addresses under IPv4.
        return cls(ip.removeprefix(_V4_MAPPED), name[1].to_bytes(2, "big"), name[3] if len(name) > 2 else 0)


class Owner(NamedTuple):
    """The OS user that holds a socket, and the socket's inode."""

    uid: int
    inode: int

    def is_this_user(self) -> bool:
        # In a container, every user outside it shows as "nobody". If this process is "nobody" too, the socket
        # is ours only if a process that we may inspect holds it.
        return is_own_user(self.uid) or (self.uid == os.geteuid() and _is_open_in_visible_process(self.inode))


def remote_owner(local: tuple[Any, ...], remote: tuple[Any, ...]) -> Owner | None:
    """Who holds the other end. Raises OSError if the kernel cannot be asked.

    The arguments are the socket's `getsockname()` and `getpeername()`.
    It is None if that end is on another host, has been closed or has not been accepted yet.
    """
    near, far = _End.of(local), _End.of(remote)
    try:
        found = _ask_netlink(far, near)
        # A kernel without tcp_diag also answers "no such socket", but of this end too.
        if not found and not _ask_netlink(near, far):
            raise OSError(errno.ENOSYS, "no tcp_diag")
    except OSError:
        found = _search_procfs(far, near)
    # A socket that no process holds has no inode, and may be reported as root's.
    return found if found and found.inode else None


def is_own_user(uid: int) -> bool:
    if uid != os.geteuid():
        return False
    if uid != _overflow_uid():
        return True
    mapped = Path("/proc/self/uid_map")  # A kernel without user namespaces has none.
    return not mapped.exists() or sum(map(int, mapped.read_text().split()[2::3])) == _ALL_UIDS


def _is_open_in_visible_process(inode: int) -> bool:
    """Whether a process that this one may inspect has the socket open."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(*_CANNOT_INSPECT):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(*_CANNOT_INSPECT):
                    if os.readlink(f"/proc/{pid}/fd/{fd}") == f"socket:[{inode}]":
                        return True
    return False


@functools.cache
def _overflow_uid() -> int:
    """The one uid under which a user namespace reports every user that it does not map."""
    try:
        return int(Path("/proc/sys/kernel/overflowuid").read_text())
    except FileNotFoundError:
        return 65534


def _ask_netlink(own: _End, other: _End) -> Owner | None:
    """The owner of the socket at `own` that is connected to `other`."""
    family = socket.AF_INET if len(own.ip) == 4 else socket.AF_INET6
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, family, socket.IPPROTO_TCP, _ANY_STATE
    request = _REQUEST.pack(*header, own.port, other.port, own.ip, other.ip, own.interface, _NO_COOKIE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.sendto(request, (0, 0))
        reply, (sender, _) = kernel.recvfrom(1024, socket.MSG_DONTWAIT)  # It answers within the send.
    if sender != 0 or struct.unpack_from("=4xH", reply)[0] != _SOCK_DIAG_BY_FAMILY:
        return None
    port, uid, inode = _REPLY.unpack_from(reply)
    # With no such connection, the kernel describes a listener on that port, whose other port is 0.
    return Owner(uid, inode) if port == other.port else None


def _search_procfs(own: _End, other: _End) -> Owner | None:
    """The same, for sandboxes that have no sock_diag. It is slower, since it reads every socket's row."""
    tables = {"tcp": b"", "tcp6": _V4_MAPPED} if len(own.ip) == 4 else {"tcp6": b""}
    for name, prefix in tables.items():
        if not (table := Path("/proc/net", name)).exists():
            continue
        wanted = " ".join(_as_in_procfs(prefix + end.ip, end.port) for end in (own, other))
        with table.open() as rows:
            if row := next((row.split() for row in rows if wanted in row), None):
                return Owner(int(row[7]), int(row[9]))
    return None


def _as_in_procfs(ip: bytes, port: bytes) -> str:
    return "".join(f"{word:08X}" for word in memoryview(ip).cast("I")) + f":{port.hex().upper()}"
