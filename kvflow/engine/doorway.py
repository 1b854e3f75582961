"""Dials other engines and admits those that dial this one."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple

from .._time import deadline
from ..control.address import Address
from ..control.connection import Connection
from ..control.handshake import fields
from ..control.listener import Listener
from ..errors import ClosedError, InvalidArgumentError, KVFlowError, PeerLostError, ProtocolError
from .directory import Directory
from .keyed_locks import KeyedLocks
from .links import Links
from .negotiation import Hello
from .peer import Peer
from .settings import Settings

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
log = logging.getLogger("kvflow")

_FIRST_RETRY, _LONGEST_RETRY = 0.01, 0.5
_LONGEST_INTRODUCTION = 10
_MOST_STRANGERS = 512


class _Attempts:
    """Dials until there is an answer, and remembers why the last dial failed."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._cause = "no answer"

    def describe(self) -> str:
        return f"linking to {self._target} ({self._cause})"

    async def repeat(self, dial: Callable[[*Ts], Awaitable[Peer]], *args: *Ts) -> Peer:
        pause = _FIRST_RETRY
        while True:
            try:
                return await dial(*args)
            except KVFlowError as error:
                if not isinstance(error, PeerLostError) or isinstance(error, ProtocolError):
                    raise error._during(f"linking to {self._target}") from error.__cause__
                self._cause = str(error)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY)


class Doorway:
    def __init__(self, links: Links, settings: Settings) -> None:
        self._links = links
        self._settings = settings
        self._listener: Listener | None = None
        self._dials = KeyedLocks()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._strangers: dict[Connection, asyncio.Task[None]] = {}  # Oldest first.
        self._closed = False

    @property
    def address(self) -> str | None:
        if self._listener is None:
            return None
        bound, advertised = self._listener.address, self._settings.advertise
        return str(Address(advertised.host, advertised.port or bound.port) if advertised else bound)

    async def listen(self, address: Address, timeout: float) -> None:
        guarded = bool(self._settings.secret) or self._settings.insecure
        self._check_not_listening()
        async with deadline(timeout, lambda: f"resolving {address}"):
            listener = await Listener.open(address, self._accepted, guarded=guarded)
        try:
            self._check_not_listening()
        except KVFlowError:
            listener.close()
            raise
        self._listener = listener

    def stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None
            self._links.announce_move()

    async def link(self, address: Address, timeout: float) -> Peer:
        if address.port == 0:
            raise InvalidArgumentError(
                f"cannot link to {address}: port 0 is for listening; use engine.address"
            )
        return self._links.at(str(address)) or await self._until_closed(self._keep_dialing(address, timeout))

    async def link_by_name(self, name: str, directory: Directory, timeout: float) -> Peer:
        if name == self._settings.name:
            raise InvalidArgumentError("an engine cannot link to itself; use copy_blocks")
        listing = directory.find(name)
        peer = self.linked(listing.incarnation) if listing else None
        return peer or await self._until_closed(self._follow(name, directory, timeout))

    def is_own(self, incarnation: str) -> bool:
        return incarnation == self._settings.incarnation

    def linked(self, incarnation: str) -> Peer | None:
        return self._links.to(incarnation)

    async def reach(self, address: Address | None, incarnation: str) -> Peer:
        """Link to one particular run of an engine. It dials once: a run that is gone does not come back."""
        if self.is_own(incarnation):
            return self.linked(incarnation) or self._links.to_self()
        if address is None:
            raise PeerLostError("its issuer is not linked to this engine, and was not listening")
        try:
            return await self._until_closed(self._dial_once(address, incarnation))
        except KVFlowError as error:
            raise error._during(f"linking to its issuer at {address}") from error.__cause__

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _check_not_listening(self) -> None:
        if self._closed:
            raise ClosedError("the engine is closed")
        if self._listener:
            raise InvalidArgumentError(
                f"the engine already listens on {self.address}; stop_listening() first"
            )

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work, name="kvflow-handshake")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _until_closed(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await self._spawn(work)
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self._closed and caller and not caller.cancelling():
                raise ClosedError("the engine was closed while it was linking") from None
            raise

    async def _keep_dialing(self, address: Address, timeout: float) -> Peer:
        attempts = _Attempts(str(address))
        async with deadline(timeout, attempts.describe):
            return await attempts.repeat(self._dial_any, address)

    async def _follow(self, name: str, directory: Directory, timeout: float) -> Peer:
        def doing() -> str:
            return attempts.describe() if listing else f"linking to {name!r} (not listed in {directory})"

        async with deadline(timeout, doing):
            while True:
                async with directory.following(name) as listing:
                    if listing is None:
                        await asyncio.Event().wait()
                    else:
                        attempts = _Attempts(f"{name!r} at {listing.address}")
                        return await attempts.repeat(self._dial_once, listing.address, listing.incarnation)

    async def _dial_any(self, address: Address) -> Peer:
        async with self._dials[address]:
            return self._links.at(str(address)) or await self._dial(address)

    async def _dial_once(self, address: Address, incarnation: str) -> Peer:
        async with self._dials[address]:
            return self.linked(incarnation) or await self._dial(address, incarnation)

    async def _dial(self, address: Address, incarnation: str | None = None) -> Peer:
        with await Connection.dial(address) as control:
            theirs = Hello.parse(
                await control.introduce(self._settings.secret, ["link", self._links.negotiator.hello])
            )
            if incarnation not in (None, theirs.incarnation):
                raise PeerLostError(f"it has been replaced; another engine, {theirs.name!r}, listens there")
            return await self._links.meet(control, theirs, str(address))

    def _accepted(self, connection: Connection) -> None:
        if len(self._strangers) >= _MOST_STRANGERS:
            self._strangers.pop(next(iter(self._strangers))).cancel()
        task = self._strangers[connection] = self._spawn(self._admit(connection))
        # Not in the task itself, which may be cancelled before it starts.
        task.add_done_callback(lambda _: self._dismiss(connection))

    def _dismiss(self, connection: Connection) -> None:
        self._strangers.pop(connection, None)
        connection.close()

    async def _admit(self, connection: Connection) -> None:
        settings = self._settings
        try:
            async with deadline(min(settings.liveness, _LONGEST_INTRODUCTION), lambda: "authenticating"):
                purpose, details = fields(await connection.admit(settings.secret), str, list)
            self._strangers.pop(connection, None)
            if purpose == "lane":
                return self._links.negotiator.join(connection, *fields(details, bytes, int))
            theirs = Hello.parse(details)
            connection.reply(self._links.negotiator.hello)
            async with deadline(max(settings.liveness, _LONGEST_INTRODUCTION), lambda: "negotiating"):
                await self._links.meet(connection, theirs, None)
        except KVFlowError as error:
            log.debug("turned a connection away: %r", str(error))
            # The dialer has its own deadline, and tries again after a plain close.
            if not isinstance(error, TimeoutError):
                connection.refuse(error)
