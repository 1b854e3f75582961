"""A blocking engine whose transfers name raw addresses."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from ...blocking import Call, Engine
from ...blocking.threaded import unwrap
from ...control.address import Address, parse_address
from ...engine.lowlevel import AddressBatch, LowLevel, Prepared, device_of, in_this_process
from ...errors import ClosedError, NotFoundError
from ...memory.devices import Device, device_at
from .._lifetime import close_with
from .grants import grant_pieces
from .memory import Memory
from .peers import Peers, Remote
from .ranges import Column
from .streams import QueuedWork

# A batch has this long for each byte, on top of the engine's timeout.
_SECONDS_PER_BYTE = 1e-9
# A write's frame describes each unregistered piece, and has room for this many.
_PIECES_PER_GRANT = 1 << 16


class _Unregistered(NamedTuple):
    """Some of a batch's local pieces, by their indexes in it."""

    device: Device
    indexes: Column
    starts: Column
    lengths: Column


class AddressSpace:
    """Any thread may call. It is closed with its last reference, or when the process exits."""

    def __init__(self, listen: Address, *, may_overlap: bool, device: int = 0, **options: Any) -> None:
        """A stream that is given for host memory is on `device`. `options` are the engine's."""
        engine = self._engine = Engine(listen=listen, **options).start()
        self.close = close_with(self, engine)
        self.port = parse_address(engine.address).port
        self.memory = Memory(engine, may_overlap=may_overlap)
        inner, self._runner = unwrap(engine)
        self._lowlevel = LowLevel(inner)
        own_names = {engine.name, str(engine.address), str(listen._replace(port=self.port))}
        self._peers = Peers(self._lowlevel, own_names, self.memory.regions)
        self._device = device

    def transfer(
        self, peer: str, batch: AddressBatch, *, stream: int | None = None, message: object = None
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

    def _locate(
        self, batch: AddressBatch, stream: int | None
    ) -> tuple[list[_Unregistered], QueuedWork | None]:
        """Give the local pieces that lie in no region, and the work that the batch must wait for.

        This runs on the caller's thread, whose current stream counts. It runs only once, so that memory
        which is unregistered during the call fails the call.
        """
        missing = batch.locate_own(self.memory.regions)
        if not missing and stream is None and not self._lowlevel.devices:
            return [], None
        by_device = collections.defaultdict(list)
        for piece in missing:
            by_device[device_at(piece[1])].append(piece)
        unregistered = [
            _Unregistered(device, *numpy.array(pieces[first : first + _PIECES_PER_GRANT]).T)
            for device, pieces in by_device.items()
            for first in range(0, len(pieces), _PIECES_PER_GRANT)
        ]
        devices = [*by_device, *map(device_of, filter(None, set(batch.own_regions)))]
        return unregistered, QueuedWork(devices, stream, self._device) or None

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
        unregistered: Sequence[_Unregistered],
        queued: QueuedWork | None,
        message: object,
    ) -> None:
        lowlevel, remote, timeout = self._lowlevel, await self._peers.reach(peer), self._timeout(batch)
        if queued and batch.nbytes:
            timeout = await queued.wait(lowlevel, timeout)
        async with contextlib.AsyncExitStack() as stack:
            for pieces in unregistered:
                await self._grant(stack, batch, pieces)
            try:
                await remote.look_up_missing(lowlevel, batch)
                await lowlevel.transfers.run_all(self._plan(remote, batch), timeout)
            except NotFoundError:
                # Our list of its regions may be out of date. A lost link is never retried: the
                # addresses would mean something else to a restarted peer.
                await remote.refresh()
                await lowlevel.transfers.run_all(self._plan(remote, batch), timeout)
        if message is not None:
            await lowlevel.engine.send(remote.peer, message)

    async def _grant(
        self, stack: contextlib.AsyncExitStack, batch: AddressBatch, pieces: _Unregistered
    ) -> None:
        """The originals take local memory that was never registered. Peers cannot name it."""
        device, indexes, starts, lengths = pieces
        grant, places = await grant_pieces(stack, self._lowlevel, starts, lengths, device, not batch.write)
        batch.place_own(
            self._lowlevel.handle_of(grant, "unregistered"), numpy.column_stack((indexes, *places)).tolist()
        )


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
