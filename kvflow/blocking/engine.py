"""The blocking twins of `kvflow.Engine` and `kvflow.Peer`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec

from ..control.address import AddressLike
from ..engine.engine import Engine as AsyncEngine
from ..engine.lowlevel import COPY, PULL, PUSH, Direction, LowLevel, ordered
from ..engine.peer import Peer as AsyncPeer
from ..engine.transfers import Transfer
from ..errors import ClosedError, InvalidArgumentError
from .handoff import Offer, Reservation, issuing
from .runner import NOT_RUNNING, Runner
from .threaded import AsyncMethod, Method, Threaded, blocking, documented_as, parameters_of, sync_twin, twin

P = ParamSpec("P")


def _moving_blocks(method: AsyncMethod[P, Transfer], direction: Direction) -> Method[P, Transfer]:
    def move(
        self: "Engine",
        src: Any,
        dst: Any,
        src_blocks: Any,
        dst_blocks: Any,
        *,
        src_layers: Any = None,
        dst_layers: Any = None,
        notify: object = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Transfer:
        if notify is not None and direction is COPY:
            raise TypeError("Engine.copy_blocks() got an unexpected keyword argument 'notify'")
        try:
            transfers = self._lowlevel.transfers
        except ClosedError:  # Its text is for the asyncio engine.
            raise ClosedError(NOT_RUNNING) from None
        prepared = transfers.blocks(
            direction, src, dst, src_blocks, dst_blocks, src_layers, dst_layers, notify
        )
        return transfers.run_blocking(prepared, timeout, stream)

    return _in_place_of(method, move)


def _moving_spans(method: AsyncMethod[P, Transfer], direction: Direction) -> Method[P, Transfer]:
    def move(
        self: "Engine",
        src: Any,
        dst: Any,
        spans: Any,
        *,
        notify: Any = None,
        timeout: Any = None,
        stream: Any = None,
    ) -> Transfer:
        try:
            transfers = self._lowlevel.transfers
        except ClosedError:  # Its text is for the asyncio engine.
            raise ClosedError(NOT_RUNNING) from None
        return transfers.run_blocking(transfers.spans(direction, src, dst, spans, notify), timeout, stream)

    return _in_place_of(method, move)


def _in_place_of(method: AsyncMethod[P, Transfer], move: Callable[..., Transfer]) -> Method[P, Transfer]:
    """A twin that runs `move` on the caller's thread. `submit` still runs `method` on the loop's."""
    return ordered(functools.update_wrapper(move, twin(method)))


@documented_as(AsyncPeer)
class Peer:
    """`kvflow.Peer`, whose calls block."""

    def __init__(self, runner: Runner, inner: AsyncPeer) -> None:
        self.name = inner.name
        self.encrypted = inner.encrypted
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

    @parameters_of(AsyncEngine)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(AsyncEngine(*args, **kwargs))
        self._lowlevel = LowLevel(self._inner)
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
    register_cache = sync_twin(AsyncEngine.register_cache, undo=unregister)
    register_region = sync_twin(AsyncEngine.register_region, undo=unregister)
    pull_blocks = _moving_blocks(AsyncEngine.pull_blocks, PULL)
    push_blocks = _moving_blocks(AsyncEngine.push_blocks, PUSH)
    copy_blocks = _moving_blocks(AsyncEngine.copy_blocks, COPY)
    read = _moving_spans(AsyncEngine.read, PULL)
    write = _moving_spans(AsyncEngine.write, PUSH)
    offer = issuing(AsyncEngine.offer, Offer)
    fetch = twin(AsyncEngine.fetch)
    decline = twin(AsyncEngine.decline)
    renew = twin(AsyncEngine.renew)
    reserve = issuing(AsyncEngine.reserve, Reservation)
    deliver = twin(AsyncEngine.deliver)
    stats = sync_twin(AsyncEngine.stats)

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
