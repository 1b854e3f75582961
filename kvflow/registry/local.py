"""The registry of one process, shared by all its threads and loops."""

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncIterator, Callable
from typing import NoReturn

from .session import Session
from .table import Seat, Table
from .view import KeptView


class _Shared:
    def __init__(self) -> None:
        self.table = Table()
        # Reentrant, since the garbage collector may end an abandoned session at any point.
        self.lock = threading.RLock()


_shared = _Shared()


def _start_afresh() -> None:
    global _shared
    _shared.lock = threading.RLock()  # Its holder may be a thread that the child does not have.
    _shared = _Shared()


os.register_at_fork(after_in_child=_start_afresh)


class LocalBackend:
    def __str__(self) -> str:
        return "this process's registry"

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Session]:
        session = _LocalSession()
        try:
            yield session
        finally:
            await session.leave()


class _LocalSession:
    def __init__(self) -> None:
        self._shared = _shared
        self._loop = asyncio.get_running_loop()
        self._seat = Seat(self._tell)
        self._views: dict[str, KeptView] = {}

    async def run(self) -> NoReturn:
        while True:
            await asyncio.Event().wait()  # There is no lease to keep and no contact to lose.

    async def put(self, key: str, packed: bytes) -> None:
        with self._shared.lock:
            self._shared.table.put(self._seat, key, packed)
        await self._catch_up()

    async def delete(self, key: str) -> None:
        with self._shared.lock:
            self._shared.table.delete(self._seat, key)
        await self._catch_up()

    async def watch(self, view: KeptView) -> None:
        with self._shared.lock:
            self._shared.table.watch(self._seat, view.prefix)
            entries = self._shared.table.listing(view.prefix)
            self._views[view.prefix] = view
            self._post(lambda: view.load(entries))
        await self._catch_up()

    async def unwatch(self, prefix: str) -> None:
        with self._shared.lock:
            self._shared.table.unwatch(self._seat, prefix)
            self._views.pop(prefix, None)

    async def leave(self) -> None:
        with self._shared.lock:
            self._shared.table.vacate(self._seat)

    def _tell(self, prefix: str, changes: dict[str, bytes | None]) -> None:
        if view := self._views.get(prefix):
            self._post(lambda: view.update(changes))

    def _post(self, work: Callable[[], None]) -> None:
        # Changes are posted under the lock, so every member sees them in one order.
        # A closed loop is no reason to fail another member's call. A parent's loop must not be woken.
        if self._shared is _shared:
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(work)

    async def _catch_up(self) -> None:
        reached = asyncio.Event()
        self._post(reached.set)
        await reached.wait()
