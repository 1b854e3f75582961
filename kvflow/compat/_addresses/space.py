"""A blocking engine whose transfers name raw addresses."""

import collections
import contextlib
import mmap
from collections.abc import Iterator
from typing import Any

import numpy

from ...blocking import Call, Engine
from ...blocking.threaded import unwrap
from ...control.address import Address, parse_address
from ...engine.lowlevel import AddressBatch, AddressMap, LowLevel, Prepared, device_of, in_this_process
from ...errors import ClosedError, NotFoundError
from ...memory.devices import Device, device_at
from .._lifetime import close_with
from .grants import grant_pieces
from .memory import Memory
from .peers import Peers, Remote
from .ranges import Column
from .streams import QueuedWork, Stream, followed

# A batch has this long for each byte, on top of the engine's timeout.
_SECONDS_PER_BYTE = 1e-9
# A write's frame describes each unregistered piece, and has room for this many.
_PIECES_PER_GRANT = 1 << 16

# Local pieces that lie in no region, by device, as `AddressBatch.locate_own` gives them.
_Unregistered = dict[Device, list[tuple[int, int, int, int]]]


class AddressSpace:
    """Any thread may call. It is closed with its last reference, or when the process exits."""

    def __init__(self, listen: Address, *, may_overlap: bool, protocol: str = "", **options: Any) -> None:
        """`protocol` is Mooncake's, and `options` are the engine's."""
        self._protocol = protocol
        engine = self._engine = Engine(listen=listen, **options).start()
        self.close = close_with(self, engine)
        self.port = parse_address(engine.address).port
        self.memory = Memory(engine, may_overlap=may_overlap)
        inner, self._runner = unwrap(engine)
        self._lowlevel = LowLevel(inner)
        own_names = {engine.name, str(engine.address), str(listen._replace(port=self.port))}
        self._peers = Peers(self._lowlevel, own_names, self.memory.regions)

    def transfer(
        self, peer: str, batch: AddressBatch, *, stream: Stream | None = None, message: object = None
    ) -> None:
        """Returns once the bytes, and then `message`, have arrived. It begins after `stream`'s work."""
        unregistered, queued = self._locate(batch, stream)
        # The loop is needed only to link, to register, to wait for a stream, or to ask or tell the peer.
        if (remote := self._peers.linked(peer)) and not unregistered and queued is None and message is None:
            try:
                return self._lowlevel.transfers.run_all_blocking(
                    self._plan(remote, batch), self._timeout(batch)
                )
            except NotFoundError:
                pass
        self._runner.run(self._transfer(peer, batch, unregistered, queued, message))

    def submit(self, peer: str, batch: AddressBatch) -> Call[None]:
        """Waits only to link, so that a peer that cannot be reached is an error now."""
        unregistered, queued = self._locate(batch, None)
        if not self._peers.linked(peer):
            self._runner.run(self._peers.reach(peer))
        return self._runner.submit(self._transfer(peer, batch, unregistered, queued, None))

    def registered_at(self, peer: str) -> list[int]:
        """Where the peer's regions begin, in the order in which it registered them."""
        return self._runner.run(self._runner.run(self._peers.reach(peer)).refresh())

    def take_messages(self) -> list[Any]:
        async def drain() -> list[Any]:
            unread = self._lowlevel.unread_messages()
            return [(await self._lowlevel.engine.receive())[1] for _ in range(unread)]

        return self._runner.run(drain())

    def _locate(self, batch: AddressBatch, stream: Stream | None) -> tuple[_Unregistered, QueuedWork | None]:
        """Give the local pieces that lie in no region, and the work that the batch must wait for.

        This runs on the caller's thread, whose current stream counts. It runs only once, so that memory
        which is unregistered during the call fails the call.
        """
        unregistered: _Unregistered = {}
        for piece in batch.locate_own(self.memory.regions):
            unregistered.setdefault(device_at(piece[1]), []).append(piece)
        if not unregistered and stream is None and not self._lowlevel.devices:
            return unregistered, None
        devices = [*unregistered, *map(device_of, filter(None, set(batch.own_regions)))]
        return unregistered, QueuedWork(
            devices if stream else followed({*devices}, self._protocol), stream
        ) or None

    def _plan(self, remote: Remote, batch: AddressBatch) -> list[Prepared]:
        plans, transfers = batch.plans(remote.regions, remote.peer.name), self._lowlevel.transfers
        if in_this_process(remote.peer):
            batch.check_sides_apart()
        return [transfers.planned(*ends, known_apart=True) for ends in plans]

    def _timeout(self, batch: AddressBatch) -> float:
        return self._lowlevel.timeout() + batch.nbytes * _SECONDS_PER_BYTE

    async def _transfer(
        self,
        peer: str,
        batch: AddressBatch,
        unregistered: _Unregistered,
        queued: QueuedWork | None,
        message: object,
    ) -> None:
        lowlevel, remote, timeout = self._lowlevel, await self._peers.reach(peer), self._timeout(batch)
        if queued and batch.nbytes:
            timeout = await queued.wait(lowlevel, timeout)
        try:
            await remote.look_up_missing(lowlevel, batch)
            await self._run(remote, batch, unregistered, timeout)
        except NotFoundError:
            # Our list of its regions may be out of date. A lost link is never retried: the
            # addresses would mean something else to a restarted peer.
            await remote.refresh()
            await self._run(remote, batch, unregistered, timeout)
        if message is not None:
            await lowlevel.engine.send(remote.peer, message)

    async def _run(
        self, remote: Remote, batch: AddressBatch, unregistered: _Unregistered, timeout: float
    ) -> None:
        """The originals take local memory that was never registered. It is granted for this call only."""
        lowlevel = self._lowlevel
        async with contextlib.AsyncExitStack() as stack:
            for device, (indexes, starts, lengths) in _by_transfer(unregistered, remote.regions):
                # Pieces less than a page apart have no page between them, which might not be mapped.
                grant, places = await grant_pieces(
                    stack, lowlevel, starts, lengths, device, writing=not batch.write, least_gap=mmap.PAGESIZE
                )
                handle = lowlevel.handle_of(grant, "unregistered")
                batch.place_own(handle, numpy.column_stack((indexes, *places)).tolist())
            await lowlevel.transfers.run_all(self._plan(remote, batch), timeout)


def _by_transfer(unregistered: _Unregistered, theirs: AddressMap) -> Iterator[tuple[Device, Column]]:
    """Columns of the pieces that move together. They share a grant, all of which a write describes."""
    for device, pieces in unregistered.items():
        by_region = collections.defaultdict(list)
        for index, address, nbytes, their_address in pieces:
            by_region[theirs.get(their_address, nbytes)].append((index, address, nbytes))
        for together in by_region.values():
            for first in range(0, len(together), _PIECES_PER_GRANT):
                yield device, numpy.array(together[first : first + _PIECES_PER_GRANT]).T


class AddressEngine:
    """The base of both libraries' `TransferEngine`s."""

    def __init__(self) -> None:
        self._opened: AddressSpace | None = None

    def get_rpc_port(self) -> int:
        """The port that this engine listens on, or 0 if it is not initialized."""
        return self._opened.port if self._opened else 0

    @property
    def _space(self) -> AddressSpace:
        if (space := self._opened) is None:
            raise ClosedError("the engine is not initialized")
        return space
