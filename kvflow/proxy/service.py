"""Starting and stopping one of a proxy's processes."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

from .._util.tasks import Tasks
from ..control.address import Address
from ..control.trust import Trust
from .context import Context
from .failures import Failure
from .fleet import discovery
from .fleet.roster import Roster
from .flows import FLOWS
from .http.listeners import listen
from .http.server import serving
from .processes.channel import Channel
from .processes.supervisor import Seat, Supervisor
from .processes.team import LEADER, Team
from .readings import Readings
from .routes.front import Front
from .settings import Settings

# How long the start waits for the registry, and then for the workers to say what they serve.
_START_TIMEOUT = 2.0


class Service:
    def __init__(self, settings: Settings, team: Team) -> None:
        kind = FLOWS[settings.flow]
        self.context = Context(settings, kind.engine, team)
        self._settings, self._team, self._flow = settings, team, kind(self.context)
        self._roster = Roster(self.context.fleet, team, kind.engine, settings)
        self._readings = Readings(self.context)
        self.front = Front(self._flow, self._roster)
        team.procedures |= {"adopt": self.context.fleet.adopt, "join": self._roster.publish_to}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """All but the server."""
        context, settings, tasks = self.context, self._settings, Tasks("kvflow-proxy")
        async with contextlib.AsyncExitStack() as stack:
            context.observers.start(settings.access_log, stack)
            context.metric_set.open()
            stack.callback(context.metric_set.close)
            stack.callback(context.fleet.close)
            await self._flow.start(stack)
            stack.push_async_callback(tasks.wait)
            stack.callback(tasks.cancel)
            tasks.start(context.fleet.tend())
            if self._team.index == LEADER:
                if self._team.size > 1:
                    tasks.start(self._readings.keep_gathering())
                stack.push_async_callback(self._roster.close)
                self._roster.start()
                if settings.registry:
                    await stack.enter_async_context(
                        discovery.following(
                            settings.registry,
                            Trust(settings.secret, encrypt=settings.encrypt),
                            self._roster,
                            _START_TIMEOUT,
                        )
                    )
                await self._roster.settled(_START_TIMEOUT)
            yield

    @contextlib.asynccontextmanager
    async def lead(self, address: Address) -> AsyncIterator[str]:
        """As `Proxy.serve`."""
        await self._flow.check_addresses(address)
        async with contextlib.AsyncExitStack() as stack:
            listeners = await listen(address, self._team.size, stack.enter_context(contextlib.ExitStack()))
            port = listeners[LEADER][0].getsockname()[1]
            await stack.enter_async_context(self.running())
            if isinstance(self._team, Supervisor):
                await stack.enter_async_context(self._team.followers(listeners))
            await stack.enter_async_context(self._serving(listeners[LEADER]))
            yield f"http://{address._replace(port=port)}"
            # The port stays open meanwhile, because requests in flight may await a callback.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._settings.drain_timeout):
                    await self.context.admission.drain()

    async def follow(self, seat: Seat) -> None:
        """Serve until the leader closes its channel, or dies."""
        team = self._team
        team.channels[LEADER] = await Channel.open(socket.socket(fileno=seat.channel))
        channel = asyncio.create_task(team.channels[LEADER].serve(team.procedures))
        async with self.running():
            with contextlib.suppress(Failure):
                await team.call(LEADER, "join", team.index)
                async with self._serving([socket.socket(fileno=fd) for fd in seat.listeners]):
                    await team.call(LEADER, "serving", team.index)
                    await channel

    @contextlib.asynccontextmanager
    async def _serving(self, listeners: list[socket.socket]) -> AsyncIterator[None]:
        self.context.auth.exposed = not all(Address.of(sock.getsockname()).loopback for sock in listeners)
        async with serving(self.front.handle, listeners):
            try:
                yield
            finally:
                self.context.fleet.abort_requests()
