"""A listening port."""

import asyncio
import errno
import functools
import socket
from collections.abc import Callable
from typing import Self

from ..errors import InvalidArgumentError
from .address import Address, reachable_address, resolve
from .connection import OUT_OF_RESOURCES, Connection, adopt, avoid_pacing, out_of_resources

_PAUSE_WHEN_EXHAUSTED = 0.05


class Listener:
    def __init__(self, sock: socket.socket, accepted: Callable[[Connection], None]) -> None:
        self._socket = sock
        self._accepted = accepted
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self.bound = Address.of(sock.getsockname())
        self._watch()

    @functools.cached_property
    def address(self) -> Address:
        return reachable_address(self._socket)

    @classmethod
    async def open(cls, address: Address, accepted: Callable[[Connection], None], *, guarded: bool) -> Self:
        """`guarded` allows listening beyond loopback: there is a secret, or `insecure` is set."""
        try:
            # IPv4 first: a name such as localhost often lists ::1 where IPv6 is switched off.
            family, where = min(await resolve(address), key=lambda found: found[0] != socket.AF_INET)
            loopback = Address(*where[:2]).loopback
            if not guarded and not loopback:
                raise InvalidArgumentError(
                    f"listening on {address} with no secret would open this process's memory to the network; "
                    "set secret= or KVFLOW_SECRET, or else insecure=True or KVFLOW_INSECURE=1"
                )
            if guarded and loopback and address.own_name:
                # The other hosts know that name by an outward address.
                where = "0.0.0.0" if family == socket.AF_INET else "::", address.port
            both = family == socket.AF_INET6 and Address(*where[:2]).wildcard
            sock = socket.create_server(where, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
        except OSError as error:
            if error.errno in OUT_OF_RESOURCES:
                raise out_of_resources(error) from error
            reason = "the port is already in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise InvalidArgumentError(f"cannot listen on {address}: {reason}") from error
        avoid_pacing(sock)  # Its connections inherit that.
        return cls(adopt(sock), accepted)

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _watch(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = self._socket.accept()
        except OSError as error:
            if error.errno in OUT_OF_RESOURCES:
                # The connection stays in the backlog, so the socket stays readable and the loop would spin.
                self._loop.remove_reader(self._socket.fileno())
                self._pause = self._loop.call_later(_PAUSE_WHEN_EXHAUSTED, self._watch)
            return
        self._accepted(Connection(sock))
