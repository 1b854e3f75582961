"""The blocking twins of `kvflow.Engine` and `kvflow.Peer`."""

import weakref
from collections.abc import Iterable
from typing import Any

from ..control.address import AddressLike
from ..engine.engine import Engine as AsyncEngine
from ..engine.lowlevel import COPY, PULL, PUSH, Integers, LowLevel, Selections, Stream, ordered
from ..engine.peer import Peer as AsyncPeer
from ..engine.rdma import RdmaOptions
from ..engine.transfers import Transfer
from ..errors import InvalidArgumentError
from ..memory.handles import Cache, Region
from ..memory.layout import LayerKey
from .handoff import Offer, Reservation
from .runner import Runner, blocking, documented_as, ordered_twin, submitted_as, twin, undone_by
from .threaded import Threaded


@documented_as(AsyncPeer)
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


@documented_as(AsyncEngine)
class Engine(Threaded[AsyncEngine]):
    """`kvflow.Engine`, whose calls block. Any thread may call.

    `pull_blocks`, `push_blocks`, `copy_blocks`, `read` and `write` run on the caller's thread. The other
    calls, and all that are submitted, run on an event loop that has a thread of its own.

    Each call keeps the contract of `kvflow.Engine`'s. An exception from a signal handler, such as Ctrl-C's,
    cancels the call that it interrupts, and is raised once that call has ended.
    """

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
        workers: int | None = None,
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
            workers=workers,
        )
        super().__init__(inner)
        self._lowlevel = LowLevel(inner)
        self._open_devices = self._lowlevel.devices  # For `ordered`.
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
    fetch = ordered_twin(AsyncEngine.fetch)
    decline = twin(AsyncEngine.decline)
    renew = twin(AsyncEngine.renew)
    deliver = ordered_twin(AsyncEngine.deliver)
    stats = twin(AsyncEngine.stats)

    @submitted_as(AsyncEngine.pull_blocks)
    @ordered
    def pull_blocks(
        self,
        src: Cache,
        dst: Cache,
        src_blocks: Integers,
        dst_blocks: Integers,
        *,
        src_layers: Iterable[LayerKey] | None = None,
        dst_layers: Iterable[LayerKey] | None = None,
        notify: object = None,
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Transfer:
        transfers = self._lowlevel.transfers
        prepared = transfers.blocks(PULL, src, dst, src_blocks, dst_blocks, src_layers, dst_layers, notify)
        return transfers.run_blocking(prepared, timeout, stream)

    @submitted_as(AsyncEngine.push_blocks)
    @ordered
    def push_blocks(
        self,
        src: Cache,
        dst: Cache,
        src_blocks: Integers,
        dst_blocks: Integers,
        *,
        src_layers: Iterable[LayerKey] | None = None,
        dst_layers: Iterable[LayerKey] | None = None,
        notify: object = None,
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Transfer:
        transfers = self._lowlevel.transfers
        prepared = transfers.blocks(PUSH, src, dst, src_blocks, dst_blocks, src_layers, dst_layers, notify)
        return transfers.run_blocking(prepared, timeout, stream)

    @submitted_as(AsyncEngine.copy_blocks)
    @ordered
    def copy_blocks(
        self,
        src: Cache,
        dst: Cache,
        src_blocks: Integers,
        dst_blocks: Integers,
        *,
        src_layers: Iterable[LayerKey] | None = None,
        dst_layers: Iterable[LayerKey] | None = None,
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Transfer:
        transfers = self._lowlevel.transfers
        prepared = transfers.blocks(COPY, src, dst, src_blocks, dst_blocks, src_layers, dst_layers, None)
        return transfers.run_blocking(prepared, timeout, stream)

    @submitted_as(AsyncEngine.read)
    @ordered
    def read(
        self,
        src: Region,
        dst: Region,
        spans: Integers,
        *,
        notify: object = None,
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Transfer:
        transfers = self._lowlevel.transfers
        return transfers.run_blocking(transfers.spans(PULL, src, dst, spans, notify), timeout, stream)

    @submitted_as(AsyncEngine.write)
    @ordered
    def write(
        self,
        src: Region,
        dst: Region,
        spans: Integers,
        *,
        notify: object = None,
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Transfer:
        transfers = self._lowlevel.transfers
        return transfers.run_blocking(transfers.spans(PUSH, src, dst, spans, notify), timeout, stream)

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
