"""Where accepted connections wait until they have proved the secret."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from .._util.log import Throttle, log
from .._util.time import deadline
from ..errors import CapacityError, DeadlineError, KVFlowError, PeerLostError
from .connection import Connection
from .handshake import fields

MAX_INTRODUCTION = 10
_MAX_STRANGERS = 512


class Acceptor:
    """`attend(connection, purpose, details)` takes each one on, or raises the error that it is to get.

    Strangers have `timeout` seconds. When there are more than `room` of them, the oldest is dropped.
    """

    def __init__(
        self,
        secret: bytes,
        attend: Callable[[Connection, str, list[Any]], Awaitable[None]],
        *,
        insecure: bool,
        timeout: float = MAX_INTRODUCTION,
        room: int = _MAX_STRANGERS,
        refused: Callable[[KVFlowError], None] = lambda _: None,
    ) -> None:
        self._secret = secret
        self._insecure = insecure
        self._attend = attend
        self._timeout = timeout
        self._room = room
        self._refused = refused
        self._warnings = Throttle(logging.WARNING)
        self._tasks: set[asyncio.Task[None]] = set()
        self._strangers: dict[Connection, asyncio.Task[None]] = {}  # Oldest first.

    def accept(self, connection: Connection) -> None:
        if len(self._strangers) >= self._room:
            self._strangers.pop(next(iter(self._strangers))).cancel()
        task = self._strangers[connection] = asyncio.create_task(
            self._admit(connection), name="kvflow-acceptor"
        )
        self._tasks.add(task)
        # Not in the task itself, which may be cancelled before it starts.
        task.add_done_callback(lambda _: self._dismiss(connection, task))

    def close(self) -> None:
        """Drop every connection, attended or not."""
        self._tasks -= {task for task in self._tasks if task.get_loop().is_closed()}  # They cannot be woken.
        for task in self._tasks:
            task.cancel()

    async def closed(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _dismiss(self, connection: Connection, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._strangers.pop(connection, None)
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
                request = await connection.admit(self._secret, insecure=self._insecure)
            purpose, details = fields(request, str, object)
            self._strangers.pop(connection, None)
            await self._attend(connection, purpose, details)
        except KVFlowError as error:
            self._report(whom, error)
            # The dialer has its own deadline, and tries again after a plain close.
            if not isinstance(error, TimeoutError):
                connection.refuse(error)
        except MemoryError:
            connection.refuse(CapacityError("it ran out of memory"))
