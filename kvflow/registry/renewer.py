"""Renews a lease from a native thread, which needs neither the event loop nor the GIL."""

import asyncio
from collections.abc import Callable

from .._native import Heartbeat, Tls
from .session import BEATS_PER_LEASE

# A loop that has stopped for good cannot say so. Its member is unlisted when these have been used up.
_LEASES_AHEAD = 100


class Renewer:
    """Keeps the thread supplied with messages from `beat`. For etcd over TLS, no two are alike.

    The thread has a duplicate of `socket`, and is its only writer: other messages go through `send`.
    With `tls` it seals them all.
    """

    def __init__(
        self,
        socket: int,
        lease: float,
        beat: Callable[[], bytes],
        *,
        tls: Tls | None = None,
        discard_replies: bool = False,
    ) -> None:
        self._lease, self._beat = lease, beat
        self._heartbeat = Heartbeat(socket, tls, lease / BEATS_PER_LEASE, discard_replies)
        self._refill()

    @property
    def broken(self) -> bool:
        return self._heartbeat.broken

    def send(self, message: bytes) -> None:
        self._heartbeat.send(message)

    def close(self) -> None:
        self._next_refill.cancel()
        self._heartbeat.close()

    def _refill(self) -> None:
        self._next_refill = asyncio.get_running_loop().call_later(self._lease, self._refill)
        for _ in range(_LEASES_AHEAD * BEATS_PER_LEASE - self._heartbeat.queued):
            self._heartbeat.queue(self._beat())
