"""Calls in both directions between the leader and another process."""

import asyncio
import contextlib
import itertools
import pickle
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Self

from ..._util.log import log
from ..._util.tasks import Tasks
from ..failures import RETRY_SOON, Failure, ProxyError, internal_error

Procedures = Mapping[str, Callable[..., Awaitable[Any]]]

_LENGTH_NBYTES = 8


def process_lost() -> ProxyError:
    return ProxyError(503, "process_lost", "one of the proxy's processes has died", headers=RETRY_SOON)


class Channel:
    """Only these two processes hold the socket's ends, so each can unpickle what the other sends."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}

    @classmethod
    async def open(cls, sock: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=sock))

    async def call(self, name: str, *args: object) -> Any:
        """Raises Failure."""
        if self._writer.is_closing():
            raise process_lost()
        number = next(self._numbers)
        self._pending[number] = asyncio.get_running_loop().create_future()
        try:
            self._send(number, name, args)
            return await self._pending[number]
        finally:
            del self._pending[number]

    async def serve(self, procedures: Procedures) -> None:
        """Until either end closes."""
        tasks = Tasks("kvflow-proxy")
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    nbytes = int.from_bytes(await self._reader.readexactly(_LENGTH_NBYTES))
                    number, name, value = pickle.loads(await self._reader.readexactly(nbytes))
                    if name:
                        tasks.start(self._answer(number, procedures[name], value))
                    elif (caller := self._pending.get(number)) and not caller.done():
                        (caller.set_exception if isinstance(value, Failure) else caller.set_result)(value)
        finally:
            self.close()
            for caller in self._pending.values():
                if not caller.done():
                    caller.set_exception(process_lost())
            tasks.cancel()
            await tasks.wait()

    def close(self) -> None:
        self._writer.transport.abort()

    async def _answer(self, number: int, procedure: Callable[..., Awaitable[Any]], args: Any) -> None:
        try:
            result = await procedure(*args)
        except Failure as failure:
            result, failure.culprit = failure, None
        except Exception:
            log.exception("a call from another of the proxy's processes failed")
            result = internal_error()
        self._send(number, "", result)

    def _send(self, number: int, name: str, value: object) -> None:
        if not self._writer.is_closing():
            message = pickle.dumps((number, name, value))
            self._writer.write(len(message).to_bytes(_LENGTH_NBYTES) + message)
