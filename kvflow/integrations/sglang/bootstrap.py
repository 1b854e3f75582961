"""The bootstrap server: it tells decode where prefill's ranks are, and which of them have a room."""

from dataclasses import dataclass, field

from ... import blocking
from ...engine.peer import Peer
from .messages import Ask, Member, Message, Placed, Roster
from .node import Node


@dataclass
class _Placement:
    dp: int | None = None
    askers: list[Peer] = field(default_factory=list)


class Bootstrap(Node):
    """A question waits until it can be answered. A room is remembered for `patience` seconds."""

    def __init__(self, engine: blocking.Engine, patience: float) -> None:
        self._patience = patience
        self._members: dict[Peer, Member] = {}
        self._askers: set[Peer] = set()  # For the roster.
        self._rooms: dict[int, _Placement] = {}
        super().__init__(engine)

    def heard(self, peer: Peer, message: Message) -> None:
        match message:
            case Member():
                self._members[peer] = message
                self._answer_with_roster()
            case Ask(room=None):
                self._askers.add(peer)
                self._answer_with_roster()
            case Ask(room=int(room)):
                self._placement(room).askers.append(peer)
                self._answer_with_placement(room)
            case Placed(room=room):
                self._placement(room).dp = message.dp
                self._answer_with_placement(room)

    def lost(self, peer: Peer) -> None:
        self._members.pop(peer, None)
        self._askers.discard(peer)

    def _answer_with_roster(self) -> None:
        # The first to join keeps its place: the ranks of a server that was given our port come here too.
        members = {member.rank: member for member in reversed(self._members.values())}
        first = next(iter(self._members.values()), None)
        ours = [each for each in members.values() if first and each.rank.total == first.rank.total]
        if first and len(ours) == first.rank.total:
            while self._askers:
                self.tell(self._askers.pop(), Roster(ours))

    def _placement(self, room: int) -> _Placement:
        if room not in self._rooms:
            self._rooms[room] = _Placement()
            self.loop.call_later(self._patience, self._rooms.pop, room)
        return self._rooms[room]

    def _answer_with_placement(self, room: int) -> None:
        placement = self._rooms[room]
        while placement.dp is not None and placement.askers:
            self.tell(placement.askers.pop(), Placed(room, placement.dp))
