"""The links that an engine has: exactly one for each run of another engine."""

import contextlib
import weakref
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


class Links:
    def __init__(self, operations: Operations, settings: Settings) -> None:
        self.negotiator = Negotiator(operations, settings)
        self._operations = operations
        self._core = operations.core
        self._settings = settings
        self._peers: dict[int, Peer] = {}
        self._by_incarnation: dict[str, Peer] = {}
        self._linking = KeyedLocks()
        self._negotiations = 0
        _IN_PROCESS[settings.incarnation] = operations

    def by_name(self) -> dict[str, Peer]:
        """Any thread may ask. Only the loop is sure to see a link as soon as its dialler has it."""
        own = self._settings.incarnation
        return {peer.name: peer for peer in self._peers.copy().values() if peer._incarnation != own}

    def transports(self) -> list[str]:
        """Each link's. Any thread may ask."""
        return [peer.transport for peer in self._peers.copy().values()]

    def to(self, incarnation: str) -> Peer | None:
        peer = self._by_incarnation.get(incarnation)
        return peer if peer and self._open(peer) else None

    def to_self(self) -> Peer:
        own = self._settings
        ends = [self._add(agreement, own.name, own.incarnation) for agreement in self.negotiator.loop_back()]
        return ends[-1]

    def peer(self, link: int) -> Peer:
        return self._peers[link]

    def at(self, address: str) -> Peer | None:
        known = [peer for peer in self._peers.values() if address in peer._listens_at and self._open(peer)]
        self._operations.collect()  # A peer may just have said that it has left the address.
        return next((peer for peer in reversed(known) if address in peer._listens_at), None)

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
            peer = self._by_incarnation.get(incarnation)
            if peer and not self._open(peer):
                await peer._ended.wait()
                peer = None
            control.send({"token": peer._link_token} if peer else {})
            if first:
                existing = _EXISTING.check(await control.receive())
            if peer and peer._link_token != existing.get("token"):
                await self._cut(peer, PeerLostError("the other end had lost the link, and linked again"))
                peer = None
            if peer is None:
                agreement = await self._negotiate(control, theirs, bool(dialed))
                peer = self._add(agreement, theirs["name"], incarnation)
        if dialed:
            try:
                await self._operations.finish(self._core.ready(peer._owner.link))
            except DeviceError as error:
                await self._cut(peer, PeerLostError(str(error)))
                raise
            peer._listens_at.add(dialed)
        return peer

    async def unlink(self, peer: Peer, force: bool, timeout: float) -> None:
        if force:
            error = PeerLostError("the peer was unlinked by force")
            self._core.cut(peer._owner.link, error, error)
        try:
            await self._operations.finish(self._core.unlink(peer._owner.link, timeout))
        except KVFlowError as error:
            raise error._during(
                f"draining the link to peer {peer.name!r}, now cut", peer=peer.name
            ) from error.__cause__
        finally:
            self._operations.collect()

    def announce_move(self) -> None:
        """Tell peers that this engine has left its address, which another may now take."""
        for number in self._peers:
            with contextlib.suppress(PeerLostError):
                self._core.call(number, Call.QUERY, msgpack.packb(["moved"]), self._settings.timeout)

    def moved(self, query: Query) -> None:
        query.peer._listens_at.clear()
        query.answer(None)

    def noticed(self, number: int, _: int, transport: bytes, what: KVFlowError | None) -> None:
        peer = self._peers[number]
        peer.transport = transport.decode()
        log.warning("on the link from %r to %r: %s", self._settings.name, peer.name, what)

    def ended(self, number: int, why: KVFlowError | None) -> Peer | None:
        """Give its peer. One end of a link to itself has none, if the other end could not be made."""
        if peer := self._peers.pop(number, None):
            if self._by_incarnation.get(peer._incarnation) is peer:
                del self._by_incarnation[peer._incarnation]
            peer._ended.set()
            log.info("the link from %r to %r ended: %s", self._settings.name, peer.name, why)
        return peer

    async def cut_all(self) -> None:
        peers = list(self._peers.values())
        ours, theirs = PeerLostError("this engine was closed"), PeerLostError("the peer closed its engine")
        for peer in peers:
            self._core.cut(peer._owner.link, ours, theirs)
        for peer in peers:
            await peer._ended.wait()

    def _open(self, peer: Peer) -> bool:
        return self._core.link_is_open(peer._owner.link)

    async def _negotiate(self, control: Connection, theirs: Hello, dialed: bool) -> Agreement:
        if len(self._peers) + self._negotiations >= _MAX_LINKS:
            raise CapacityError(f"engine {self._settings.name!r} has {_MAX_LINKS:,} links, which is the most")
        self._negotiations += 1
        try:
            return await self.negotiator.negotiate(control, theirs, dialed=dialed)
        finally:
            self._negotiations -= 1

    def _add(self, agreement: Agreement, name: str, incarnation: str) -> Peer:
        theirs = _IN_PROCESS.get(incarnation)
        in_process = theirs is not None and theirs.core.usable
        peer = Peer(self._operations, name, incarnation, agreement, in_process)
        self._peers[agreement.link] = self._by_incarnation[incarnation] = peer
        log.info("%r linked to %r over %s", self._settings.name, name, peer.transport)
        return peer

    async def _cut(self, peer: Peer, why: PeerLostError) -> None:
        self._core.cut(peer._owner.link, why, why)
        await peer._ended.wait()
