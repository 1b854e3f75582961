"""A prefill rank's rooms, where its requests meet what decode has reserved for them."""

import asyncio
import math
from dataclasses import dataclass, field

from ..._util.log import log
from ...engine.peer import Peer
from ...errors import KVFlowError
from .messages import Arrived, Cancel, Failure, Member, Message, Placed, Refuse, Want
from .node import RankNode
from .polls import Polled

_SECONDS_BETWEEN_JOINS = 5


class Room:
    """Either side may come first."""

    def __init__(self, number: int, expiry: asyncio.TimerHandle) -> None:
        self.number, self.expiry = number, expiry
        self.sender: Polled | None = None
        self.wants: dict[Peer, Want] = {}
        self.all_wanted, self.all_arrived = asyncio.Event(), asyncio.Event()
        self.arrived: set[Peer] = set()
        self.failure: Failure | None = None

    def is_taken(self, peer: Peer, ticket: str | None) -> bool:
        """Whether a request of decode's other than the one with `ticket` came here first."""
        return self.wants[peer].ticket != ticket if peer in self.wants else self.all_wanted.is_set()


@dataclass(eq=False)
class Prefill(RankNode):
    """A room that one side has not come to, or that has failed, is remembered for `patience` seconds."""

    _rooms: dict[int, Room] = field(default_factory=dict)
    _bootstrap: Peer = field(init=False, repr=False)  # While `_joined` is set.
    _joined: asyncio.Event = field(default_factory=asyncio.Event)

    async def join(self, bootstrap: str, http_port: int) -> None:
        """Stay on the bootstrap server's roster. SGLang starts that server after its schedulers."""
        address = str(self.engine.address)
        member = Member(self.rank, address, http_port, self.caches.identity, self.caches.layers)
        while self.engine.address:
            try:
                self._bootstrap = await self.engine.link(bootstrap, timeout=math.inf)
                await self.send(self._bootstrap, member)
                self._joined.set()
                await self._bootstrap.closed()
                self._joined.clear()
            except KVFlowError as error:
                if self.engine.address:
                    log.error("No decode server can find this rank: %s", error)
                    await asyncio.sleep(_SECONDS_BETWEEN_JOINS)

    async def place(self, room: int) -> None:
        """Tell the bootstrap server, for a decode server that was not told this request's rank."""
        if self.rank.dp_size > 1 and self.rank.leads:
            await self._joined.wait()
            self.tell(self._bootstrap, Placed(room, self.rank.dp))

    def room(self, number: int) -> Room:
        if number not in self._rooms:
            self._rooms[number] = Room(number, self._expiry(number))
        return self._rooms[number]

    def close(self, room: Room) -> None:
        """After a success, the number may be used again at once, as SGLang does after a retraction."""
        del self._rooms[room.number]

    def fail(self, room: Room, failure: Failure) -> None:
        if room.failure:
            return
        room.failure = failure
        room.expiry.cancel()
        room.expiry = self._expiry(room.number)
        if room.sender:
            room.sender.fail(*failure)
        for peer, want in room.wants.items():
            self.tell(peer, Refuse(want.ticket, failure))
        room.sender, room.wants = None, {}

    def heard(self, peer: Peer, message: Message) -> None:
        match message:
            case Want():
                self._wanted(peer, message)
            case Cancel(failure=(cause, aborted)):
                if not self.room(message.room).is_taken(peer, message.ticket):
                    self.fail(self.room(message.room), Failure(f"decode gave up: {cause}", aborted))
            case Arrived() if room := self._rooms.get(message.room):
                room.arrived.add(peer)
                if room.arrived >= room.wants.keys():
                    room.all_arrived.set()

    def lost(self, peer: Peer) -> None:
        for room in self._rooms.values():
            if peer in room.wants and peer not in room.arrived:
                self.fail(room, Failure("the link to decode has ended"))

    def _wanted(self, peer: Peer, want: Want) -> None:
        room = self.room(want.room)
        if room.failure:
            self.tell(peer, Refuse(want.ticket, room.failure))
        elif room.is_taken(peer, want.ticket):
            self.tell(peer, Refuse(want.ticket, Failure(f"another request has room {want.room}")))
        else:
            room.wants[peer] = want
            if len(room.wants) == len(self.rank.partners(want.rank.tp_size)) * want.rank.stages:
                room.all_wanted.set()

    def _expiry(self, number: int) -> asyncio.TimerHandle:
        return self.loop.call_later(self.patience, self._rooms.pop, number)
