"""Authenticates the connections that a listener accepts."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from .._util.log import Throttle, log
from .._util.schema import Schema
from .._util.tasks import Tasks
from .._util.time import deadline
from ..errors import DeadlineError, KVFlowError, PeerLostError
from .connection import Connection
from .trust import Trust

AUTH_TIMEOUT = 10
_MAX_PENDING = 512
_REQUEST = Schema("the other end's request", tuple[str, Any])


class Acceptor:
    """`serve(connection, purpose, details)` gets each one that proves the secret. It checks the details.

    An error that it raises is sent to the dialer, and the connection is closed when it returns. A dialer has
    `timeout` seconds to authenticate. When more than `max_pending` are doing so, the oldest is dropped.
    """

    def __init__(
        self,
        trust: Trust,
        serve: Callable[[Connection, str, Any], Awaitable[None]],
        *,
        timeout: float = AUTH_TIMEOUT,
        max_pending: int = _MAX_PENDING,
        refused: Callable[[KVFlowError], None] = lambda _: None,
    ) -> None:
        self._trust = trust
        self._serve = serve
        self._timeout = timeout
        self._max_pending = max_pending
        self._refused = refused
        self._warnings = Throttle(logging.WARNING)
        self._tasks = Tasks("kvflow-acceptor")
        self._pending: dict[Connection, asyncio.Task[None]] = {}  # Oldest first.

    def accept(self, connection: Connection) -> None:
        if len(self._pending) >= self._max_pending:
            self._pending.pop(next(iter(self._pending))).cancel()
        task = self._pending[connection] = self._tasks.start(self._admit(connection))
        # Not in the task itself, which may be cancelled before it starts.
        task.add_done_callback(lambda _: self._drop(connection))

    def close(self) -> None:
        """Drop every connection, including those that are being served."""
        self._tasks.cancel()

    async def closed(self) -> None:
        await self._tasks.wait()

    def _drop(self, connection: Connection) -> None:
        self._pending.pop(connection, None)
        connection.close()

    def _report(self, whom: str, error: KVFlowError) -> None:
        self._refused(error)
        # Port checks connect and leave, and so do dialers that have given up.
        report = log.debug if type(error) in (PeerLostError, DeadlineError) else self._warnings.log
        report("refused a connection from %s: %s", whom, error)

    async def _admit(self, connection: Connection) -> None:
        whom = "an unknown address"
        with contextlib.suppress(PeerLostError):
            whom = str(connection.far_end)
        try:
            async with deadline(self._timeout, lambda: "authenticating"):
                request = await connection.admit(self._trust)
            purpose, details = _REQUEST.check(request)
            self._pending.pop(connection, None)
            await self._serve(connection, purpose, details)
        except KVFlowError as error:
            self._report(whom, error)
            # The dialer has its own deadline, and tries again after a plain close.
            if not isinstance(error, TimeoutError):
                connection.refuse(error)
