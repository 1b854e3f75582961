"""Dials other engines and admits those that dial this one."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from .._util.keyed_locks import KeyedLocks
from .._util.tasks import Tasks
from .._util.time import deadline
from ..control.acceptor import AUTH_TIMEOUT, Acceptor
from ..control.address import Address
from ..control.attempts import Attempts
from ..control.connection import LOOPBACK_ADVICE, Connection
from ..control.listener import Listener
from ..errors import ClosedError, InvalidArgumentError, KVFlowError, PeerLostError
from ..metrics import MetricSet, cause_of
from ..registry.routes import route_if_any, route_to_registry
from .directory import Directory
from .links import Links
from .negotiation import HELLO, LANE_REQUEST, Hello
from .peer import Peer
from .publishing import published_address
from .settings import Settings

T = TypeVar("T")


class ConnectionManager:
    def __init__(self, links: Links, settings: Settings, metric_set: MetricSet) -> None:
        self._links = links
        self.linked = links.to
        self._metric_set = metric_set
        self._settings = settings
        self._listener: Listener | None = None
        self.address: str | None = None
        self._dials = KeyedLocks()
        self._handshakes = Tasks("kvflow-handshake")
        self._acceptor = Acceptor(
            settings.trust,
            self._admit,
            timeout=min(settings.liveness, AUTH_TIMEOUT),
            refused=lambda error: metric_set.count("connections_refused", cause_of(error)),
        )
        self._closed = False

    def endpoint(self) -> str:
        return f"{self._settings.incarnation}@{self.address or ''}"

    async def listen(self, address: Address, timeout: float, advertise: Address | None = None) -> None:
        """`advertise` takes the place of the engine's own, for this listener."""
        advertise = advertise or self._settings.advertise
        self._check_not_listening()
        find_route = route_if_any if self._settings.registry_optional else route_to_registry
        route = await find_route(self._settings.registry, timeout)
        async with deadline(timeout, lambda: f"resolving {address}"):
            listener = await self.open_listener(address)
        try:
            self._check_not_listening()
            self.address = str(published_address(address, listener.bound, advertise, route))
        except BaseException:
            listener.close()
            raise
        self._listener = listener

    async def open_listener(self, address: Address) -> Listener:
        return await Listener.open(
            address, self._acceptor.accept, guarded=self._settings.trust.serves_other_hosts
        )

    @property
    def bound_address(self) -> Address | None:
        return self._listener.bound if self._listener else None

    def stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = self.address = None
            self._links.announce_move()

    async def link(self, address: Address, timeout: float) -> Peer:
        if address.port == 0:
            raise InvalidArgumentError(
                f"cannot link to {address}: port 0 is for listening; use engine.address"
            )
        return self._links.at(str(address)) or await self._until_closed(self._keep_dialing(address, timeout))

    async def link_once(self, address: Address) -> Peer:
        return await self._until_closed(self._dial(address))

    async def link_by_name(self, name: str, directory: Directory, timeout: float) -> Peer:
        if name == self._settings.name:
            raise InvalidArgumentError("an engine cannot link to itself; use copy_blocks")
        listing = directory.find(name)
        peer = self.linked(listing.incarnation) if listing else None
        return peer or await self._until_closed(self._follow(name, directory, timeout))

    async def reach(self, address: Address | None, incarnation: str, whom: str = "its issuer") -> Peer:
        """Link to one particular run of an engine. It dials once: a run that is gone does not come back."""
        if incarnation == self._settings.incarnation:
            return self.linked(incarnation) or self._links.to_self()
        if address is None:
            raise PeerLostError(f"{whom} is not linked to this engine, and was not listening")
        try:
            return await self._until_closed(self._dial(address, incarnation))
        except KVFlowError as error:
            raise error._during(f"linking to {whom} at {address}") from error.__cause__

    async def introduce(self, control: Connection) -> Hello:
        """Prove the secret to the engine that was dialed, and hear who it is."""
        request = ["link", self._links.negotiator.hello]
        hello: Hello = HELLO.check(await control.introduce(self._settings.trust, request))
        return hello

    async def close(self) -> None:
        self._closed = True
        self._acceptor.close()
        self._handshakes.cancel()
        await self._acceptor.closed()
        await self._handshakes.wait()

    def _check_not_listening(self) -> None:
        if self._closed:
            raise ClosedError("the engine is closed")
        if self._listener:
            raise InvalidArgumentError(
                f"the engine already listens on {self.address}; stop_listening() first"
            )

    async def _until_closed(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await self._handshakes.start(work)
        except KVFlowError as error:
            self._metric_set.count("link_failures", cause_of(error))
            raise
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self._closed and caller and not caller.cancelling():
                raise ClosedError("the engine was closed while it was linking") from None
            raise

    async def _keep_dialing(self, address: Address, timeout: float) -> Peer:
        attempts = Attempts(f"linking to {address}")
        async with deadline(timeout, attempts.describe):
            return await attempts.repeat(self._dial, address)

    async def _follow(self, name: str, directory: Directory, timeout: float) -> Peer:
        def doing() -> str:
            return attempts.describe() if listing else f"linking to {name!r} (not listed in {directory})"

        async with deadline(timeout, doing):
            while True:
                async with directory.following(name) as listing:
                    if listing is None:
                        await asyncio.Event().wait()
                    else:
                        attempts = Attempts(f"linking to {name!r} at {listing.address}")
                        return await attempts.repeat(self._dial, listing.address, listing.incarnation)

    async def _dial(self, address: Address, incarnation: str | None = None) -> Peer:
        """Link to that run of an engine, or with none to whichever listens there."""
        async with self._dials[address]:
            if peer := self._links.at(str(address)) if incarnation is None else self.linked(incarnation):
                return peer
            with await Connection.dial(address) as control:
                theirs = await self.introduce(control)
                if incarnation not in (None, theirs["incarnation"]):
                    raise PeerLostError(
                        f"it has been replaced; another engine, {theirs['name']!r}, listens there"
                        + (f" ({LOOPBACK_ADVICE})" if address.loopback else "")
                    )
                return await self._links.meet(control, theirs, str(address))

    async def _admit(self, connection: Connection, purpose: str, details: object) -> None:
        if purpose == "lane":
            return self._links.negotiator.join(connection, LANE_REQUEST.check(details))
        theirs = HELLO.check(details)
        connection.reply(self._links.negotiator.hello)
        async with deadline(max(self._settings.liveness, AUTH_TIMEOUT), lambda: "negotiating"):
            await self._links.meet(connection, theirs, None)
