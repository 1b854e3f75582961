"""The blocking twins of `kvflow.Engine` and `kvflow.Peer`."""

import weakref
from collections.abc import Iterable
from typing import Any

from ..control.address import AddressLike
from ..engine.engine import Engine as AsyncEngine
from ..engine.engine import Stream
from ..engine.handoff.groups import Selections
from ..engine.ordering import ordered
from ..engine.peer import Peer as AsyncPeer
from ..engine.rdma import RdmaOptions
from ..errors import InvalidArgumentError
from .handoff import Offer, Reservation
from .runner import Runner, blocking, ordered_twin, twin, undone_by
from .threaded import Threaded


class Peer:
    """`kvflow.Peer`, whose calls block."""

    def __init__(self, runner: Runner, inner: AsyncPeer) -> None:
        self.name = inner.name
        self._runner = runner
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def transport(self) -> str:
        return self._inner.transport

    cache = twin(AsyncPeer.cache)
    region = twin(AsyncPeer.region)
    regions = twin(AsyncPeer.regions)
    closed = twin(AsyncPeer.closed)


class Engine(Threaded[AsyncEngine]):
    """`kvflow.Engine`, whose calls block. It runs its own event loop on a thread."""

    def __init__(
        self,
        name: str | None = None,
        *,
        listen: AddressLike | None = None,
        advertise: str | None = None,
        secret: str | bytes | None = None,
        insecure: bool = False,
        transports: Iterable[str] | None = None,
        rdma: RdmaOptions | None = None,
        staging: int | str = "256MiB",
        registry: str | None = None,
        timeout: float | None = 30,
        liveness: float = 10,
    ) -> None:
        inner = AsyncEngine(
            name,
            listen=listen,
            advertise=advertise,
            secret=secret,
            insecure=insecure,
            transports=transports,
            rdma=rdma,
            staging=staging,
            registry=registry,
            timeout=timeout,
            liveness=liveness,
        )
        super().__init__(inner)
        self._open_devices = self._inner._open_devices
        self._peers: weakref.WeakValueDictionary[AsyncPeer, Peer] = weakref.WeakValueDictionary()

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def address(self) -> str | None:
        return self._inner.address

    @property
    def endpoint(self) -> str:
        return self._inner.endpoint

    @property
    def peers(self) -> dict[str, Peer]:
        return self._linked() if self._runner.running else {}

    listen = twin(AsyncEngine.listen)
    stop_listening = twin(AsyncEngine.stop_listening)
    unregister = twin(AsyncEngine.unregister)
    register_cache = undone_by(unregister)(twin(AsyncEngine.register_cache))
    register_region = undone_by(unregister)(twin(AsyncEngine.register_region))
    pull_blocks = ordered_twin(AsyncEngine.pull_blocks)
    push_blocks = ordered_twin(AsyncEngine.push_blocks)
    copy_blocks = ordered_twin(AsyncEngine.copy_blocks)
    read = ordered_twin(AsyncEngine.read)
    write = ordered_twin(AsyncEngine.write)
    fetch = ordered_twin(AsyncEngine.fetch)
    decline = twin(AsyncEngine.decline)
    renew = twin(AsyncEngine.renew)
    deliver = ordered_twin(AsyncEngine.deliver)
    stats = twin(AsyncEngine.stats)

    @undone_by(lambda _, offer: offer.revoke())
    @blocking
    @ordered
    async def offer(
        self, selections: Selections, *, ttl: float = 30, key: str | None = None, stream: Stream = None
    ) -> Offer:
        return Offer(self._runner, self._inner.offer(selections, ttl=ttl, key=key, stream=stream))

    @undone_by(lambda _, reservation: reservation.revoke())
    @blocking
    @ordered
    async def reserve(
        self, selections: Selections, *, ttl: float = 30, key: str | None = None, stream: Stream = None
    ) -> Reservation:
        return Reservation(self._runner, self._inner.reserve(selections, ttl=ttl, key=key, stream=stream))

    @blocking
    async def link(self, address: AddressLike, *, timeout: float | None = None) -> Peer:
        return self._wrap(await self._inner.link(address, timeout=timeout))

    @blocking
    async def unlink(self, peer: Peer, *, force: bool = False, timeout: float | None = None) -> None:
        await self._inner.unlink(_unwrap(peer), force=force, timeout=timeout)

    @blocking
    async def send(self, peer: Peer, value: object, *, timeout: float | None = None) -> None:
        await self._inner.send(_unwrap(peer), value, timeout=timeout)

    @blocking
    async def receive(self, *, timeout: float | None = None) -> tuple[Peer, Any]:
        peer, value = await self._inner.receive(timeout=timeout)
        return self._wrap(peer), value

    @blocking
    async def _linked(self) -> dict[str, Peer]:
        return {name: self._wrap(peer) for name, peer in self._inner.peers.items()}

    def _wrap(self, peer: AsyncPeer) -> Peer:
        return self._peers.setdefault(peer, Peer(self._runner, peer))


def _unwrap(peer: object) -> AsyncPeer:
    if not isinstance(peer, Peer):
        raise InvalidArgumentError(f"expected one of this engine's peers, not {peer!r}")
    return peer._inner
