"""What two authenticated engines agree on before their link goes native."""

import math
import secrets
import socket
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, Self

from .._native import LocalPeer, Nics
from .._util.tasks import together
from ..control.connection import Connection, adopt, out_of_resources
from ..control.handshake import fields
from ..errors import InvalidArgumentError, ProtocolError
from .operations import Operations
from .rdma import open_nics
from .settings import Settings

_MAX_LANES = 16  # Each is a descriptor, for every link.
_BEATS_PER_LIVENESS = 4
_MIN_HEARTBEAT, _MAX_HEARTBEAT = 0.005, 60


class Hello(NamedTuple):
    name: str
    incarnation: str
    transports: list[str]
    liveness: float
    lanes: int

    @classmethod
    def parse(cls, value: object) -> Self:
        hello = cls(*fields(value, str, str, list, float, int))
        if not (hello.liveness > 0 and hello.lanes > 0):
            raise ProtocolError("the other end sent a malformed hello")
        return hello


class Agreement(NamedTuple):
    link: int
    token: bytes  # The link's name at both ends.
    transport: str


class _Means(NamedTuple):
    """What a link may use besides its sockets."""

    neighbour: LocalPeer | None = None
    all_local: bool = False  # `local` works for all memory, both ways.
    their_nics: bytes | None = None

    @property
    def transport(self) -> str:
        return "local" if self.neighbour else "rdma" if self.their_nics else "tcp"


class Negotiator:
    def __init__(self, operations: Operations, settings: Settings) -> None:
        self._operations = operations
        self._core = operations.core
        self._nics: Nics | None = None
        self._settings = settings
        self._gathering: dict[bytes, dict[int, Connection | None]] = {}

    @property
    def hello(self) -> Hello:
        own = self._settings
        transports = [name for name in own.transports if name != "rdma" or self._nics]
        return Hello(own.name, own.incarnation, transports, own.liveness, min(own.workers, _MAX_LANES))

    async def find_hardware(self) -> None:
        own = self._settings
        if "rdma" in own.transports:
            self._nics = await open_nics(self._operations, own.rdma, required=own.transports == ("rdma",))

    async def negotiate(self, control: Connection, theirs: Hello, *, dialed: bool) -> Agreement:
        """Choose transports, open lanes and start the native link. Nothing is awaited after that."""
        with ExitStack() as cleanup:
            means = await self._probe(control, theirs, cleanup)
            if not means.all_local:
                means = means._replace(their_nics=await self._swap_nics(control, theirs))
            tcp = self._shared("tcp", theirs)
            if not (means.neighbour or means.their_nics or tcp):
                # A peer that has died or given up cannot be probed either, and that is worth another dial.
                control.send(None)
                await control.receive()
                raise InvalidArgumentError(
                    f"no transport works between {self._settings.name!r}, which has "
                    f"{self.hello.transports}, and {theirs.name!r}, which has {theirs.transports}"
                )
            count = min(self.hello.lanes, theirs.lanes) if tcp and not means.all_local else 0
            gather = self._dial_lanes if dialed else self._await_lanes
            token, lanes = await gather(control, count, cleanup)
            descriptors = [connection.fileno() for connection in (control, *lanes)]
            link = self._start(descriptors, means, theirs.liveness, dialed=dialed)
            return Agreement(link, token, means.transport)

    def loop_back(self) -> list[Agreement]:
        """Both ends of a link from this engine to itself, which serves its own tickets like any others."""
        with ExitStack() as cleanup:
            try:
                pairs = [[cleanup.enter_context(adopt(end)) for end in socket.socketpair()] for _ in range(2)]
            except OSError as error:
                raise out_of_resources(error) from error
            neighbours = [LocalPeer(self._core), LocalPeer(self._core)]
            for neighbour in neighbours:
                cleanup.callback(neighbour.close)
            local = "local" in self._settings.transports and all(
                one.probe(other.card())[0] for one, other in (neighbours, neighbours[::-1])
            )
            agreements = []
            for end, neighbour in enumerate(neighbours):
                means = _Means(neighbour if local else None)
                link = self._start([pair[end].fileno() for pair in pairs], means, math.inf, dialed=bool(end))
                agreements.append(Agreement(link, b"", means.transport))
            return agreements

    def _start(self, descriptors: list[int], means: _Means, their_liveness: float, *, dialed: bool) -> int:
        liveness = self._settings.liveness
        heartbeat = min(liveness, their_liveness) / _BEATS_PER_LIVENESS
        heartbeat = min(max(heartbeat, _MIN_HEARTBEAT), _MAX_HEARTBEAT)
        return self._core.link(
            descriptors[0],
            descriptors[1:],
            means.neighbour,
            self._nics if means.their_nics else None,
            means.their_nics or b"",
            dialed,
            means.all_local,
            liveness,
            heartbeat,
        )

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
        return transport in self.hello.transports and transport in theirs.transports

    async def _swap_nics(self, control: Connection, theirs: Hello) -> bytes | None:
        if not (self._nics and self._shared("rdma", theirs)):
            return None
        control.send([self._nics.card()])
        card: bytes = fields(await control.receive(), bytes)[0]
        return card

    async def _probe(self, control: Connection, theirs: Hello, cleanup: ExitStack) -> _Means:
        if not self._shared("local", theirs):
            return _Means()
        neighbour = LocalPeer(self._core)
        cleanup.callback(neighbour.close)
        control.send([neighbour.card()])
        maps, reads = neighbour.probe(*fields(await control.receive(), bytes))
        control.send([maps, reads])
        they_map, they_read = fields(await control.receive(), bool, bool)
        return _Means(neighbour, reads and they_read) if maps and they_map else _Means()

    async def _dial_lanes(
        self, control: Connection, count: int, cleanup: ExitStack
    ) -> tuple[bytes, list[Connection]]:
        (token,) = fields(await control.receive(), bytes)
        own = self._settings

        async def dial(index: int) -> Connection:
            lane = cleanup.enter_context(await Connection.dial(control.far_end))
            await lane.introduce(own.secret, ["lane", [token, index]], insecure=own.insecure)
            return lane

        lanes = await together(partial(dial, index) for index in range(count))
        control.send("ready")
        await control.receive()
        return token, lanes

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
