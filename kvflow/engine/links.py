"""The links that an engine has: exactly one for each run of another engine."""

import contextlib
import weakref
from dataclasses import dataclass, field
from typing import TypedDict

import msgpack

from .._native import Call
from .._util.keyed_locks import KeyedLocks
from .._util.log import log
from .._util.schema import Schema
from ..control.connection import Connection
from ..errors import CapacityError, DeviceError, InvalidArgumentError, KVFlowError, PeerLostError
from .negotiation import Agreement, Hello, Negotiator
from .operations import Operations
from .peer import Peer
from .queries import Query
from .settings import Settings

_MAX_LINKS = 4096
# This process's engines, by incarnation. A forked child inherits its parent's, which are not usable.
_IN_PROCESS = weakref.WeakValueDictionary[str, Operations]()


class _Existing(TypedDict, total=False):
    token: bytes  # Of the link that its sender already has with this engine.


_EXISTING = Schema("what the other end says of its link", _Existing)


@dataclass
class _Link:
    peer: Peer
    incarnation: str
    token: bytes
    # Where the peer is known to listen, so that linking there again needs no dial.
    addresses: set[str] = field(default_factory=set)


class Links:
    def __init__(self, operations: Operations, settings: Settings) -> None:
        self.negotiator = Negotiator(operations, settings)
        self._operations = operations
        self._settings = settings
        self._links: dict[int, _Link] = {}
        self._by_incarnation: dict[str, _Link] = {}
        self._linking = KeyedLocks()
        self._negotiations = 0
        _IN_PROCESS[settings.incarnation] = operations

    def by_name(self) -> dict[str, Peer]:
        """Any thread may ask."""
        own = self._settings.incarnation
        return {link.peer.name: link.peer for link in self._links.copy().values() if link.incarnation != own}

    def transports(self) -> list[str]:
        """Each link's. Any thread may ask."""
        return [link.peer.transport for link in self._links.copy().values()]

    def to(self, incarnation: str) -> Peer | None:
        link = self._by_incarnation.get(incarnation)
        return link.peer if link and self._open(link) else None

    def to_self(self) -> Peer:
        own = self._settings
        ends = [self._add(agreement, own.name, own.incarnation) for agreement in self.negotiator.loop_back()]
        return ends[-1].peer

    def peer(self, link: int) -> Peer:
        return self._links[link].peer

    def at(self, address: str) -> Peer | None:
        known = [link for link in self._links.values() if address in link.addresses and self._open(link)]
        self._operations.collect()  # A peer may just have said that it has left the address.
        return next((link.peer for link in reversed(known) if address in link.addresses), None)

    def check_own(self, peer: object) -> Peer:
        if not isinstance(peer, Peer) or peer._operations is not self._operations:
            raise InvalidArgumentError(f"expected one of this engine's peers, not {peer!r}")
        return peer

    async def meet(self, control: Connection, theirs: Hello, dialed: str | None) -> Peer:
        """Give the link to an engine that has just been authenticated, making it if there is none."""
        incarnation = theirs["incarnation"]
        if incarnation == self._settings.incarnation:
            raise InvalidArgumentError("an engine cannot link to itself; use copy_blocks")
        # Both ends lock in one order, so that crossed calls queue up and do not deadlock.
        first = self._settings.incarnation < incarnation
        existing = {} if first else _EXISTING.check(await control.receive())
        async with self._linking[incarnation]:
            link = await self._settled_link(incarnation)
            control.send({"token": link.token} if link else {})
            if first:
                existing = _EXISTING.check(await control.receive())
            if link and link.token != existing.get("token"):
                await self._cut(link.peer, PeerLostError("the other end had lost the link, and linked again"))
                link = None
            if link is None:
                agreement = await self._negotiate(control, theirs, bool(dialed))
                link = self._add(agreement, theirs["name"], incarnation)
        if dialed:
            await self._until_ready(link.peer)
            link.addresses.add(dialed)
        return link.peer

    async def unlink(self, peer: Peer, force: bool, timeout: float) -> None:
        core, number = self._operations.core, peer._owner.link
        if force:
            error = PeerLostError("the peer was unlinked by force")
            core.cut(number, error, error)
        try:
            await self._operations.finish(core.unlink(number, timeout))
        except KVFlowError as error:
            raise error._during(
                f"draining the link to peer {peer.name!r}, now cut", peer=peer.name
            ) from error.__cause__
        finally:
            self._operations.collect()

    def announce_move(self) -> None:
        """Tell peers that this engine has left its address, which another may now take."""
        for number in self._links:
            with contextlib.suppress(PeerLostError):
                self._operations.core.call(
                    number, Call.QUERY, msgpack.packb(["moved"]), self._settings.timeout
                )

    def moved(self, query: Query) -> None:
        self._links[query.link].addresses.clear()
        query.answer(None)

    def noticed(self, number: int, _: int, transport: bytes, what: KVFlowError | None) -> None:
        peer = self._links[number].peer
        peer.transport = transport.decode()
        log.warning("on the link from %r to %r: %s", self._settings.name, peer.name, what)

    def ended(self, number: int, why: KVFlowError | None) -> None:
        if not (link := self._links.pop(number, None)):
            return  # One end of a link to itself, whose other end could not be made.
        if self._by_incarnation.get(link.incarnation) is link:
            del self._by_incarnation[link.incarnation]
        link.peer._ended.set()
        log.info("the link from %r to %r ended: %s", self._settings.name, link.peer.name, why)

    async def cut_all(self) -> None:
        peers = [link.peer for link in self._links.values()]
        ours, theirs = PeerLostError("this engine was closed"), PeerLostError("the peer closed its engine")
        for peer in peers:
            self._operations.core.cut(peer._owner.link, ours, theirs)
        for peer in peers:
            await peer._ended.wait()

    def _open(self, link: _Link) -> bool:
        return self._operations.core.link_is_open(link.peer._owner.link)

    async def _negotiate(self, control: Connection, theirs: Hello, dialed: bool) -> Agreement:
        if len(self._links) + self._negotiations >= _MAX_LINKS:
            raise CapacityError(f"engine {self._settings.name!r} has {_MAX_LINKS:,} links, which is the most")
        self._negotiations += 1
        try:
            return await self.negotiator.negotiate(control, theirs, dialed=dialed)
        finally:
            self._negotiations -= 1

    def _add(self, agreement: Agreement, name: str, incarnation: str) -> _Link:
        number, token, transport = agreement
        theirs = _IN_PROCESS.get(incarnation)
        in_process = theirs is not None and theirs.core.usable
        link = _Link(Peer(self._operations, number, name, transport, in_process), incarnation, token)
        self._links[number] = self._by_incarnation[incarnation] = link
        log.info("%r linked to %r over %s", self._settings.name, name, transport)
        return link

    async def _until_ready(self, peer: Peer) -> None:
        core = self._operations.core
        try:
            await self._operations.finish(core.ready(peer._owner.link))
        except DeviceError as error:
            await self._cut(peer, PeerLostError(str(error)))
            raise

    async def _cut(self, peer: Peer, why: PeerLostError) -> None:
        self._operations.core.cut(peer._owner.link, why, why)
        await peer._ended.wait()

    async def _settled_link(self, incarnation: str) -> _Link | None:
        link = self._by_incarnation.get(incarnation)
        if link and not self._open(link):
            await link.peer._ended.wait()
            return None
        return link
