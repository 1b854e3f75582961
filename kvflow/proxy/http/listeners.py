"""The sockets on which a proxy's processes listen."""

import contextlib
import errno
import os
import socket

from ...control.address import Address, resolve
from ...errors import InvalidArgumentError
from .downstream import limit_pause_in_reading
from .server import BACKLOG


async def listen(address: Address, processes: int, stack: contextlib.ExitStack) -> list[list[socket.socket]]:
    """For each process, a socket for each IP address of the host's. Closing `stack` closes them."""
    sockets: list[list[socket.socket]] = []
    try:
        found = list(dict.fromkeys(await resolve(address)))
        if address.wildcard and found[0][0] == socket.AF_INET6:  # Every address, as for an engine.
            found.insert(0, (socket.AF_INET, ("0.0.0.0", address.port)))
        if not address.loopback and all(Address.of(where).loopback for _, where in found):
            raise InvalidArgumentError(
                f"{address.host} stands for loopback here, so no other host could reach the proxy; "
                "listen on an address of its network, or on localhost"
            )
        for family, (host, _, *scope) in found:
            try:
                # Alone at first. With SO_REUSEPORT it would share a port that another proxy has.
                first = socket.create_server((host, address.port, *scope), family=family, backlog=BACKLOG)
            except OSError as error:
                # `::` and a name such as localhost stand for IPv6 too, also where the machine has none.
                if len(found) == 1 or family != socket.AF_INET6 or error.errno == errno.EADDRINUSE:
                    raise
                continue
            stack.enter_context(first)
            address = address._replace(port=first.getsockname()[1])
            first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, processes > 1)
            sockets.append([first])
            for _ in range(1, processes):
                twin = socket.create_server(
                    first.getsockname(), family=family, backlog=BACKLOG, reuse_port=True
                )
                sockets[-1].append(stack.enter_context(twin))
            for sock in sockets[-1]:
                limit_pause_in_reading(sock)  # Its connections inherit that.
        if not sockets:
            raise OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise InvalidArgumentError(f"cannot listen on {address}: {cause}") from error
    return [list(each) for each in zip(*sockets, strict=True)]
