"""The registry of one process, shared by all its threads and loops."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from typing import NoReturn

from .session import Session
from .table import MemberState, Table
from .view import CachedView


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


async def connect() -> Session:
    return _LocalSession()


class _LocalSession:
    resumed = False

    def __init__(self) -> None:
        self._shared = _shared
        self._loop = asyncio.get_running_loop()
        self._member = MemberState(self._notify)
        self._views: dict[str, CachedView] = {}

    async def run(self) -> NoReturn:
        while True:
            await asyncio.Event().wait()  # There is no lease to keep and no contact to lose.

    async def put(self, key: str, packed: bytes) -> None:
        with self._shared.lock:
            self._shared.table.put(self._member, key, packed)
        await self._flush()

    async def delete(self, key: str) -> None:
        with self._shared.lock:
            self._shared.table.delete(self._member, key)
        await self._flush()

    async def watch(self, view: CachedView) -> None:
        with self._shared.lock:
            self._shared.table.watch(self._member, view.prefix)
            entries = self._shared.table.listing(view.prefix)
            self._views[view.prefix] = view
            self._post(lambda: view.load(entries))
        await self._flush()

    async def unwatch(self, prefix: str) -> None:
        with self._shared.lock:
            self._shared.table.unwatch(self._member, prefix)
            self._views.pop(prefix, None)

    async def leave(self) -> None:
        with self._shared.lock:
            self._shared.table.remove(self._member)

    aclose = leave

    def _notify(self, prefix: str, changes: dict[str, bytes | None]) -> None:
        if view := self._views.get(prefix):
            self._post(lambda: view.update(changes))

    def _post(self, work: Callable[[], None]) -> None:
        # Changes are posted under the lock, so every member sees them in one order.
        # A closed loop is no reason to fail another member's call. A parent's loop must not be woken.
        if self._shared is _shared:
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(work)

    async def _flush(self) -> None:
        """Wait until the views have every change that was posted so far."""
        reached = asyncio.Event()
        self._post(reached.set)
        await reached.wait()
