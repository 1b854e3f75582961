"""Rank 0's port, where dialers prove the secret and say which rank they are."""

import asyncio
import logging
from collections.abc import Callable

from .._time import deadline
from ..control.address import Address
from ..control.connection import Connection
from ..control.handshake import fields
from ..control.listener import Listener
from ..errors import DeadlineError, KVFlowError, ProtocolError
from .messages import MOST_RANKS, PURPOSE

log = logging.getLogger("kvflow")

_LONGEST_INTRODUCTION = 10


class Door:
    """`seat(connection, rank, size)` takes a rank in, or raises the error that the rank is to get."""

    def __init__(self, secret: bytes, seat: Callable[[Connection, int, int], None]) -> None:
        self._secret = secret
        self._seat = seat
        self._listener: Listener | None = None
        self._strangers: dict[Connection, asyncio.Task[None]] = {}  # Oldest first.

    async def open(self, address: Address, *, guarded: bool) -> None:
        self._listener = await Listener.open(address, self._accepted, guarded=guarded)

    def close(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None
        for task in self._strangers.values():
            task.cancel()

    async def closed(self) -> None:
        if self._strangers:
            await asyncio.wait(self._strangers.values())

    def _accepted(self, connection: Connection) -> None:
        if len(self._strangers) >= MOST_RANKS:
            self._strangers.pop(next(iter(self._strangers))).cancel()
        task = self._strangers[connection] = asyncio.create_task(self._admit(connection), name="kvflow-door")
        # Not in the task itself, which may be cancelled before it starts.
        task.add_done_callback(lambda _: self._dismiss(connection))

    def _dismiss(self, connection: Connection) -> None:
        self._strangers.pop(connection, None)
        connection.close()

    async def _admit(self, connection: Connection) -> None:
        try:
            async with deadline(_LONGEST_INTRODUCTION, lambda: "authenticating"):
                purpose, details = fields(await connection.admit(self._secret), str, object)
            if purpose != PURPOSE:
                raise ProtocolError("this address belongs to a kvflow group")
            self._seat(connection, *fields(details, int, int))
        except DeadlineError:
            pass  # After a plain close, a rank that was only slow dials again.
        except KVFlowError as error:
            log.debug("a group turned a connection away: %r", str(error))
            connection.refuse(error)
