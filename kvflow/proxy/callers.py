"""Whether a request comes from the OS user who runs the proxy."""

import socket
import struct
import weakref

from ..control.address import Address
from ..control.connection import OUT_OF_RESOURCES
from ..control.users import is_own_user, remote_owner
from .failures import out_of_resources
from .http.downstream import Downstream

# These mark a browser or a reverse proxy, which may run as this user but acts for someone else.
_RELAY_HEADERS = frozenset(b"origin sec-fetch-site forwarded via x-forwarded-for x-real-ip".split())
_UCRED = struct.Struct("iII")

# By connection, so that the kernel is asked once for each.
_known: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()


def is_from_own_user(client: Downstream) -> bool:
    if not _RELAY_HEADERS.isdisjoint(client.headers):
        return False
    if client.connection not in _known:
        _known[client.connection] = _peer_is_own_user(client.extra_info("socket"))
    return _known[client.connection]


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
            raise out_of_resources("ask which OS user is calling", error) from error
        return False  # The client has left.
