"""`kvflow.Group`."""

import asyncio
import os
from collections.abc import Awaitable
from typing import Any, Self

from .._util.sizes import whole_number
from .._util.time import timeout_or
from ..control.address import AddressLike
from ..control.secret import SecretLike
from ..control.trust import Encrypt, Trust
from ..engine.mailbox import pack_message
from ..errors import ClosedError, InvalidArgumentError
from .coordinator import Coordinator
from .messages import ALL_GATHER, BARRIER, BROADCAST, NOTHING, START, failure, pack_gathered, unpack_result
from .options import Options
from .participant import Participant
from .pending import PendingCollectives

_NOT_RUNNING = "the group is not started, is closed, or belongs to the parent of a fork"


class Group:
    """One rank of `size` that meet at `address`, where rank 0 listens. Use it from the loop that started it.

    `secret`, `insecure` and `encrypt` are as for `Engine`. Every awaitable takes `timeout=` in seconds, which
    defaults to the group's. A bad option raises InvalidArgumentError.

    Every rank makes the same collectives in the same order: the nth to begin on each belongs to round n.
    They may overlap. One that times out or is cancelled uses up its round, which fails with DeadlineError on
    the other ranks unless it had just completed, and the group goes on. A value is copied before its call
    first waits, and each result is a new object.

    Every collective raises these, with the rank at fault, if any, as the error's `peer`:
        DeadlineError: the round timed out or was cancelled on some rank.
        PeerLostError: a rank died or left. Every later call fails too.
        InvalidArgumentError: the ranks made different calls, and every later call fails too. Or an
            argument is wrong or the call came from another loop, and it uses no round.
        CapacityError: 4,096 calls already wait on this rank, and this one uses no round. Or rank 0 has no
            memory for the round's result.
        ClosedError: the group is not started, is closed, or belongs to the parent of a fork.
    """

    def __init__(
        self,
        address: AddressLike,
        *,
        rank: int,
        size: int,
        secret: SecretLike = None,
        insecure: bool = False,
        encrypt: Encrypt = None,
        timeout: float | None = 30,
    ) -> None:
        self._options = Options(address, rank, size, Trust(secret, insecure, encrypt), timeout)
        self._pid = os.getpid()
        self._running: tuple[PendingCollectives, Coordinator | Participant] | None = None
        self._joining: asyncio.Task[None] | None = None
        self._joined = False
        self._closing: asyncio.Event | None = None

    def __repr__(self) -> str:
        return f"<kvflow group at {self._options.address}, rank {self.rank} of {self.size}>"

    @property
    def rank(self) -> int:
        return self._options.rank

    @property
    def size(self) -> int:
        return self._options.size

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self, *, timeout: float | None = None) -> Self:
        """Join, and give this group once every rank has. Ranks may start in any order.

        A group runs once. Cancelling this call, or a failure to join, closes it.

        Raises:
            DeadlineError: rank 0 could not be reached, or some rank did not join, in time.
            InvalidArgumentError: two members have one rank, sizes differ, or rank 0 cannot listen.
            AccessDeniedError: the secrets differ, or with no secret the OS users do.
            PeerLostError: a rank that had joined died or left.
            ProtocolError: what listens at the address is not a group of this protocol version.
            CapacityError: this process has no descriptor left.
            ClosedError: the group is closed, or belongs to the parent of a fork.
        """
        limit = timeout_or(timeout, self._options.timeout)
        if self._closing or (self._joining and self._pid != os.getpid()):
            raise ClosedError("the group is closed, or belongs to the parent of a fork; make a new one")
        if self._joining is None:
            pending = PendingCollectives()
            role = Participant(self._options, pending) if self.rank else Coordinator(self._options, pending)
            self._pid, self._running = os.getpid(), (pending, role)
            self._joining = asyncio.create_task(self._join(pending, role, limit), name="kvflow-group-join")
        try:
            await self._joining
        except BaseException as error:
            caller = asyncio.current_task()
            interrupted = isinstance(error, asyncio.CancelledError) and caller and not caller.cancelling()
            await self.close()
            if interrupted:
                raise ClosedError("the group was closed while it was starting") from None
            raise
        return self

    async def close(self, *, timeout: float | None = None) -> None:
        """Leave. Waiting calls raise ClosedError on this rank, and PeerLostError on the others.

        Rank 0 first sends the results of completed rounds. At the timeout, or if this call is cancelled, it
        drops what is unsent; the timeout raises nothing. Closing again only waits for the first close.
        """
        limit = timeout_or(timeout, self._options.timeout)
        if self._joining and self._pid != os.getpid():
            return
        if self._closing:
            await self._closing.wait()
            return
        self._closing, self._joined = asyncio.Event(), False
        try:
            if self._running and self._running[0].loop.is_closed():
                self._running = self._joining = None  # Its sockets close as they are collected.
            if self._running and self._joining:
                pending, role = self._running
                self._joining.cancel()
                pending.end(failure(ClosedError, "the group was closed", None))
                await role.close(limit)
                await asyncio.wait([self._joining])
        finally:
            self._closing.set()

    async def barrier(self, *, timeout: float | None = None) -> None:
        """Return once every rank has called it. The class gives the errors, and what cancelling does."""
        await self._call(BARRIER, 0, NOTHING, timeout)

    async def all_gather(self, value: object, *, timeout: float | None = None) -> list[Any]:
        """Give every rank's value, in order of rank. The class gives other errors, and what cancelling does.

        Raises:
            InvalidArgumentError: `value` is not a msgpack value, or packs to more than 1 MiB or more than
                1 GiB / size².
        """
        packed = pack_gathered(value, self._options.size)
        values: list[Any] = unpack_result(await self._call(ALL_GATHER, 0, packed, timeout))
        return values

    async def broadcast(self, value: object = None, root: int = 0, *, timeout: float | None = None) -> Any:
        """Give a copy of `root`'s value, once every rank has called it. The other ranks' values are ignored.

        The class gives other errors, and what cancelling does.

        Raises:
            InvalidArgumentError: `root` is not a rank, or on the root `value` is not a msgpack value or
                packs to more than 1 MiB.
        """
        root = whole_number(root, "root", 0, self.size - 1)
        packed = pack_message(value) if root == self.rank else NOTHING
        return unpack_result(await self._call(BROADCAST, root, packed, timeout))

    async def _join(
        self, pending: PendingCollectives, role: Coordinator | Participant, timeout: float
    ) -> None:
        end = pending.loop.time() + timeout
        await role.open(timeout)
        await pending.run(role.post, START, 0, NOTHING, max(end - pending.loop.time(), 0))
        self._joined = True

    def _call(self, collective: str, root: int, value: bytes, timeout: float | None) -> Awaitable[bytes]:
        if not (self._joined and self._running):
            raise ClosedError(_NOT_RUNNING)
        pending, role = self._running
        if asyncio.get_running_loop() is not pending.loop:
            if self._pid != os.getpid():
                raise ClosedError(_NOT_RUNNING)
            raise InvalidArgumentError("the group belongs to another event loop; use kvflow.blocking.Group")
        return pending.run(role.post, collective, root, value, timeout_or(timeout, self._options.timeout))
