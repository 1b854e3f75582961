"""A decode rank's links: it finds its partners on each prefill server, and notices when they go."""

import asyncio
import contextlib
import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._util.tasks import together
from ..._util.time import deadline
from ...control.address import parse_address
from ...engine.peer import Peer
from ...errors import DeadlineError, InvalidArgumentError, KVFlowError, PeerLostError
from .messages import Ask, Cancel, Member, Message, Placed, Refuse, Roster
from .node import RankNode
from .polls import Polled

_ADVICE = (
    "; prefill must run kvflow's back end too, and it listens beyond loopback only if both servers have one "
    "KVFLOW_SECRET"
)


class Route(NamedTuple):
    """This rank's partners among the prefill ranks that serve a request together."""

    stages: list[list[Peer]]
    member: Member  # One of them.
    mismatch: str | None  # Why no hand-off can work.

    @property
    def peers(self) -> list[Peer]:
        return [peer for stage in self.stages for peer in stage]


class _Server:
    """What is known of a prefill server, for as long as the links to it last."""

    def __init__(self, bootstrap: Peer) -> None:
        self.bootstrap = bootstrap
        self.members: list[Member] = []
        self.routes: dict[int, Route] = {}  # By data-parallel rank.
        self.questions: dict[int | None, set[asyncio.Future[Message]]] = {}  # By room.


@dataclass(eq=False)
class Decode(RankNode):
    """A request waits `patience` seconds for prefill's part."""

    routed: dict[Polled, Route] = field(default_factory=dict)
    reserved: dict[str, Polled] = field(default_factory=dict)  # By ticket.
    _servers: dict[str, _Server] = field(default_factory=dict)

    async def route(self, address: str, room: int, dp: int | None) -> Route:
        server = await self._server(address)
        dp_size = server.members[0].rank.dp_size
        if dp is None and dp_size > 1:
            placed = await self._ask(server, room, "to take the request")
            assert isinstance(placed, Placed)
            dp = placed.dp
        if not 0 <= (dp := dp or 0) < dp_size:
            raise InvalidArgumentError(f"the request names prefill's rank {dp}, but it has {dp_size}")
        if dp not in server.routes:
            server.routes[dp] = await self._link([each for each in server.members if each.rank.dp == dp])
        return server.routes[dp]

    async def cancel(self, address: str, dp: int | None, message: Cancel) -> None:
        """For a request that ended before it knew its route."""
        with contextlib.suppress(KVFlowError):
            for peer in (await self.route(address, message.room, dp)).peers:
                self.tell(peer, message)

    def is_split_alike(self, address: str) -> bool:
        """Whether a rank of that prefill server is known to hold just what this one does."""
        members = server.members if (server := self._servers.get(address)) else []
        split = self.rank.tp_size, self.rank.stages
        return any((each.rank.tp_size, each.rank.stages) == split for each in members)

    def heard(self, peer: Peer, message: Message) -> None:
        match message:
            case Refuse(failure=(cause, aborted)) if receiver := self.reserved.get(message.ticket):
                receiver.fail(f"prefill gave up: {cause}", aborted)
            case Roster() | Placed():
                room = message.room if isinstance(message, Placed) else None
                for server in self._servers.values():
                    for answer in server.questions.pop(room, ()) if server.bootstrap is peer else ():
                        if not answer.done():
                            answer.set_result(message)

    def lost(self, peer: Peer) -> None:
        cause = "the link to prefill has ended"
        for address, server in list(self._servers.items()):
            if server.bootstrap is peer:
                del self._servers[address]
                for answer in set().union(*server.questions.values()):
                    if not answer.done():
                        answer.set_exception(PeerLostError(cause))
            server.routes = {dp: route for dp, route in server.routes.items() if peer not in route.peers}
        for receiver, route in self.routed.items():
            if peer in route.peers:
                receiver.fail(cause)

    async def _server(self, address: str) -> _Server:
        if address not in self._servers:
            try:
                bootstrap = await self.engine.link(parse_address(address))
            except DeadlineError as error:
                raise PeerLostError(f"{error}{_ADVICE}") from None
            self.watch(bootstrap)
            self._servers.setdefault(address, _Server(bootstrap))
        server = self._servers[address]
        if not server.members:
            roster = await self._ask(server, None, "to start all its ranks")
            assert isinstance(roster, Roster)
            server.members = roster.members
        return server

    async def _ask(self, server: _Server, room: int | None, what: str) -> Message:
        answer, answers = self.loop.create_future(), server.questions.setdefault(room, set())
        if not answers:
            self.tell(server.bootstrap, Ask(room))
        answers.add(answer)
        try:
            async with deadline(self.patience, lambda: f"waiting for prefill {what}"):
                message: Message = await answer
                return message
        finally:
            answers.discard(answer)
            if not answers and server.questions.get(room) is answers:
                del server.questions[room]

    async def _link(self, group: list[Member]) -> Route:
        first = group[0]
        partners = [each for each in group if each.rank.tp in self.rank.partners(first.rank.tp_size)]
        peers = await together(functools.partial(self.engine.link, each.address) for each in partners)
        stages: list[list[Peer]] = [[] for _ in range(first.rank.stages)]
        for member, peer in zip(partners, peers, strict=True):
            self.watch(peer)
            stages[member.rank.stage].append(peer)
        return Route(stages, first, self._mismatch(partners))

    def _mismatch(self, partners: list[Member]) -> str | None:
        """A reservation would wait in vain for a layer that nobody has, so that is found out here."""
        for member in partners:
            if member.identity != self.caches.identity:
                return f"prefill serves {member.identity}, and decode {self.caches.identity}"
        for cache, layers in self.caches.layers.items():
            theirs = {layer for member in partners for layer in member.layers.get(cache, ())}
            if missing := [layer for layer in layers if layer not in theirs]:
                return (
                    f"prefill has no layer {missing[0]!r} of {cache}; give both servers the same draft, and "
                    "for this model the same --pp-size"
                )
        return None
