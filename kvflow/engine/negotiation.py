"""What two authenticated engines agree on before their link goes native."""

import logging
import math
import secrets
import socket
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Annotated, NamedTuple, TypedDict

from msgspec import Meta

from .._native import BACKENDS, DEFAULT_TRANSPORTS, Coverage, Endpoint
from .._util.log import log
from .._util.schema import Schema
from .._util.tasks import together
from ..control.connection import Connection, out_of_resources
from ..errors import InvalidArgumentError, KVFlowError, ProtocolError
from .operations import Operations
from .settings import TRANSPORTS, Settings

_BEATS_PER_LIVENESS = 4
_MIN_HEARTBEAT, _MAX_HEARTBEAT = 0.005, 60


# Every message is a map whose unknown names are ignored, so that a later release can add its own.
class Hello(TypedDict):
    name: str
    incarnation: str
    transports: list[str]
    liveness: Annotated[float, Meta(gt=0)]


class LaneRequest(TypedDict):
    token: bytes
    index: int


class _Token(TypedDict):
    token: bytes


HELLO = Schema("the other end's hello", Hello)
LANE_REQUEST = Schema("the request for a lane", LaneRequest)
_CONN_INFO = Schema("what the back ends offer", dict[str, bytes])
_COVERAGE = Schema("what the back ends found", dict[str, Annotated[int, Meta(ge=0)]])
_TOKEN = Schema("the link's token", _Token)


class Agreement(NamedTuple):
    link: int
    token: bytes  # The link's name at both ends.
    transport: str
    encrypted: bool = False


class _Choice(NamedTuple):
    """The back ends that a link will have."""

    endpoints: list[Endpoint]  # Best first.
    transport: str
    complete: bool  # Whether that transport reaches all host memory, both ways.


