"""What kvflow's own layers may use of an engine beyond its public API. None of it is public.

`blocking`, `store`, `compat` and `integrations` take whatever they need of `engine` and `_native` from here.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any

from .. import _native
from .._native import (
    BLOCK_KEY_MARK,
    DEFAULT_TRANSPORTS,
    Access,
    AddressBatch,
    AddressMap,
    Call,
    Grant,
    Operation,
    Pattern,
    Plan,
    Storage,
    UnequalListsError,
    address_lists,
    block_ids,
    claim_id,
    fenced,
    host_buffer,
    join_fields,
    key_digests,
    span_plans,
    split_fields,
)
from .._util.schema import Schema
from .._util.tasks import Tasks
from ..control.address import Address
from ..control.listener import Listener
from ..errors import InvalidArgumentError, KVFlowError
from ..memory.devices import HOST, Device, Producer
from ..memory.geometry import Geometry
from ..memory.handles import Cache, Handle, Owner
from ..registry import Membership
from .context import EngineContext
from .engine import Engine, Integers, Stream
from .handoff.handles import Lease, Outcome
from .handoff.selections import Selections
from .handoff.tickets import parse_ticket
from .ordering import StreamEvents, ordered, record_events
from .peer import Peer
from .queries import Query
from .settings import check_name
from .transfers import COPY, PULL, PUSH, Direction, Prepared, Transfers

__all__ = [
    "BLOCK_KEY_MARK",
    "COPY",
    "DEFAULT_TRANSPORTS",
    "PULL",
    "PUSH",
    "AddressBatch",
    "AddressMap",
    "Direction",
    "Grant",
    "Integers",
    "Lease",
    "LowLevel",
    "Operation",
    "Outcome",
    "Pattern",
    "Plan",
    "Prepared",
    "Query",
    "Selections",
    "Storage",
    "Stream",
    "StreamEvents",
    "UnequalListsError",
    "address_lists",
    "block_ids",
    "check_name",
    "check_writable",
    "device_of",
    "fenced",
    "geometry_of",
    "grant_of",
    "host_buffer",
    "in_this_process",
    "join_fields",
    "key_digests",
    "ordered",
    "parse_ticket",
    "producers_of",
    "record_events",
    "span_plans",
    "split_fields",
]

# A name that has just been published may take this long to show in our view of the registry.
_LISTING_TIMEOUT = 2
# About what a store call that ends on the spot takes of the loop.
_SECONDS_PER_NODE_CALL = 50e-6


class _PrivateMemory(Handle):
    _kind = "memory"


class LowLevel:
    """One engine, as a layer sees it. Use it on the engine's loop, except where a member says otherwise.

    It can be made at any time, and its attributes read from any thread. The rest needs a started engine.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.incarnation = engine._settings.incarnation  # Names this run of the engine.
        self.liveness = engine._settings.liveness
        self.guarded = engine._settings.trust.serves_other_hosts
        self.has_registry = engine._has_registry
        self.registry = engine._settings.registry  # Its URL.
        self.devices = engine._open_devices  # Those that it has opened so far.
        self.metric_set = engine._metric_set

    @functools.cached_property
    def _context(self) -> EngineContext:
        """Kept, so that a layer can still tidy up while the engine closes, and afterwards."""
        return self.engine._running()

    def make_registry_optional(self) -> None:
        """Call it before the start. The engine then never waits for its registry, and uses no names."""
        self.engine._settings.registry_optional = True

    # State

    @property
    def usable(self) -> bool:
        """False once the engine has closed, and in a forked child. Nothing is then left to take back."""
        return self._context.core.usable

    @property
    def orphaned(self) -> bool:
        """Whether the engine's loop was closed before the engine, so that nothing can be awaited."""
        return self._context.operations.orphaned

    @property
    def membership(self) -> Membership:
        return self._context.membership

    def tasks(self, name: str) -> Tasks:
        """For background work, which closing the engine cancels."""
        self._context.background.add(tasks := Tasks(name))
        return tasks

    def check(self) -> None:
        """Raise ClosedError unless the engine is usable. Any thread may call."""
        self._context.core.check()

    def timeout(self, given: float | None = None) -> float:
        """Check a call's `timeout=`, or give the engine's. Any thread may call."""
        return self._context.operations.timeout(given)

    # Transfers

    @property
    def transfers(self) -> Transfers:
        """Prepares transfers between handles, and runs them on the loop or on any other thread."""
        return self.engine._running().transfers

    async def move(
        self,
        direction: Direction,
        peer: Peer | None,
        src: tuple[Grant, Plan],
        dst: tuple[Grant, Plan],
        timeout: float,
    ) -> None:
        """Pull or push between an own grant and one that `peer` has lent. With no peer, pull is a copy."""
        core, operations = self._context.core, self._context.operations
        link = peer._owner.link if peer else 0
        operation = (core.pull if direction is PULL else core.push)(link, *src, *dst, b"", timeout)
        try:
            await operations.finish(operation)
        except MemoryError:
            operations.fence_now(operation)
            raise

    async def wait_for_streams(
        self, events: StreamEvents, timeout: float, devices: Iterable[Device] = ()
    ) -> float:
        """Give the time that is left. `devices` are opened first, for events where nothing is registered."""
        for device in devices:
            self._context.devices.open(device)
        return await self._context.operations.wait_for_streams(events, timeout)

    # Memory

    def caches(self) -> list[Cache]:
        """Those that are registered now."""
        return self._context.registrations.caches()

    def is_own(self, handle: Handle) -> bool:
        """Whether this engine registered it, even if it has unregistered it since."""
        return not handle._remote and handle._owner.core is self._context.core

    def is_registered(self, handle: Handle) -> bool:
        return self._context.registrations.holds(handle)

    @contextlib.asynccontextmanager
    async def private_grant(
        self, owner: object, extents: Sequence[tuple[int, int, int]], device: Device
    ) -> AsyncIterator[Grant]:
        """Open memory to this engine's own transfers, with no name. None touches it after the block."""
        self._context.devices.open(device, extents)
        grant = self._context.core.grant(owner, 1, extents, Access.PRIVATE, b"", device, transient=True)
        try:
            yield grant
        finally:
            await self._revoke(grant)

    async def _revoke(self, grant: Grant) -> None:
        core = self._context.core
        if core.usable:
            try:
                await self._context.operations.wait([core.revoke(grant)])
            finally:
                core.release(grant)

    def handle_of(self, grant: Grant, name: str) -> Handle:
        """A private grant as an end of `Transfers.planned`. `name` is for errors."""
        return _PrivateMemory(name, "private", Owner(self._context.core), grant, True)

    # Store nodes

    def open_node(self, name: int, storage: Storage, memory: Any, blocks: int) -> Grant:
        """Serve it natively, until `close_node` or the engine's end. `memory` is its array."""
        extent = memory.ctypes.data, 0, memory.nbytes
        grant = self._context.core.grant(memory, blocks, [extent], Access.PRIVATE, b"", HOST)
        _native.open_node(self._context.core, name, storage, grant)
        return grant

    async def close_node(self, name: int, grant: Grant) -> None:
        """Afterwards the engine touches neither the storage nor its memory."""
        if self.usable:
            _native.close_node(self._context.core, name)
        await self._revoke(grant)

    def ask_own_node(self, request: bytes) -> bytes:
        return _native.ask_node(self._context.core, request)

    def node_stats(self, name: int) -> dict[str, int]:
        """Any thread may call."""
        return _native.node_stats(self._context.core, name)

    async def ask_nodes(
        self, requests: Sequence[tuple[Peer, bytes]], timeout: float
    ) -> list[bytes | KVFlowError]:
        """Ask them side by side, and give each one's answer or error."""
        core, operations = self._context.core, self._context.operations
        calls: list[Operation | KVFlowError] = []
        for peer, request in requests:
            try:
                calls.append(core.call(peer._owner.link, Call.STORE, request, timeout, len(requests) == 1))
            except KVFlowError as error:
                calls.append(error.with_traceback(None))
        if pending := [call for call in calls if isinstance(call, Operation) and not call.ended]:
            await operations.wait(pending, stop_at_error=False)
        else:
            await operations.make_way(_SECONDS_PER_NODE_CALL)
        return [call.error or call.payload if isinstance(call, Operation) else call for call in calls]

    def tell_node(self, peer: Peer, request: bytes) -> None:
        """Ignore its answer and any failure. This cannot be cancelled."""
        with contextlib.suppress(KVFlowError):
            self._context.core.call(peer._owner.link, Call.STORE, request, self.liveness, False)

    @contextlib.asynccontextmanager
    async def claim_at_node(self, peer: Peer, request: bytes, timeout: float) -> AsyncIterator[bytes]:
        """Give the answer, after the claim's id. Whatever the node lends, it takes back after the block."""
        core = self._context.core
        call = core.call(peer._owner.link, Call.STORE_CLAIM, request, timeout)
        try:
            yield (await self._context.operations.finish(call)).payload
        finally:
            if core.usable:
                if not call.ended:  # It has been fenced, but its end is yet to be collected.
                    self._context.operations.collect()
                if call.ended and not call.error:
                    core.answer(peer._owner.link, claim_id(call.payload), None, b"")

    # Queries and messages

    def serve(self, verb: str, handler: Callable[..., None]) -> None:
        """Call `handler(query, *arguments)` for each query `[verb, *arguments]`. It answers now or later."""
        self._context.queries.handlers[verb] = handler

    async def ask(
        self, peer: Peer, doing: str, query: Sequence[object], timeout: float, schema: Schema | None = None
    ) -> Any:
        """Give the answer, checked against `schema`. Errors begin with `doing` and the peer's name."""
        return await peer._ask(doing, query, timeout, shape=schema)

    def unread_messages(self) -> int:
        """How many times `Engine.receive` would return without waiting."""
        self._context.operations.collect()
        return len(self._context.mailbox)

    # Peers

    @property
    def on_unlinked(self) -> set[Callable[[Peer], None]]:
        """Each is called with the peer of every link that ends."""
        return self._context.on_unlinked

    def is_open(self, peer: Peer) -> bool:
        """Whether the link takes new calls, by all that has arrived on it. Any thread may call."""
        return self._context.core.link_is_open(peer._owner.link)

    def linked(self, incarnation: str) -> Peer | None:
        return self._context.connections.linked(incarnation)

    async def reach(self, address: Address | None, incarnation: str, whom: str) -> Peer:
        """Link to one run of an engine, which may be this one. It dials once. `whom` names it in errors."""
        return await self._context.connections.reach(address, incarnation, whom)

    async def link_once(self, target: Address | str) -> Peer:
        """As `Engine.link`, to an address or a name in the registry, but with no second attempt."""
        connections, directory = self._context.connections, self._context.directory
        if isinstance(target, Address):
            return await connections.link_once(target)
        if directory is None:
            raise InvalidArgumentError(f"with no registry, {target!r} names no engine")
        if listing := directory.find(target):
            return await connections.reach(listing.address, listing.incarnation, repr(target))
        return await connections.link_by_name(target, directory, _LISTING_TIMEOUT)

    @property
    def bound_address(self) -> Address | None:
        """Where the engine listens, whatever it advertises."""
        return self._context.connections.bound_address

    async def listen(self, address: Address, advertise: Address | None) -> None:
        """As `Engine.listen` with no registry. `advertise` takes the place of the engine's own."""
        await self._context.connections.listen(address, self.timeout(), advertise)

    async def listen_also(self, address: Address) -> Listener:
        """Accept links at a second address, which is not published, until the caller closes the listener."""
        return await self._context.connections.open_listener(address)


def in_this_process(peer: Peer) -> bool:
    """Whether the peer's addresses are ours too. It may be the engine itself."""
    return peer._owner.in_process


def grant_of(handle: Handle) -> Grant:
    return handle._grant


def geometry_of(cache: Cache) -> Geometry:
    return cache._geometry


def device_of(handle: Handle) -> Device:
    return handle._device


def producers_of(handle: Handle) -> tuple[Producer, ...]:
    return handle._producers


def check_writable(handle: Handle) -> None:
    """Raise InvalidArgumentError if it cannot be a destination."""
    handle._check_writable()
