"""Forms a group among ranks that know only the config store."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from typing import Self

from ..._util.sizes import whole_number
from ..._util.time import deadline, timeout_or
from ...control.address import Address, host_towards, parse_address, resolve
from ...control.trust import Trust
from ...errors import PeerLostError
from ...group import Group
from ...group.messages import MAX_RANKS
from ...registry import View, membership_of
from .._endpoints import registry_url

_LEASE = 10


class Rendezvous:
    """Rank 0 hosts `group` on a free port, which it lists in the store until every rank has come."""

    group: Group

    def __init__(self, store: Address, number: int, rank: int, size: int) -> None:
        self._size = whole_number(size, "rank_size", 1, MAX_RANKS)
        self._rank = whole_number(rank, "rank_id", 0, size - 1)
        self._store, self._url = store, registry_url(f"tcp://{store}")
        self._prefix = f"memfabric/shm/{number}/"
        self._stack = contextlib.AsyncExitStack()

    async def start(self, *, timeout: float | None = None) -> Self:
        member = membership_of(self._url, Trust(), _LEASE)
        listed: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def changed(view: View) -> None:
            if "host" in view and not listed.done():
                listed.set_result(view["host"])

        try:
            async with deadline(timeout_or(timeout), lambda: f"meeting the other ranks through {member}"):
                await member.watch(self._prefix, changed)
                if self._rank:
                    host = parse_address(await listed)
                    await self._join(str(self._store._replace(port=host.port) if host.wildcard else host))
                else:
                    with await self._free_port() as address:
                        await member.publish(f"{self._prefix}host", address)
                        await self._join(address)
                    await member.withdraw(f"{self._prefix}host")
                # A rank that went on now might create this id again, and find the old address.
                await self.group.barrier()
        finally:
            await member.close()
        return self

    async def close(self, *, timeout: float | None = None) -> None:
        await self._stack.aclose()

    async def _join(self, address: str) -> None:
        group = Group(address, rank=self._rank, size=self._size, timeout=None)
        self.group = await self._stack.enter_async_context(group)

    async def _free_port(self) -> contextlib.AbstractContextManager[str]:
        """On the interface that leads to the store, or on all if the store listens on all of this host's."""
        try:
            family, where = min(
                await resolve(parse_address(self._url)), key=lambda found: found[0] != socket.AF_INET
            )
            host = host_towards(Address(*where[:2]))
            # A wildcard or this host's own name resolves to loopback, which other hosts cannot reach.
            if Address(host, 0).loopback and not self._store.loopback and Trust().serves_other_hosts:
                host = "0.0.0.0" if family == socket.AF_INET else "::"
            return _reserved_port(family, host)
        except OSError as error:
            raise PeerLostError(f"there is no route to the config store at {self._store}: {error}") from error


@contextlib.contextmanager
def _reserved_port(family: socket.AddressFamily, host: str) -> Iterator[str]:
    """Reserve a port. While it is bound, the kernel gives it only to a listener that asks for it."""
    with socket.socket(family) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield str(Address(host, holder.getsockname()[1]))
