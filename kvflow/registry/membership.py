"""A member of any registry. It remembers what it holds and watches, and restores that in each session."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from .._util.log import log
from .._util.tasks import together
from ..errors import AccessDeniedError, CapacityError, ClosedError, KVFlowError, PeerLostError
from .entries import check_key, pack_value
from .session import Connect, Session
from .view import CachedView, View

_FIRST_RETRY, _MAX_RETRY = 0.02, 1.0
_LEAVE_TIMEOUT = 1.0

# Brings the registry in line with what the member wants now for one key or prefix.
_Update = tuple[Callable[[Session, str], Awaitable[None]], str]
# The error is its result: asyncio would log an exception that a cancelled caller never took.
_Waiter = asyncio.Future[KVFlowError | None]


class Membership:
    """One member's use of a registry. It reconnects by itself. Callers bound the waits by cancelling.

    One task makes all requests, so a cancelled caller cannot put them out of order.
    """

    def __init__(self, name: str, connect: Connect, lease: float) -> None:
        """`name` is the registry's in messages, and holds no password."""
        # Whether the views are being kept current. While they are not, the lease may end unnoticed.
        self.in_touch = False
        # Called when contact is made, or regained with a new lease, before anything is published again.
        self.on_contact: set[Callable[[], None]] = set()
        self._name, self._connect, self._lease = name, connect, lease
        self._held: dict[str, bytes] = {}
        self._views: dict[str, CachedView] = {}
        self._pending: dict[_Update, list[_Waiter]] = {}
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._connected = False
        self._last_error: str | None = None
        self._closed = False

    def __repr__(self) -> str:
        return f"{self._name} ({self._last_error})" if self._last_error else self._name

    @property
    def in_use(self) -> bool:
        """Whether it holds or watches anything. It connects only then."""
        return bool(self._held or self._views)

    async def publish(self, key: str, value: Any) -> None:
        """Hold a msgpack value under `key` while this member lives, through restarts of the registry.

        It returns once the registry has it and this member's own watches show it. One that fails or is
        cancelled is undone. Give each member its own keys: of two that publish one, the later takes it over.
        """
        check_key(key)
        packed, before = pack_value(value), self._held.get(key)
        self._check_open()
        self._held[key] = packed
        try:
            await self._sync((self._sync_key, key))
        except BaseException:
            if self._held.get(key) is packed:
                self._hold(key, before)
            raise

    async def withdraw(self, key: str) -> None:
        """Stop holding `key`. If the registry is down, this does not wait: the lease runs out."""
        check_key(key)
        if key not in self._held:
            return
        self._hold(key, None)
        await self._sync_if_connected((self._sync_key, key))
        for view in list(self._views.values()):
            if not self._connected and key not in self._held:
                view.update({key: None})

    async def watch(self, prefix: str, changed: Callable[[View], None]) -> Callable[[], None]:
        """Call `changed` with the whole view: before this returns, then after changes. Gives a way to stop.

        While the registry is down, the last view stands. After it has lost its state, entries stay for one
        lease, which is the time that their members have to come back.
        """
        check_key(prefix, prefix=True)
        self._check_open()
        view, token = self._views.setdefault(prefix, CachedView(prefix, self._lease)), object()
        view.watchers[token] = changed

        def stop() -> None:
            if view.watchers.pop(token, None) is not None and not view.watchers:
                view.pause_expiry()
                del self._views[prefix]
                self._schedule((self._sync_view, prefix))

        try:
            if view.loaded:
                view.notify(changed)
            else:
                await self._sync((self._sync_view, prefix))
        except BaseException:
            stop()
            raise
        return stop

    async def close(self) -> None:
        """Withdraw everything, and let go of every task and connection."""
        first, self._closed = not self._closed, True
        try:
            if first:
                self._forget_everything()
                await self._sync_if_connected((self._leave, ""))
        finally:
            if self._task:
                self._task.cancel()
                await asyncio.wait([self._task])

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"this member has left {self._name}")

    def _forget_everything(self) -> None:
        self._answer_all(ClosedError(f"this member has left {self._name}"))
        for view in self._views.values():
            view.watchers.clear()
            view.pause_expiry()
        self._views.clear()
        self._held.clear()
        self._pending.clear()

    def _hold(self, key: str, packed: bytes | None) -> None:
        if packed is None:
            del self._held[key]
        else:
            self._held[key] = packed
        self._schedule((self._sync_key, key))

    def _schedule(self, update: _Update) -> list[_Waiter]:
        self._wake.set()
        return self._pending.setdefault(update, [])

    async def _sync(self, update: _Update) -> None:
        waiter: _Waiter = asyncio.get_running_loop().create_future()
        self._schedule(update).append(waiter)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._stay_connected(), name="kvflow-registry")
        try:
            error = await waiter
        finally:
            with contextlib.suppress(KeyError, ValueError):
                self._pending[update].remove(waiter)
        if error:
            raise error._during(f"using {self._name}")

    async def _sync_if_connected(self, update: _Update) -> None:
        if self._connected:
            with contextlib.suppress(KVFlowError, TimeoutError):
                async with asyncio.timeout(_LEAVE_TIMEOUT):
                    await self._sync(update)

    def _answer_all(self, error: KVFlowError | None) -> None:
        for waiters in self._pending.values():
            _answer(waiters, error)

    async def _stay_connected(self) -> None:
        loop, pause = asyncio.get_running_loop(), _FIRST_RETRY
        # Well within a lease, which is how long the others wait for this member after a restart.
        longest = min(_MAX_RETRY, self._lease / 4)
        while self.in_use:
            began = loop.time()
            try:
                async with contextlib.aclosing(await self._connect()) as session:
                    await self._use(session)
            except KVFlowError as error:
                self._report(error)
            pause = _FIRST_RETRY if loop.time() - began > self._lease else min(2 * pause, longest)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
        self._answer_all(None)

    def _report(self, error: KVFlowError) -> None:
        if final := type(error) is not PeerLostError or self._closed:
            self._answer_all(error)
        # An outage is logged once, though its cause changes, as from a reset to a refused connection.
        if self._last_error is None or (final and str(error) != self._last_error):
            if any(view.loaded for view in self._views.values()):
                log.warning("out of touch with %s, and keeping the last view: %s", self._name, error)
            elif not final:
                log.warning("waiting for %s: %s", self._name, error)
        self._last_error = str(error)

    def _announce_contact(self) -> None:
        """Not a part of `_use`, whose frame would keep the last callback's owner for the whole session."""
        for callback in self.on_contact:
            callback()

    async def _use(self, session: Session) -> None:
        if not session.resumed:
            self._announce_contact()
        # Views go first, so that a publish that was waiting shows in them when it returns.
        first = [*((self._sync_view, prefix) for prefix in self._views), (self._mark_in_touch, "")]
        self._pending = {update: [] for update in first} | self._pending
        for key in self._held:
            self._schedule((self._sync_key, key))
        self._connected = True
        try:
            await together([session.run, lambda: self._send_updates(session)])
        finally:
            self._connected = self.in_touch = False
            for view in self._views.values():
                view.pause_expiry()

    async def _mark_in_touch(self, session: Session, _: str) -> None:
        self.in_touch = True

    async def _send_updates(self, session: Session) -> NoReturn:
        while True:
            while not self._pending:
                if self._last_error:
                    log.info("in touch with %s again", self._name)
                self._last_error = None
                self._wake.clear()
                await self._wake.wait()
            step, name = update = next(iter(self._pending))
            waiters = self._pending.pop(update)
            try:
                await step(session, name)
            except BaseException as error:
                if isinstance(error, AccessDeniedError | CapacityError) and waiters:
                    _answer(waiters, error)
                    continue
                self._schedule(update).extend(waiters)
                if self._closed:
                    self._answer_all(ClosedError("this member has left"))
                raise
            _answer(waiters, None)

    async def _sync_key(self, session: Session, key: str) -> None:
        await (session.put(key, self._held[key]) if key in self._held else session.delete(key))

    async def _sync_view(self, session: Session, prefix: str) -> None:
        await (session.watch(self._views[prefix]) if prefix in self._views else session.unwatch(prefix))

    async def _leave(self, session: Session, _: str) -> None:
        await session.leave()


def _answer(waiters: list[_Waiter], error: KVFlowError | None) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(error)
