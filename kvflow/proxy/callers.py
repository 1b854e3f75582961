"""Whether a request comes from the OS user who runs the proxy."""

import asyncio
import socket
import struct
import weakref

from aiohttp import web

from ..control.address import Address
from ..control.connection import OUT_OF_RESOURCES
from ..control.users import is_own_user, remote_owner
from .failures import RETRY_SOON, ProxyError

# These mark a browser or a reverse proxy, which may run as this user but acts for someone else.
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
        # A local caller of a non-loopback address is often a port forwarder, with anyone behind it.
        local = sock.getsockname()
        owner = remote_owner(local, sock.getpeername()) if Address.of(local).loopback else None
        return owner is not None and owner.is_this_user()
    except OSError as error:
        if error.errno in OUT_OF_RESOURCES:
            message = f"the proxy cannot ask which OS user is calling: {error.strerror}"
            raise ProxyError(503, "out_of_resources", message, headers=RETRY_SOON) from error
        return False  # The client has left.