class Negotiator:
    def __init__(self, operations: Operations, settings: Settings) -> None:
        self._operations = operations
        self._core = operations.core
        self._settings = settings
        self._opened: list[str] = []
        self._awaited_lanes: dict[bytes, dict[int, Connection | None]] = {}

    @property
    def hello(self) -> Hello:
        own = self._settings
        # hixl moves only device memory, so tcp comes with it, for the rest and as its fallback.
        allowed = {*own.transports, "tcp"} if "hixl" in self._opened else own.transports
        transports = [name for name in self._opened if name in allowed]
        return Hello(name=own.name, incarnation=own.incarnation, transports=transports, liveness=own.liveness)

    async def open_backends(self) -> None:
        """A back end that cannot work here is left out, unless it is the only one or was given options."""
        own = self._settings
        for name, transport in BACKENDS.items():
            options = own.backend_options.get(name, {})
            if transport not in (*own.transports, "tcp"):  # `loop_back` may need tcp.
                continue
            # Links keep a required back end while its hardware is down.
            required = {"required": ""} if options or "tcp" not in own.transports else {}
            try:
                await self._operations.finish(self._core.open_backend(name, options | required))
                self._opened.append(name)
            except KVFlowError as error:
                if own.transports == (name,) or options:
                    raise error._during(f"starting the {name} transport") from error.__cause__
                level = logging.DEBUG if transport in DEFAULT_TRANSPORTS else logging.WARNING
                log.log(level, "no %s transport: %s", name, error)

    async def negotiate(self, control: Connection, theirs: Hello, *, dialed: bool) -> Agreement:
        """Choose back ends, open lanes and start the native link. Nothing is awaited after that."""
        with ExitStack() as cleanup:
            ours = self.hello
            endpoints = self._endpoints(set(ours["transports"]) & set(theirs["transports"]), cleanup)
            control.send({name: endpoint.conn_info() for name, endpoint in endpoints.items()})
            conn_info = _CONN_INFO.check(await control.receive())
            coverage = {name: endpoints[name].probe(conn_info[name]) for name in endpoints.keys() & conn_info}
            control.send(coverage)
            choice = _choose(endpoints, coverage, _COVERAGE.check(await control.receive()))
            if not choice:
                # A peer that has died or given up cannot be probed either, and that is worth another dial.
                control.send({})
                await control.receive()
                raise InvalidArgumentError(
                    f"no transport works between {ours['name']!r}, which has {ours['transports']}, "
                    f"and {theirs['name']!r}, which has {theirs['transports']}"
                )
            open_lanes = self._dial_lanes if dialed else self._await_lanes
            token, lanes = await open_lanes(control, max(each.lanes for each in choice.endpoints), cleanup)
            if control.tls and not all(lane.tls for lane in lanes):
                raise ProtocolError("the link is encrypted, and one of its lanes is not")
            link = self._start([control, *lanes], choice, theirs["liveness"], dialed=dialed)
            only_tcp = choice.transport == "tcp" and len(choice.endpoints) == 1
            return Agreement(link, token, choice.transport, bool(control.tls) and only_tcp)

    def loop_back(self) -> list[Agreement]:
        """Both ends of a link from this engine to itself, which serves its own tickets like any others."""
        with ExitStack() as cleanup:
            try:
                pairs = [
                    [cleanup.enter_context(Connection(end)) for end in socket.socketpair()] for _ in range(2)
                ]
            except OSError as error:
                raise out_of_resources(error) from error
            ends = [self._endpoints(("local", "tcp"), cleanup) for _ in range(2)]
            coverages = [
                {name: endpoint.probe(far[name].conn_info()) for name, endpoint in near.items()}
                for near, far in (ends, ends[::-1])
            ]
            agreements = []
            for end, endpoints in enumerate(ends):
                choice = _choose(endpoints, *coverages)
                assert choice, "tcp always works"
                link = self._start([pair[end] for pair in pairs], choice, math.inf, dialed=bool(end))
                agreements.append(Agreement(link, b"", choice.transport))
            return agreements

    def join(self, lane: Connection, request: LaneRequest) -> None:
        """Take over a connection that says it is a lane of a link being negotiated."""
        lanes, index = self._awaited_lanes.get(request["token"], {}), request["index"]
        if index not in lanes or lanes[index] is not None:
            raise ProtocolError(
                "the lane belongs to no link; all of a link's connections must reach one engine"
            )
        lane.reply({})
        lanes[index] = lane.detach()

    def _endpoints(self, transports: Collection[str], cleanup: ExitStack) -> dict[str, Endpoint]:
        names = (name for name in self._opened if BACKENDS[name] in transports)
        return {name: cleanup.enter_context(closing(Endpoint(self._core, name))) for name in names}

    def _start(
        self, connections: list[Connection], choice: _Choice, their_liveness: float, *, dialed: bool
    ) -> int:
        liveness = self._settings.liveness
        heartbeat = min(liveness, their_liveness) / _BEATS_PER_LIVENESS
        heartbeat = min(max(heartbeat, _MIN_HEARTBEAT), _MAX_HEARTBEAT)
        control, *lanes = connections
        return self._core.link(control, lanes, choice.endpoints, dialed, choice.complete, liveness, heartbeat)

    async def _dial_lanes(
        self, control: Connection, count: int, cleanup: ExitStack
    ) -> tuple[bytes, list[Connection]]:
        token = _TOKEN.check(await control.receive())["token"]

        async def dial(index: int) -> Connection:
            lane = cleanup.enter_context(await Connection.dial(control.far_end))
            request = LaneRequest(token=token, index=index)
            await lane.introduce(self._settings.trust, ["lane", request])
            return lane

        lanes = await together(partial(dial, index) for index in range(count))
        control.send({})
        await control.receive()
        return token, lanes

    async def _await_lanes(
        self, control: Connection, count: int, cleanup: ExitStack
    ) -> tuple[bytes, list[Connection]]:
        token = secrets.token_bytes(16)
        self._awaited_lanes[token] = dict.fromkeys(range(count))
        try:
            control.send(_Token(token=token))
            await control.receive()
        finally:
            lanes = [cleanup.enter_context(lane) for lane in self._awaited_lanes.pop(token).values() if lane]
        if len(lanes) < count:
            raise ProtocolError("the other end left out some lanes")
        # The listener speaks last, so its end of the link exists by the time `link` returns.
        control.send({})
        return token, lanes


def _choose(endpoints: Mapping[str, Endpoint], *coverages: Mapping[str, int]) -> _Choice | None:
    """Keep the back ends that work at both ends, down to the first that needs no other."""
    chosen: dict[str, int] = {}
    for name in endpoints:
        if coverage := min(end.get(name, Coverage.NONE) for end in coverages):
            chosen[name] = coverage
        if coverage == Coverage.ALL:
            break
    best = next((name for name in chosen if name in TRANSPORTS), None)
    if best is None:
        return None
    kept = [endpoints[name] for name in chosen if BACKENDS[name] in chosen]
    return _Choice(kept, best, chosen[best] == Coverage.ALL)
