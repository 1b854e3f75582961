"""A client's request and the way back to it, whichever server it came through."""

import abc
import asyncio
import socket
from collections.abc import Awaitable, Callable
from typing import Any

# Takes a stream's next bytes. If it gives a future, it wants no more until that is done.
Sink = Callable[[bytes], asyncio.Future[None] | None]

# These describe one connection or one message's framing, so they do not cross the proxy.
HOP_HEADERS = frozenset(
    b"connection content-length keep-alive te trailer transfer-encoding upgrade date expect host "
    b"proxy-authenticate proxy-authorization proxy-connection server".split()
)

_MAX_PAUSE_IN_READING = 60.0


class Downstream(abc.ABC):
    __slots__ = (
        *("connection", "declared_nbytes", "headers", "lines", "method", "path", "query", "sent_nbytes"),
    )

    method: str
    path: str  # Still percent-encoded, and without `prefix`.
    prefix = ""  # What a host application has put in front of the proxy's routes.
    query: str
    headers: dict[bytes, bytes]  # By names in lower case.
    lines: list[tuple[bytes, bytes]]  # The same, with any that are repeated.
    declared_nbytes: int
    sent_nbytes: int
    connection: object  # The same for each request that came on it.

    @abc.abstractmethod
    def extra_info(self, name: str) -> Any:
        """As of an asyncio transport."""

    @abc.abstractmethod
    def take(self) -> bytes | None:
        """What has arrived of the body, decompressed, or None at its end. Raises Failure."""

    @abc.abstractmethod
    def more(self) -> Awaitable[None]:
        """Wait until there may be more to take."""

    @abc.abstractmethod
    def close_afterwards(self) -> None:
        """Have the answer tell the client that its connection takes no further request."""

    @abc.abstractmethod
    def respond(self, status: int, headers: bytes, body: bytes) -> asyncio.Future[None] | None:
        """Send a whole answer. Like the calls below, it gives a future if the client is behind."""

    @abc.abstractmethod
    def begin(self, headers: bytes, chunk: bytes) -> asyncio.Future[None] | None:
        """Start a stream. No chunk may be empty."""

    @abc.abstractmethod
    def write(self, chunk: bytes) -> asyncio.Future[None] | None: ...

    @abc.abstractmethod
    def end(self) -> asyncio.Future[None] | None: ...


def limit_pause_in_reading(sock: socket.socket) -> None:
    """The kernel then drops a client that has stopped reading or vanished, which frees its place."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(_MAX_PAUSE_IN_READING * 1e3))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
