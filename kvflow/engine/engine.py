"""The public face of an engine."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from .._native import Call
from .._util.switches import is_on
from .._util.time import deadline, timeout_or
from ..control.address import AddressLike, parse_address
from ..errors import ClosedError
from ..memory.devices import Device
from ..memory.handles import Cache, Region
from ..memory.layout import LayerKey, Shard
from ..metrics import MetricSet
from ..registry import membership_of
from .handoff.errand import Tickets
from .handoff.groups import Selections
from .handoff.handles import Offer, Reservation
from .handoff.tickets import endpoint_of
from .mailbox import pack_message
from .ordering import ordered
from .parts import Parts
from .peer import Peer
from .rdma import RdmaOptions
from .settings import Settings, check_name
from .transfers import COPY, PULL, PUSH, Transfer

# A sequence of ints, a NumPy array or a CPU tensor. Naming the last would import torch.
Integers: TypeAlias = Any
# A `torch.npu.Stream`, or ACL's handle for one.
Stream: TypeAlias = Any


class Engine:
    """Moves KV blocks between this process and its peers. Use it from the event loop that started it.

    Once a call has returned, raised or been cancelled, nothing more is written to this process's
    memory on its behalf. After a failure, the destination's contents are undefined.

    Every awaitable takes `timeout=` in seconds, which defaults to the engine's. Work on device
    memory comes after the stream that is current when the call is made, or after `stream=`.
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
    ) -> None:
        settings = self._settings = Settings.checked(
            name, advertise, secret, insecure, transports, rdma, staging, registry, timeout, liveness
        )
        self._listen = None if listen is None else parse_address(listen)
        self._membership = membership_of(
            registry, settings.secret, settings.liveness, insecure=settings.insecure
        )
        self._listed = registry is not None
        self._open_devices: set[Device] = set()
        self._metric_set = MetricSet(self.name)
        self._parts: Parts | None = None
        self._closing: asyncio.Event | None = None

    def __repr__(self) -> str:
        return f"<kvflow engine {self.name!r}{f' at {self.address}' if self.address else ''}>"

    @property
    def name(self) -> str:
        return self._settings.name

    @property
    def address(self) -> str | None:
        """What peers link to, or None while the engine is not listening."""
        return self._parts.connections.address if self._parts else None

    @property
    def endpoint(self) -> str:
        """Names this run of the engine and its address, for `kvflow.ticket`."""
        return endpoint_of(self._settings.incarnation, self._running().connections.address)

    @property
    def peers(self) -> dict[str, Peer]:
        """The linked peers by name. Of two with one name, this holds the newer."""
        return self._parts.links.by_name() if self._parts else {}

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self, *, timeout: float | None = None) -> Self:
        """Start the threads, then reach its registry and listen, if told to. An engine runs once."""
        if self._closing:
            raise ClosedError("the engine is closed; make a new one")
        limit = timeout_or(timeout, self._settings.timeout)
        if self._parts is None:
            parts = self._parts = Parts(
                self._settings, self._open_devices, self._membership, self._metric_set, listed=self._listed
            )
            try:
                await parts.links.negotiator.open_backends()
                if parts.directory:
                    await parts.directory.open(limit)
                if self._listen:
                    await self.listen(self._listen, timeout=timeout)
            except BaseException:
                await self.close()
                raise
        return self

    async def close(self, *, timeout: float | None = None) -> None:
        """Abort what is in flight, cut all links and let go of all memory. It waits for no peer's calls."""
        limit = timeout_or(timeout)
        parts, self._parts = self._parts, None
        if self._closing:
            await self._closing.wait()
            return
        self._closing = asyncio.Event()
        try:
            if parts and parts.core.usable:
                async with deadline(limit, lambda: "closing the engine"):
                    await parts.close()
        finally:
            self._closing.set()

    async def listen(self, address: AddressLike, *, timeout: float | None = None) -> None:
        """Let peers link to `address`. Port 0 picks a free port. A registry has it when this returns."""
        parts = self._running()
        limit = parts.operations.timeout(timeout)
        await parts.connections.listen(parse_address(address), limit)
        if parts.directory and parts.connections.address:
            try:
                await parts.directory.publish(parts.connections.address, limit)
            except BaseException:
                parts.connections.stop_listening()
                raise

    async def stop_listening(self, *, timeout: float | None = None) -> None:
        """Free the port, and take the engine's name out of its registry. Existing links go on."""
        timeout_or(timeout)
        parts = self._running()
        parts.connections.stop_listening()
        if parts.directory:
            await parts.directory.withdraw()

    async def link(self, address: AddressLike, *, timeout: float | None = None) -> Peer:
        """Link to the engine at `address`, retrying until it is up. Two engines share one link.

        With a registry, text with no colon is an engine's name. Of two with that name, the newer is meant.
        """
        parts = self._running()
        limit = parts.operations.timeout(timeout)
        if parts.directory and isinstance(address, str) and ":" not in address:
            name = check_name(address, "a peer's name")
            return await parts.connections.link_by_name(name, parts.directory, limit)
        return await parts.connections.link(parse_address(address), limit)

    async def unlink(self, peer: Peer, *, force: bool = False, timeout: float | None = None) -> None:
        """End a link once both ends' calls have finished, or at once with `force`.

        The link is gone afterwards, even if this call timed out or was cancelled.
        """
        parts = self._running()
        await parts.links.unlink(
            parts.links.check_own(peer), is_on(force, "force"), parts.operations.timeout(timeout)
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
        """Register a paged cache, and keep its memory alive until it is unregistered.

        Each layer is a tensor or a tuple of tensors, whose dimensions `axes` names. Peers may pull
        from it if `access` is "r", and push to it too if it is "rw".
        """
        return self._running().registrations.add_cache(name, layers, axes, shard, tag, access)

    def register_region(self, name: str, buffer: object, *, access: str = "private") -> Region:
        """Register contiguous memory as flat bytes."""
        return self._running().registrations.add_region(name, buffer, access)

    async def unregister(self, cache_or_region: Cache | Region, *, timeout: float | None = None) -> None:
        """Fail the transfers that use this memory, and return once none can touch it.

        That is a fence, which no timeout cuts short. It waits for no peer, except one that has imported
        device memory, until that peer has closed it or, at most, its link has been gone for three seconds.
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
        """Copy blocks of a peer's cache `src` into this engine's cache `dst`.

        Layers pair by key, or in order if both lists are given. The peer receives `notify` after the
        last byte. Nothing stops the peer from reusing the blocks meanwhile.
        """
        return await self._running().transfers.blocks(
            PULL, src, dst, src_blocks, dst_blocks, src_layers, dst_layers, notify, timeout, stream
        )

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

        A push that failed may still land, until the peer unlinks or unregisters.
        """
        return await self._running().transfers.blocks(
            PUSH, src, dst, src_blocks, dst_blocks, src_layers, dst_layers, notify, timeout, stream
        )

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
        """Copy blocks between two of this engine's caches, or within one."""
        return await self._running().transfers.blocks(
            COPY, src, dst, src_blocks, dst_blocks, src_layers, dst_layers, None, timeout, stream
        )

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
        """Copy `(src_offset, dst_offset, nbytes)` spans of a peer's region into this engine's."""
        return await self._running().transfers.spans(PULL, src, dst, spans, notify, timeout, stream)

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
        """Copy `(src_offset, dst_offset, nbytes)` spans of this engine's region into a peer's."""
        return await self._running().transfers.spans(PUSH, src, dst, spans, notify, timeout, stream)

    @ordered
    def offer(
        self, selections: Selections, *, ttl: float = 30, key: str | None = None, stream: Stream = None
    ) -> Offer:
        """Open blocks to the readers of one ticket. Leave them as they are until the offer has ended."""
        return self._running().issuer.offer(self.endpoint, selections, ttl, key, stream)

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

        `reader` is `(index, count)` among the offers' readers. It defaults to the cache's shard rank and
        size. A fetch that fails, is refused or is cancelled uses up the tickets whose issuers it has reached.
        """
        return await self._running().claimant.fetch(tickets, into, reader, timeout, stream)

    async def decline(
        self, tickets: Tickets, *, reader: tuple[int, int] = (0, 1), timeout: float | None = None
    ) -> None:
        """Give up tickets unused. This can be repeated, and never cuts a transfer that is running."""
        await self._running().claimant.decline(tickets, reader, timeout)

    async def renew(self, tickets: Tickets, ttl: float, *, timeout: float | None = None) -> None:
        """Keep tickets alive for at least `ttl` seconds from now."""
        await self._running().claimant.renew(tickets, ttl, timeout)

    @ordered
    def reserve(
        self, selections: Selections, *, ttl: float = 30, key: str | None = None, stream: Stream = None
    ) -> Reservation:
        """Open blocks to the senders of one ticket. Once it has ended, nothing more is written to them."""
        return self._running().issuer.reserve(self.endpoint, selections, ttl, key, stream)

    @ordered
    async def deliver(
        self, selections: Selections, tickets: Tickets, *, timeout: float | None = None, stream: Stream = None
    ) -> Transfer:
        """Push what reservations need of `selections`, and return once it is there.

        There is one ticket for each rank of the other side. Those that need nothing of it are ignored.
        """
        return await self._running().claimant.deliver(selections, tickets, timeout, stream)

    async def send(self, peer: Peer, value: object, *, timeout: float | None = None) -> None:
        """Put a msgpack value of up to 1 MiB in the peer's mailbox. Messages to one peer keep their order."""
        parts = self._running()
        limit = parts.operations.timeout(timeout)
        await parts.links.check_own(peer)._call("sending to", Call.MESSAGE, pack_message(value), limit)

    async def receive(self, *, timeout: float | None = None) -> tuple[Peer, Any]:
        """Take the next message from any peer. There is no default timeout."""
        return await self._running().mailbox.get(timeout_or(timeout))

    def stats(self) -> dict[str, int]:
        """Counters, and what is held now. The keys may change between releases."""
        return self._running().stats()

    def _running(self) -> Parts:
        parts = self._parts
        if parts is None:
            raise ClosedError(
                "the engine is closed" if self._closing else "the engine is not started; use `async with`"
            )
        parts.core.check()
        return parts
