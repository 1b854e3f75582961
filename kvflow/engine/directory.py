"""Engines' names and addresses, kept in a registry."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from .._util.time import deadline
from ..control.address import Address, parse_address
from ..errors import InvalidArgumentError
from ..registry import Membership, View
from .settings import Settings

_PREFIX = "engines/"


class Listing(NamedTuple):
    """One run of an engine. The greatest of those with one name is the newest."""

    since: int
    incarnation: str
    address: Address


class Directory:
    def __init__(self, membership: Membership, settings: Settings) -> None:
        self._membership = membership
        self._name = settings.name
        self._key = _PREFIX + settings.incarnation
        self._since = 0
        self._view: View = {}
        self._followers: set[Callable[[], None]] = set()

    def __str__(self) -> str:
        return str(self._membership)

    async def open(self, timeout: float) -> None:
        async with deadline(timeout, lambda: f"reaching {self}"):
            await self._membership.watch(_PREFIX, self._changed)
        # Later than any namesake that is there already, whatever its host's clock says.
        namesake = self.find(self._name)
        self._since = max(time.time_ns(), namesake.since + 1 if namesake else 0)

    async def publish(self, address: str, timeout: float) -> None:
        entry = {"name": self._name, "address": address, "since": self._since}
        async with deadline(timeout, lambda: f"publishing the engine's address in {self}"):
            await self._membership.publish(self._key, entry)

    async def withdraw(self) -> None:
        await self._membership.withdraw(self._key)

    def find(self, name: str) -> Listing | None:
        found = []
        for incarnation, entry in self._view.items():
            match entry:
                case {"name": named, "address": str(address), "since": int(since)} if named == name:
                    with contextlib.suppress(InvalidArgumentError):
                        found.append(Listing(since, incarnation, parse_address(address)))
        return max(found, default=None)

    @contextlib.asynccontextmanager
    async def following(self, name: str) -> AsyncIterator[Listing | None]:
        """Give the newest listing of `name`, and abandon the block as soon as that changes."""
        listing = self.find(name)

        def check() -> None:
            if not scope.expired() and self.find(name) != listing:
                scope.reschedule(0)

        try:
            async with asyncio.timeout(None) as scope:
                self._followers.add(check)
                yield listing
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            self._followers.discard(check)

    def _changed(self, view: View) -> None:
        # A deeper key belongs to a fleet whose prefix in etcd lies under this one's.
        self._view = {key: entry for key, entry in view.items() if "/" not in key}
        for check in self._followers:
            check()
