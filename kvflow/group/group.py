"""`kvflow.Group`."""

import asyncio
import os
from collections.abc import Awaitable
from typing import Any, Self

from .._util.sizes import whole_number
from .._util.time import timeout_or
from ..control.address import AddressLike
from ..engine.mailbox import pack_message
from ..errors import ClosedError, InvalidArgumentError
from .calls import Calls
from .guest import Guest
from .host import Host
from .messages import ALL_GATHER, BARRIER, BROADCAST, NOTHING, START, failure, pack_share, unpack_result
from .options import Options

_NOT_RUNNING = "the group is not started, is closed, or belongs to the parent of a fork"


class Group:
    """One rank of `size` that meet at `address`, where rank 0 listens. Use it from the loop that started it.

    Every rank makes the same calls in the same order: the nth to begin on each belongs to round n. A call
    that times out or is cancelled fails its round with DeadlineError on the other ranks, and the group
    goes on. A rank that dies or leaves (PeerLostError), or calls that differ (InvalidArgumentError), end
    the group. Every awaitable takes `timeout=` in seconds, which defaults to the group's.
    """

    def __init__(
        self,
        address: AddressLike,
        *,
        rank: int,
        size: int,
        secret: str | bytes | None = None,
        insecure: bool = False,
        timeout: float | None = 30,
    ) -> None:
        self._options = Options.checked(address, rank, size, secret, insecure, timeout)
        self._pid = os.getpid()
        self._parts: tuple[Calls, Host | Guest] | None = None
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
        """Return once every rank has joined, in any order. A group runs once, and a failure closes it."""
        limit = timeout_or(timeout, self._options.timeout)
        if self._closing or (self._joining and self._pid != os.getpid()):
            raise ClosedError("the group is closed, or belongs to the parent of a fork; make a new one")
        if self._joining is None:
            calls = Calls()
            role = Guest(self._options, calls) if self.rank else Host(self._options, calls)
            self._pid, self._parts = os.getpid(), (calls, role)
            self._joining = asyncio.create_task(self._join(calls, role, limit), name="kvflow-group-join")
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
        """Leave, which fails the calls that still need this rank. Rank 0 first sends the results it owes."""
        limit = timeout_or(timeout, self._options.timeout)
        if self._joining and self._pid != os.getpid():
            return
        if self._closing:
            await self._closing.wait()
            return
        self._closing, self._joined = asyncio.Event(), False
        try:
            if self._parts and self._parts[0].loop.is_closed():
                self._parts = self._joining = None  # Its sockets close as they are collected.
            if self._parts and self._joining:
                calls, role = self._parts
                self._joining.cancel()
                calls.end(failure(ClosedError, "the group was closed", None))
                await role.close(limit)
                await asyncio.wait([self._joining])
        finally:
            self._closing.set()

    async def barrier(self, *, timeout: float | None = None) -> None:
        """Return once every rank has called it."""
        await self._call(BARRIER, 0, NOTHING, timeout)

    async def all_gather(self, value: object, *, timeout: float | None = None) -> list[Any]:
        """Give every rank's msgpack value, in order of rank."""
        share = pack_share(value, self._options.size)
        values: list[Any] = unpack_result(await self._call(ALL_GATHER, 0, share, timeout))
        return values

    async def broadcast(self, value: object = None, root: int = 0, *, timeout: float | None = None) -> Any:
        """Give a copy of `root`'s msgpack value once every rank has called it. Other values are ignored."""
        root = whole_number(root, "root", 0, self.size - 1)
        packed = pack_message(value) if root == self.rank else NOTHING
        return unpack_result(await self._call(BROADCAST, root, packed, timeout))

    async def _join(self, calls: Calls, role: Host | Guest, timeout: float) -> None:
        end = calls.loop.time() + timeout
        await role.open(timeout)
        await calls.make(role.post, START, 0, NOTHING, max(end - calls.loop.time(), 0))
        self._joined = True

    def _call(self, collective: str, root: int, value: bytes, timeout: float | None) -> Awaitable[bytes]:
        if not (self._joined and self._parts):
            raise ClosedError(_NOT_RUNNING)
        calls, role = self._parts
        if asyncio.get_running_loop() is not calls.loop:
            if self._pid != os.getpid():
                raise ClosedError(_NOT_RUNNING)
            raise InvalidArgumentError("the group belongs to another event loop; use kvflow.blocking.Group")
        return calls.make(role.post, collective, root, value, timeout_or(timeout, self._options.timeout))
