"""The public face of an engine."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from .._native import Call
from .._util.switches import is_on
from .._util.time import deadline, timeout_or
from ..control.address import AddressLike, parse_address
from ..control.secret import SecretLike
from ..control.trust import Encrypt, Trust
from ..errors import ClosedError
from ..memory.devices import Device
from ..memory.handles import Cache, Region
from ..memory.layout import LayerKey, Shard
from ..metrics import MetricSet
from ..registry import membership_of
from .context import EngineContext
from .handoff.handles import Offer, Reservation
from .handoff.selections import Selections
from .handoff.tickets import Tickets
from .mailbox import pack_message
from .ordering import ordered
from .peer import Peer
from .rdma import RdmaOptions
from .settings import Settings, check_name
from .transfers import COPY, PULL, PUSH, Transfer

# A sequence of ints, a NumPy array or a CPU tensor. Naming the last would import torch.
Integers: TypeAlias = Any
# A `torch.npu.Stream` or a `torch.cuda.Stream`, or the vendor's handle for one.
Stream: TypeAlias = Any


class Engine:
    """Moves KV blocks between this process and its peers. Use it from the event loop that started it.

    Every awaitable takes `timeout=` in seconds, which defaults to the engine's unless it says otherwise.
    Any call raises InvalidArgumentError for a wrong argument, DeadlineError when its time runs out, and
    (but for `start` and `close`) ClosedError if the engine is not running or belongs to the parent of a fork.

    The calls that give a `Transfer` share these rules. Until one ends, do not write to its source or touch
    its destination. Once it has returned, raised or been cancelled, nothing more is written to this
    process's memory on its behalf: cancelling waits for that. After a failure or a cancellation the
    destination's contents are undefined. Work on device memory comes after the stream that is current when
    the call is made, or after `stream=`. Each of them also raises:

        NotFoundError: a handle was unregistered, before the call or during it.
        PeerLostError: the link ended, the engine was closed during the call, or, as a ProtocolError, the
            peer sent something malformed.
        CapacityError: a limit was reached, here or at the peer.
        DeviceError: a device failed.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        listen: AddressLike | None = None,
        advertise: str | None = None,
        secret: SecretLike = None,
        insecure: bool = False,
        encrypt: Encrypt = None,
        transports: Iterable[str] | None = None,
        rdma: RdmaOptions | None = None,
        staging: int | str = "256MiB",
        registry: str | None = None,
        timeout: float | None = 30,
        liveness: float = 10,
        workers: int | None = None,
    ) -> None:
        trust = Trust(secret, insecure, encrypt)
        settings = self._settings = Settings(
            name, advertise, trust, transports, rdma, staging, registry, timeout, liveness, workers
        )
        self._listen = None if listen is None else parse_address(listen)
        self._membership = membership_of(registry, trust, settings.liveness)
        self._has_registry = registry is not None
        self._open_devices: set[Device] = set()
        self._metric_set = MetricSet(self.name)
        self._context: EngineContext | None = None
        self._closing: asyncio.Event | None = None

    def __repr__(self) -> str:
        return f"<kvflow engine {self.name!r}{f' at {self.address}' if self.address else ''}>"

    @property
    def name(self) -> str:
        return self._settings.name

    @property
    def address(self) -> str | None:
        """What peers link to, or None while the engine is not listening."""
        return self._context.connections.address if self._context else None

    @property
    def endpoint(self) -> str:
        """Names this run of the engine and its address, for `kvflow.ticket`. The engine must be running."""
        return self._running().connections.endpoint()

    @property
    def peers(self) -> dict[str, Peer]:
        """The linked peers by name. Of two with one name, this holds the newer."""
        return self._context.links.by_name() if self._context else {}

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self, *, timeout: float | None = None) -> Self:
        """Start the threads, then reach the registry and listen, if told to. Gives the engine.

        Starting a running engine does nothing. If starting fails or is cancelled, the engine is closed.

        Raises:
            ClosedError: it was closed; an engine runs once.
            CapacityError: the process has no room for its threads or descriptors.
            InvalidArgumentError, AccessDeniedError: as `listen` does, or the registry refused the secret.
            DeviceError: `rdma` cannot start, and it is the only transport or was given options.
        """
        if self._closing:
            raise ClosedError("the engine is closed; make a new one")
        limit = timeout_or(timeout, self._settings.timeout)
        if self._context is None:
            context = EngineContext(self._settings, self._open_devices, self._membership, self._metric_set)
            self._context = context
            try:
                await context.links.negotiator.open_backends()
                if context.directory:
                    await context.directory.open(limit)
                if self._listen:
                    await self.listen(self._listen, timeout=timeout)
            except BaseException:
                await self.close()
                raise
        return self

    async def close(self, *, timeout: float | None = None) -> None:
        """Abort what is in flight, cut all links and let go of all memory. It waits for no peer's calls.

        Nothing touches registered memory afterwards, even if this call timed out or was cancelled. There is
        no default timeout. A second call waits for the first.
        """
        limit = timeout_or(timeout)
        context, self._context = self._context, None
        if self._closing:
            await self._closing.wait()
            return
        self._closing = asyncio.Event()
        try:
            if context and context.core.usable:
                async with deadline(limit, lambda: "closing the engine"):
                    await context.close()
        finally:
            self._closing.set()

    async def listen(self, address: AddressLike, *, timeout: float | None = None) -> None:
        """Let peers link to `address`. Port 0 picks a free port. A registry has it when this returns.

        If this fails or is cancelled, the engine listens nowhere new.

        Raises:
            InvalidArgumentError: it listens already, the address cannot be bound or published, or it is
                beyond loopback and there is neither a secret nor `insecure`.
            CapacityError: the process has no descriptor left.
        """
        context = self._running()
        limit = context.operations.timeout(timeout)
        await context.connections.listen(parse_address(address), limit)
        if context.directory and context.connections.address:
            try:
                await context.directory.publish(context.connections.address, limit)
            except BaseException:
                context.connections.stop_listening()
                raise

    async def stop_listening(self, *, timeout: float | None = None) -> None:
        """Free the port, and take the engine's name out of its registry. Existing links go on.

        The port is freed first, so cancelling does not keep it. An engine that is not listening may call.
        """
        timeout_or(timeout)
        context = self._running()
        context.connections.stop_listening()
        if context.directory:
            await context.directory.withdraw()

    async def link(self, address: AddressLike, *, timeout: float | None = None) -> Peer:
        """Link to the engine at `address`, retrying until it is up, and give its `Peer`.

        Two engines share one link. With a registry, text with no colon is an engine's name; of two with
        that name, the newer is meant. Cancelling stops the dialing, but a link that was just made stays.

        Raises:
            DeadlineError: nobody answered in time. Its text has the last attempt's error.
            AccessDeniedError: the secrets differ, or with none the OS users do.
            ProtocolError: the other end is another version, or is not kvflow.
            InvalidArgumentError: the address is this engine's own, or no transport works between the two.
            CapacityError: an engine has as many links as it may, or the process has no descriptor left.
            DeviceError: a back end failed to connect.
        """
        context = self._running()
        limit = context.operations.timeout(timeout)
        if context.directory and isinstance(address, str) and ":" not in address:
            name = check_name(address, "a peer's name")
            return await context.connections.link_by_name(name, context.directory, limit)
        return await context.connections.link(parse_address(address), limit)

    async def unlink(self, peer: Peer, *, force: bool = False, timeout: float | None = None) -> None:
        """End a link once both ends' calls have finished, or at once with `force`.

        The link is gone afterwards, even if this call timed out or was cancelled. Calls that it cuts short
        raise PeerLostError. A link that has ended already is no error.
        """
        context = self._running()
        await context.links.unlink(
            context.links.check_own(peer), is_on(force, "force"), context.operations.timeout(timeout)
        )

    def register_cache(
        self,
        name: str,
        layers: Sequence[Any] | Mapping[Any, Any],
        *,
        axes: str = "block ...",
        shard: Shard | None = None,
        tag: str = "",
        access: str = "private",
    ) -> Cache:
        """Register a paged cache, and give its handle. Its memory is kept in place until `unregister`.

        Each layer is a tensor or a tuple of tensors, whose dimensions `axes` names. Peers may pull from it
        at any time if `access` is "r", and push to it too if it is "rw". If it is "private", they reach
        only the blocks that an offer or a reservation opens.

        Raises:
            InvalidArgumentError: the name is taken, the tensors do not fit `axes` or each other, or their
                memory cannot be read, or with "rw" written.
            DeviceError: their device cannot be used.
            CapacityError: the engine has as many registrations as it may.
        """
        return self._running().registrations.add_cache(name, layers, axes, shard, tag, access)

    def register_region(self, name: str, buffer: object, *, access: str = "private") -> Region:
        """Register contiguous memory as flat bytes, and give its handle.

        Access, the memory's lifetime and the errors are those of `register_cache`.
        """
        return self._running().registrations.add_region(name, buffer, access)

    async def unregister(self, cache_or_region: Cache | Region, *, timeout: float | None = None) -> None:
        """Fail the transfers that use this memory, and return once none can touch it.

        Its offers and reservations end too. No timeout or cancellation cuts the wait short. It waits for no
        peer, except one that has imported device memory, until that peer has closed it or, at most, its
        link has been gone for three seconds.

        Raises:
            NotFoundError: it is unregistered already.
        """
        timeout_or(timeout)
        await self._running().registrations.remove(cache_or_region)

    @ordered
    async def pull_blocks(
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
        """Copy blocks of a peer's cache `src` into this engine's cache `dst`, and return once they are here.

        Layers pair by key, or in order if both lists are given. The peer receives `notify` after the last
        byte. Nothing stops the peer from reusing the blocks meanwhile; `offer` and `fetch` do.

        Raises:
            InvalidArgumentError: the caches do not match, a block id is out of range, the destination is
                read-only or overlaps itself or the source, or no transport of the link reaches the memory.
        """
        transfers = self._running().transfers
        prepared = transfers.blocks(PULL, src, dst, src_blocks, dst_blocks, src_layers, dst_layers, notify)
        return await transfers.run(prepared, timeout, stream)

    @ordered
    async def push_blocks(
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
        """Copy blocks of this engine's cache `src` into a peer's cache `dst`, and return once they are there.

        The rest is as in `pull_blocks`. A push that is cut short ends once the peer has stopped. A frozen
        peer is given about a second, and the slices that it had begun may still land when it wakes.

        Raises:
            AccessDeniedError: the peer did not register `dst` with `access="rw"`.
        """
        transfers = self._running().transfers
        prepared = transfers.blocks(PUSH, src, dst, src_blocks, dst_blocks, src_layers, dst_layers, notify)
        return await transfers.run(prepared, timeout, stream)

    @ordered
    async def copy_blocks(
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
        """Copy blocks between two of this engine's caches, or within one.

        The rest is as in `pull_blocks`. No block may be both a source and a destination.
        """
        transfers = self._running().transfers
        prepared = transfers.blocks(COPY, src, dst, src_blocks, dst_blocks, src_layers, dst_layers, None)
        return await transfers.run(prepared, timeout, stream)

    @ordered
    async def read(
        self,
        src: Region,
        dst: Region,
        spans: Integers,
        *,
        notify: object = None,
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Transfer:
        """Copy `(src_offset, dst_offset, nbytes)` spans of a peer's region into this engine's.

        The peer receives `notify` after the last byte.

        Raises:
            InvalidArgumentError: a span lies outside its region, or the destination is read-only or overlaps
                itself or the source. Nothing has moved.
        """
        transfers = self._running().transfers
        return await transfers.run(transfers.spans(PULL, src, dst, spans, notify), timeout, stream)

    @ordered
    async def write(
        self,
        src: Region,
        dst: Region,
        spans: Integers,
        *,
        notify: object = None,
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Transfer:
        """Copy `(src_offset, dst_offset, nbytes)` spans of this engine's region into a peer's.

        The rest is as in `read`, and one that is cut short ends as `push_blocks` does.

        Raises:
            AccessDeniedError: the peer did not register `dst` with `access="rw"`.
        """
        transfers = self._running().transfers
        return await transfers.run(transfers.spans(PUSH, src, dst, spans, notify), timeout, stream)

    @ordered
    def offer(
        self, selections: Selections, *, ttl: float = 30, key: str | None = None, stream: Stream = None
    ) -> Offer:
        """Open blocks to the readers of one ticket, for `ttl` seconds, and give the `Offer`.

        Do not write to them until the offer has ended. `key` makes the ticket known beforehand, by
        `kvflow.ticket`.

        Raises:
            InvalidArgumentError: a selection is not of this engine's caches, or `key` has been used.
            NotFoundError: a cache was unregistered.
            CapacityError: too many registrations and selections are open.
        """
        return self._running().issuer.offer(selections, ttl, key, stream)

    @ordered
    async def fetch(
        self,
        tickets: Tickets,
        into: Selections,
        *,
        reader: tuple[int, int] | None = None,
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Transfer:
        """Pull what `into` needs from offers, one for each rank of the other side, and release them all.

        It dials their issuers once if need be, and waits for a ticket that is yet to be issued. `reader` is
        `(index, count)` among the offers' readers. It defaults to the cache's shard rank and size. A fetch
        that fails, is refused or is cancelled uses up the tickets whose issuers it has reached.

        Raises:
            ExpiredError: an offer ended before the last byte was read, or this reader has used the ticket.
            InvalidArgumentError: a ticket is malformed or a reservation's, the offers do not match or cover
                `into`, or `into` cannot be a destination.
            PeerLostError, AccessDeniedError: an issuer cannot be reached, or has another secret.
        """
        return await self._running().claimant.fetch(tickets, into, reader, timeout, stream)

    async def decline(
        self, tickets: Tickets, *, reader: tuple[int, int] = (0, 1), timeout: float | None = None
    ) -> None:
        """Give up tickets unused. This can be repeated, and never cuts a transfer that is running.

        If this is cancelled, some issuers may not have been told.

        Raises:
            PeerLostError, AccessDeniedError: as for `fetch`. The other issuers have been told.
        """
        await self._running().claimant.decline(tickets, reader, timeout)

    async def renew(self, tickets: Tickets, ttl: float, *, timeout: float | None = None) -> None:
        """Keep tickets alive for at least `ttl` seconds from now.

        If this is cancelled, some may not have been renewed.

        Raises:
            ExpiredError: one has ended. The others have been renewed, whatever the error.
            PeerLostError, AccessDeniedError: as for `fetch`.
        """
        await self._running().claimant.renew(tickets, ttl, timeout)

    @ordered
    def reserve(
        self, selections: Selections, *, ttl: float = 30, key: str | None = None, stream: Stream = None
    ) -> Reservation:
        """Open blocks to the senders of one ticket, for `ttl` seconds, and give the `Reservation`.

        Leave them alone until it has ended, except to read a layer that has arrived. From then on nothing
        more is written to them. `key` and the errors are those of `offer`, and blocks that cannot be a
        destination are an InvalidArgumentError.
        """
        return self._running().issuer.reserve(selections, ttl, key, stream)

    @ordered
    async def deliver(
        self, selections: Selections, tickets: Tickets, *, timeout: float | None = None, stream: Stream = None
    ) -> Transfer:
        """Push what reservations need of `selections`, and return once it is there.

        There is one ticket for each rank of the other side. Those that need nothing of it are ignored. One
        that is cut short ends as `push_blocks` does, and fails the reservations that it had begun to fill.

        Raises:
            ExpiredError: a reservation that needs it has ended.
            InvalidArgumentError: a ticket is malformed or an offer's, the caches do not match, or another
                sender has promised the same part.
            PeerLostError, AccessDeniedError: as for `fetch`.
        """
        return await self._running().claimant.deliver(selections, tickets, timeout, stream)

    async def send(self, peer: Peer, value: object, *, timeout: float | None = None) -> None:
        """Put a msgpack value of up to 1 MiB in the peer's mailbox, and return once it is there.

        Messages to one peer keep their order. One whose call timed out or was cancelled may still arrive.

        Raises:
            InvalidArgumentError: the value is too large, or is not msgpack.
            CapacityError: the peer's mailbox is full.
            PeerLostError: the link ended.
        """
        context = self._running()
        limit = context.operations.timeout(timeout)
        await context.links.check_own(peer)._call("sending to", Call.MESSAGE, pack_message(value), limit)

    async def receive(self, *, timeout: float | None = None) -> tuple[Peer, Any]:
        """Take the next message from any peer, and give `(peer, value)`. There is no default timeout.

        A call that times out or is cancelled takes no message.

        Raises:
            ProtocolError: the next message was not msgpack. It is dropped.
        """
        return await self._running().mailbox.get(timeout_or(timeout))

    def stats(self) -> dict[str, int]:
        """Counters, and what is held now. The keys may change between releases."""
        return self._running().stats()

    def _running(self) -> EngineContext:
        context = self._context
        if context is None:
            raise ClosedError(
                "the engine is closed" if self._closing else "the engine is not started; use `async with`"
            )
        context.core.check()
        return context
