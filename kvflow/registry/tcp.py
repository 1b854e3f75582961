"""A member's side of kvflow's own registry."""

import asyncio
from typing import NoReturn

import msgpack

from ..control.address import Address
from ..control.connection import Connection
from ..control.stream import MessageStream
from ..control.trust import Trust
from ..errors import PeerLostError, ProtocolError, _error_for
from .messages import CHANGES, LISTING, MAX_UNREAD_NBYTES, NOTICE, PURPOSE, Notice
from .renewer import Renewer
from .session import Session
from .view import CachedView

_BEAT: bytes = msgpack.packb(("beat", "", b""))


async def connect(address: Address, trust: Trust, lease: float) -> Session:
    try:
        async with asyncio.timeout(lease):
            with await Connection.dial(address) as connection:
                await connection.introduce(trust, [PURPOSE, {"lease": lease}])
                return _TcpSession(connection, lease)
    except TimeoutError:
        raise PeerLostError("no answer") from None
    except ProtocolError as error:
        raise error._during("it did not answer as a registry") from error.__cause__


class _TcpSession:
    resumed = False  # Entries end with their connection.

    def __init__(self, connection: Connection, lease: float) -> None:
        self._renewer = Renewer(connection.fileno(), lease, lambda: _BEAT, tls=connection.tls)
        self.stream = MessageStream(
            connection, NOTICE, self._received, max_nbytes=MAX_UNREAD_NBYTES, max_silence=lease
        )
        self._views: dict[str, CachedView] = {}
        self._answers: asyncio.Queue[tuple[int, str]] = asyncio.Queue()

    async def run(self) -> NoReturn:
        raise await self.stream.wait_closed()

    async def put(self, key: str, packed: bytes) -> None:
        await self._ask("put", key, packed)

    async def delete(self, key: str) -> None:
        await self._ask("delete", key)

    async def watch(self, view: CachedView) -> None:
        self._views[view.prefix] = view
        await self._ask("watch", view.prefix)

    async def unwatch(self, prefix: str) -> None:
        self._views.pop(prefix, None)
        await self._ask("unwatch", prefix)

    async def leave(self) -> None:
        await self._ask("leave", "")

    async def aclose(self) -> None:
        self._renewer.close()
        await self.stream.aclose()

    async def _ask(self, verb: str, key: str, packed: bytes = b"") -> None:
        self._renewer.send(msgpack.packb((verb, key, packed)))
        code, text = await self._answers.get()
        if code:
            raise _error_for(code, text)

    def _received(self, notices: list[Notice]) -> None:
        for notice in notices:
            match notice:
                case ("done", int(code), text):
                    self._answers.put_nowait((code, str(text)))
                case ("listing", str(prefix), entries) if prefix in self._views:
                    self._views[prefix].load(LISTING.check(entries))
                case ("changes", str(prefix), changes) if prefix in self._views:
                    self._views[prefix].update(CHANGES.check(changes))
