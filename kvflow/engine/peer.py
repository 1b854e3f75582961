"""The other end of a link."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from .._native import Call, Grant
from .._util.schema import Count, Schema
from .._util.time import deadline, seconds, timeout_or
from ..control.handshake import unpack
from ..errors import KVFlowError
from ..memory.geometry import peers_geometry
from ..memory.handles import Cache, Owner, Region
from .negotiation import Agreement
from .operations import Operations
from .settings import check_name

_Region = tuple[str, bytes, Count]
_FOUND = {"cache": Schema("its answer", tuple[str, bytes, bytes]), "region": Schema("its answer", _Region)}
_REGIONS = Schema("its answer", dict[str, _Region])


class Peer:
    """One link to one run of another engine. Once the link ends, so do this object and its handles.

    `transport` is the best that the link has now; `Transfer.transport` says which one moved the bytes.
    `encrypted` says whether all that the link carries is, which takes `tcp` as its only transport.

    Look-ups are answered by the peer's event loop, and cancelling one changes nothing. Each raises
    InvalidArgumentError for a wrong argument, PeerLostError if the link ends, ProtocolError for a malformed
    answer, DeadlineError after `timeout`, and ClosedError once this engine is closed.
    """

    def __init__(
        self, operations: Operations, name: str, incarnation: str, agreement: Agreement, in_process: bool
    ) -> None:
        link, self._link_token, self.transport, self.encrypted = agreement
        self.name = name
        self._incarnation = incarnation
        self._operations = operations
        self._owner = Owner(operations.core, link, name, in_process)
        self._listens_at: set[str] = set()  # As far as is known. Linking there again needs no dial.
        self._ended = asyncio.Event()

    def __repr__(self) -> str:
        closed = ", closed" if self._ended.is_set() else ""
        return f"<kvflow peer {self.name!r} over {self.transport}{closed}>"

    async def cache(self, name: str, *, wait: float = 0, timeout: float | None = None) -> Cache:
        """Look up one of the peer's caches, giving it up to `wait` seconds to register it.

        The handle works until the peer unregisters the cache or the link ends. The default `timeout` is the
        engine's plus `wait`.

        Raises:
            NotFoundError: the peer has no cache of that name, after `wait`.
            AccessDeniedError: it is private.
            CapacityError: too many look-ups already wait there, or the link carries too many calls.
        """
        access, grant, geometry = await self._look_up("cache", name, wait, timeout)
        return Cache(name, access, self._owner, Grant.decode(grant), access == "rw", peers_geometry(geometry))

    async def region(self, name: str, *, wait: float = 0, timeout: float | None = None) -> Region:
        """Look up one of the peer's regions, as `cache` does."""
        return self._region(name, *await self._look_up("region", name, wait, timeout))

    async def regions(self, *, timeout: float | None = None) -> dict[str, Region]:
        """Give the regions that the peer has open now, by name. Private ones are left out.

        Raises:
            CapacityError: the list takes more than 32 MiB, or the link carries too many calls.
        """
        limit = self._operations.timeout(timeout)
        found = await self._ask("listing the regions of", ["regions"], limit, shape=_REGIONS)
        return {name: self._region(name, *description) for name, description in found.items()}

    async def closed(self, *, timeout: float | None = None) -> None:
        """Wait until the link has ended, for any reason. Cancelling this leaves the link alone.

        Raises:
            DeadlineError: `timeout` passed first. There is no default.
        """
        if not self._ended.is_set():
            self._operations.core.check()
        async with deadline(timeout_or(timeout), lambda: f"waiting for peer {self.name!r} to close"):
            await self._ended.wait()

    def _region(self, name: str, access: str, grant: bytes, nbytes: int) -> Region:
        return Region(name, access, self._owner, Grant.decode(grant), access == "rw", nbytes)

    async def _look_up(self, kind: str, name: str, wait: float, timeout: float | None) -> Any:
        wait = seconds(wait, "wait")
        limit = timeout_or(timeout, wait + self._operations.timeout(None))
        query = ["find", kind, check_name(name, f"a {kind}'s name"), wait]
        return await self._ask(f"looking up {kind} {name!r} of", query, limit, name, _FOUND[kind])

    async def _ask(
        self,
        doing: str,
        query: Sequence[object],
        timeout: float,
        name: str | None = None,
        shape: Schema | None = None,
    ) -> Any:
        packed = msgpack.packb(query)
        return await self._call(doing, Call.QUERY, packed, timeout, name, shape.unpack if shape else unpack)

    async def _call(
        self,
        doing: str,
        kind: Call,
        payload: bytes,
        timeout: float,
        name: str | None = None,
        decode: Callable[[bytes], Any] = bytes,
    ) -> Any:
        try:
            operation = self._operations.core.call(self._owner.link, kind, payload, timeout)
            return decode((await self._operations.finish(operation)).payload)
        except KVFlowError as error:
            raise error._during(f"{doing} peer {self.name!r}", peer=self.name, name=name) from error.__cause__
