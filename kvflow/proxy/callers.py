"""Whether a request comes from the OS user who runs the proxy."""

import asyncio
import socket
import struct
import weakref

from aiohttp import web

from ..control.address import Address
from ..control.users import is_own_user, is_same_user

# A browser or a reverse proxy may run as this user, but it sends what a web page or its own client asks for.
_RELAY_HEADERS = ("Origin", "Sec-Fetch-Site", "Forwarded", "Via", "X-Forwarded-For", "X-Real-IP")
_UCRED = struct.Struct("iII")

# By the task that serves the connection, so that the kernel is asked once for each.
_known: weakref.WeakKeyDictionary[asyncio.Task[None], bool] = weakref.WeakKeyDictionary()


def is_from_own_user(request: web.Request) -> bool:
    if any(name in request.headers for name in _RELAY_HEADERS):
        return False
    if request.task not in _known:
        _known[request.task] = _peer_is_own_user(request.get_extra_info("socket"))
    return _known[request.task]


def _peer_is_own_user(sock: socket.socket | None) -> bool:
    if sock is None:
        return False
    try:
        if sock.family == socket.AF_UNIX:
            _, uid, _ = _UCRED.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
            return is_own_user(uid)
        # What reaches an outward address from this host is often a port forwarder, with anyone behind it.
        local = sock.getsockname()
        return Address(*local[:2]).loopback and is_same_user(local, sock.getpeername())
    except OSError:  # The client has left.
        return False
