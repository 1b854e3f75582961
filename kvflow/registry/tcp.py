"""A member's side of kvflow's own registry."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, NoReturn

from .._util.schema import Schema
from ..control.address import Address
from ..control.connection import Connection
from ..control.handshake import fields
from ..errors import PeerLostError, ProtocolError, _error_for
from .channel import PURPOSE, Channel, channel_over
from .session import BEATS_PER_LEASE, Session
from .view import KeptView

_LISTING = Schema("the registry's listing", dict[str, bytes])
_CHANGES = Schema("the registry's news", dict[str, bytes | None])


class TcpBackend:
    def __init__(self, address: Address, secret: bytes, insecure: bool, lease: float) -> None:
        self._address, self._secret, self._insecure, self._lease = address, secret, insecure, lease

    def __str__(self) -> str:
        return f"the registry at tcp://{self._address}"

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Session]:
        async with contextlib.AsyncExitStack() as owned:
            try:
                async with asyncio.timeout(self._lease):
                    connection = owned.enter_context(await Connection.dial(self._address))
                    await connection.introduce(
                        self._secret, [PURPOSE, [self._lease]], insecure=self._insecure
                    )
            except TimeoutError:
                raise PeerLostError("no answer") from None
            except ProtocolError as error:
                raise error._during("it did not answer as a registry") from None
            channel = await owned.enter_async_context(channel_over(connection, self._lease))
            yield _TcpSession(channel, self._lease)


class _TcpSession:
    def __init__(self, channel: Channel, lease: float) -> None:
        self._channel = channel
        self._interval = lease / BEATS_PER_LEASE
        self._views: dict[str, KeptView] = {}
        self._answers: asyncio.Queue[tuple[int, str]] = asyncio.Queue()

    async def run(self) -> NoReturn:
        self._beat()
        try:
            while True:
                self._take(await self._channel.receive())
        finally:
            self._next_beat.cancel()

    async def put(self, key: str, packed: bytes) -> None:
        await self._ask("put", key, packed)

    async def delete(self, key: str) -> None:
        await self._ask("delete", key)

    async def watch(self, view: KeptView) -> None:
        self._views[view.prefix] = view
        await self._ask("watch", view.prefix)

    async def unwatch(self, prefix: str) -> None:
        self._views.pop(prefix, None)
        await self._ask("unwatch", prefix)

    async def leave(self) -> None:
        await self._ask("leave", "")

    def _beat(self) -> None:
        self._channel.send("beat", "", b"")
        self._next_beat = asyncio.get_running_loop().call_later(self._interval, self._beat)

    async def _ask(self, verb: str, key: str, packed: bytes = b"") -> None:
        self._channel.send(verb, key, packed)
        code, text = await self._answers.get()
        if code:
            raise _error_for(code, text)

    def _take(self, message: Any) -> None:
        match fields(message, str, object, object):
            case ["done", int(code), str(text)]:
                self._answers.put_nowait((code, text))
            case ["listing", str(prefix), dict(entries)] if prefix in self._views:
                self._views[prefix].load(_LISTING.check(entries))
            case ["changes", str(prefix), dict(changes)] if prefix in self._views:
                self._views[prefix].update(_CHANGES.check(changes))
