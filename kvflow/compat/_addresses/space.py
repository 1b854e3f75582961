"""A blocking engine whose transfers name raw addresses."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Coroutine, Sequence
from typing import Any

import numpy

from ...blocking import Call, Engine
from ...blocking.threaded import unwrap
from ...control.address import Address, parse_address
from ...engine.lowlevel import PULL, PUSH, Direction, LowLevel, device_of, in_this_process
from ...errors import InvalidArgumentError, NotFoundError
from ...memory.handles import Region
from ...memory.pointer import Pointer
from .._lifetime import close_with
from .batch import Batch, Lists
from .memory import Memory, locate_own, pointer_device
from .moves import move
from .peers import Peers, Remote
from .ranges import NOWHERE
from .streams import QueuedWork
from .table import Located, Table

# A batch has this long for each byte, on top of the engine's timeout.
_SECONDS_PER_BYTE = 1e-9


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
        self._peers = Peers(
            self._lowlevel, {engine.name, str(engine.address), str(listen._replace(port=self.port))}
        )
        self._device = device
        self._loans = itertools.count()

    def transfer(
        self, peer: str, lists: Lists, *, write: bool, stream: int | None = None, message: object = None
    ) -> None:
        """Returns once the bytes, and then `message`, have arrived. It begins after `stream`'s work."""
        # Taken once: memory that is unregistered under this call must fail it, and not be borrowed.
        table = self.memory.table()
        match lists:
            case [int(ours)], [int(theirs)], [int(nbytes)] if (
                nbytes > 0 and stream is None and message is None
            ):
                if self._transfer_known(peer, table, ours, theirs, nbytes, write):
                    return
        self._runner.run(self._prepare(peer, table, Batch.of(*lists), write, stream, message))

    def submit(self, peer: str, lists: Lists, *, write: bool) -> Call[None]:
        """Waits only to link, so that a peer that cannot be reached is an error now."""
        table, batch = self.memory.table(), Batch.of(*lists)
        if not self._peers.known(peer):
            self._runner.run(self._peers.reach(peer))
        return self._runner.submit(self._prepare(peer, table, batch, write, None, None))

    def registered_at(self, peer: str) -> list[int]:
        """Where the peer's regions begin, in the order in which it registered them."""

        async def ask() -> list[int]:
            return [each.address for each in await (await self._peers.reach(peer)).refresh()]

        return self._runner.run(ask())

    def take_messages(self) -> list[Any]:
        async def drain() -> list[Any]:
            unread = self._lowlevel.unread_messages()
            return [(await self._lowlevel.engine.receive())[1] for _ in range(unread)]

        return self._runner.run(drain())

    def _transfer_known(
        self, peer: str, table: Table, ours: int, theirs: int, nbytes: int, write: bool
    ) -> bool:
        """A shortcut for one piece between known regions, which skips NumPy. False if it did not apply."""
        remote = self._peers.known(peer)
        near, far = table.find(ours, nbytes), remote and remote.table.find(theirs, nbytes)
        if not (remote and near and far) or (in_this_process(remote.peer) and abs(ours - theirs) < nbytes):
            return False
        (src, src_offset), (dst, dst_offset) = (near, far) if write else (far, near)
        call = self._engine.write if write else self._engine.read
        with contextlib.suppress(NotFoundError):
            if self._lowlevel.is_open(remote.peer):
                call(src, dst, [(src_offset, dst_offset, nbytes)], timeout=self._timeout(nbytes))
                return True
        return False

    def _timeout(self, nbytes: float) -> float:
        return self._lowlevel.timeout() + nbytes * _SECONDS_PER_BYTE

    def _prepare(
        self, peer: str, table: Table, batch: Batch, write: bool, stream: int | None, message: object
    ) -> Coroutine[Any, Any, None]:
        """The part for the caller's thread, whose current stream counts."""
        ours, loose = locate_own(table, batch.ours, batch.lengths)
        devices = list(map(pointer_device, loose))
        if self._lowlevel.devices:
            used = numpy.flatnonzero(numpy.bincount(ours.which)[: len(ours.regions)])
            devices += [device_of(ours.regions[index]) for index in used.tolist()]
        queued = QueuedWork(devices, stream, self._device)
        return self._transfer(peer, batch, PUSH if write else PULL, ours, loose, queued, message)

    async def _transfer(
        self,
        peer: str,
        batch: Batch,
        direction: Direction,
        ours: Located,
        loose: Sequence[Pointer],
        queued: QueuedWork,
        message: object,
    ) -> None:
        remote = await self._peers.reach(peer)
        if len(batch.lengths):
            timeout = self._timeout(batch.lengths.sum(dtype=float).item())
            if queued:
                timeout = await queued.wait(self._lowlevel, timeout)
            async with self._borrowed(loose) as loans:
                ours = ours._replace(regions=ours.regions + loans) if loans else ours
                try:
                    await self._move(remote, batch, direction, ours, timeout)
                except NotFoundError:
                    # Our list of its regions may be out of date. A lost link is never retried: the
                    # addresses would mean something else to a restarted peer.
                    await remote.refresh()
                    await self._move(remote, batch, direction, ours, timeout)
        if message is not None:
            await self._lowlevel.engine.send(remote.peer, message)

    async def _move(
        self, remote: Remote, batch: Batch, direction: Direction, ours: Located, timeout: float
    ) -> None:
        theirs = remote.table.locate(batch.theirs, batch.lengths)
        if theirs.which[at := theirs.which.argmin()] == NOWHERE:
            raise _OutsideError(
                f"peer {remote.peer.name!r} has no registered region that holds all the "
                f"{batch.lengths[at]} bytes at {int(batch.theirs[at]) % 2**64:#x}"
            )
        if in_this_process(remote.peer):
            batch.check_sides_apart()
        src, dst = (ours, theirs) if direction is PUSH else (theirs, ours)
        await move(self._lowlevel, direction, src, dst, batch, timeout)

    @contextlib.asynccontextmanager
    async def _borrowed(self, loose: Sequence[Pointer]) -> AsyncIterator[list[Region]]:
        """The originals take local memory that was never registered. Peers cannot name it."""
        engine = self._lowlevel.engine
        loans: list[Region] = []
        try:
            for pointer in loose:
                loans.append(engine.register_region(f"unregistered #{next(self._loans)}", pointer))
            yield loans
        finally:
            if loans:
                await asyncio.gather(*map(engine.unregister, loans), return_exceptions=True)


class _OutsideError(InvalidArgumentError, NotFoundError):
    """A piece lies in none of the peer's regions."""
