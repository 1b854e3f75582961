"""What two authenticated engines agree on before their link goes native."""

import asyncio
import math
import secrets
import socket
from contextlib import ExitStack
from typing import NamedTuple, Self

from .._native import Core, Neighbour
from ..control.connection import Connection, adopt, out_of_resources
from ..control.handshake import fields
from ..errors import InvalidArgumentError, ProtocolError
from .settings import Settings

_BEATS_PER_LIVENESS = 4
_SHORTEST_HEARTBEAT, _LONGEST_HEARTBEAT = 0.005, 60


class Hello(NamedTuple):
    name: str
    incarnation: str
    transports: list[str]
    liveness: float
    workers: int

    @classmethod
    def of(cls, settings: Settings) -> Self:
        transports = list(settings.transports)
        return cls(settings.name, settings.incarnation, transports, settings.liveness, settings.workers)

    @classmethod
    def parse(cls, value: object) -> Self:
        hello = cls(*fields(value, str, str, list, float, int))
        if not (hello.liveness > 0 and hello.workers > 0):
            raise ProtocolError("the other end sent a malformed hello")
        return hello


class Agreement(NamedTuple):
    link: int
    token: bytes  # The link's name at both ends.
    transport: str


class Negotiator:
    def __init__(self, core: Core, settings: Settings) -> None:
        self._core = core
        self._settings = settings
        self._gathering: dict[bytes, dict[int, Connection | None]] = {}

    async def negotiate(self, control: Connection, theirs: Hello, *, dialed: bool) -> Agreement:
        """Choose transports, open lanes and start the native link. Nothing is awaited after that."""
        with ExitStack() as cleanup:
            neighbour, whole = await self._probe(control, theirs, cleanup)
            tcp = self._shared("tcp", theirs)
            if not (neighbour or tcp):
                raise InvalidArgumentError(
                    f"no transport works between {self._settings.name!r}, which allows "
                    f"{self._settings.transports}, and {theirs.name!r}, which allows {theirs.transports}"
                )
            count = min(self._settings.workers, theirs.workers) if tcp and not whole else 0
            gather = self._dial_lanes if dialed else self._await_lanes
            token, lanes = await gather(control, count, cleanup)
            descriptors = [connection.fileno() for connection in (control, *lanes)]
            return self._start(descriptors, neighbour, dialed, theirs.liveness, token)

    def loop_back(self) -> list[Agreement]:
        """Both ends of a link from this engine to itself, which serves its own tickets like any others."""
        with ExitStack() as cleanup:
            try:
                pairs = [[cleanup.enter_context(adopt(end)) for end in socket.socketpair()] for _ in range(2)]
            except OSError as error:
                raise out_of_resources(error) from error
            neighbours = [Neighbour(self._core), Neighbour(self._core)]
            for neighbour in neighbours:
                cleanup.callback(neighbour.close)
            local = "local" in self._settings.transports and all(
                one.probe(other.card())[0] for one, other in (neighbours, neighbours[::-1])
            )
            return [
                self._start(
                    [pair[end].fileno() for pair in pairs],
                    neighbours[end] if local else None,
                    bool(end),
                    math.inf,
                    b"",
                )
                for end in (0, 1)
            ]

    def _start(
        self,
        descriptors: list[int],
        neighbour: Neighbour | None,
        dialed: bool,
        their_liveness: float,
        token: bytes,
    ) -> Agreement:
        liveness = self._settings.liveness
        heartbeat = min(liveness, their_liveness) / _BEATS_PER_LIVENESS
        heartbeat = min(max(heartbeat, _SHORTEST_HEARTBEAT), _LONGEST_HEARTBEAT)
        link = self._core.link(descriptors[0], descriptors[1:], neighbour, dialed, liveness, heartbeat)
        return Agreement(link, token, "local" if neighbour else "tcp")

    def join(self, lane: Connection, token: bytes, index: int) -> None:
        """Take over a connection that says it is a lane of a link being negotiated."""
        lanes = self._gathering.get(token, {})
        if index not in lanes or lanes[index] is not None:
            raise ProtocolError(
                "the lane belongs to no link; all of a link's connections must reach one engine"
            )
        lane.reply(None)
        lanes[index] = lane.detach()

    def _shared(self, transport: str, theirs: Hello) -> bool:
        return transport in self._settings.transports and transport in theirs.transports

    async def _probe(
        self, control: Connection, theirs: Hello, cleanup: ExitStack
    ) -> tuple[Neighbour | None, bool]:
        """Give the neighbour if `local` works, and whether it then works for all memory, both ways."""
        if not self._shared("local", theirs):
            return None, False
        neighbour = Neighbour(self._core)
        cleanup.callback(neighbour.close)
        control.send([neighbour.card()])
        maps, reads = neighbour.probe(*fields(await control.receive(), bytes))
        control.send([maps, reads])
        they_map, they_read = fields(await control.receive(), bool, bool)
        return (neighbour, reads and they_read) if maps and they_map else (None, False)

    async def _dial_lanes(
        self, control: Connection, count: int, cleanup: ExitStack
    ) -> tuple[bytes, list[Connection]]:
        (token,) = fields(await control.receive(), bytes)

        async def dial(index: int) -> Connection:
            lane = cleanup.enter_context(await Connection.dial(control.far_end))
            await lane.introduce(self._settings.secret, ["lane", [token, index]])
            return lane

        try:
            async with asyncio.TaskGroup() as group:
                dials = [group.create_task(dial(index)) for index in range(count)]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        control.send("ready")
        await control.receive()
        return token, [dial.result() for dial in dials]

    async def _await_lanes(
        self, control: Connection, count: int, cleanup: ExitStack
    ) -> tuple[bytes, list[Connection]]:
        token = secrets.token_bytes(16)
        self._gathering[token] = dict.fromkeys(range(count))
        try:
            control.send([token])
            await control.receive()
        finally:
            lanes = [cleanup.enter_context(lane) for lane in self._gathering.pop(token).values() if lane]
        if len(lanes) < count:
            raise ProtocolError("the other end left out some lanes")
        # The listener speaks last, so its end of the link exists by the time `link` returns.
        control.send("ready")
        return token, lanes
