"""An issuer's handles on its offers and reservations."""

import asyncio
from collections import Counter
from collections.abc import Coroutine, Generator, Sequence
from typing import Any, ClassVar, Literal, cast

from ..._native import Operation
from ..._native.binding import renew_lease
from ..._util.time import deadline, seconds, timeout_or
from ...errors import ExpiredError, InvalidArgumentError, KVFlowError
from ...memory.geometry import layer_key
from ...memory.layout import LayerKey
from ...memory.selection import Selection
from ..operations import Operations
from .selections import name_hash
from .waiting import Wait

Outcome = Literal["done", "declined", "expired", "revoked", "failed"]


class Lease(Coroutine[Any, Any, Outcome]):
    """What an `Offer` and a `Reservation` share. `ticket` is the text that opens its blocks to a peer.

    It ends exactly once, whatever peers do, and from then on its blocks are safe to reuse. Dropping the
    handle does not end it. Any number of tasks on the engine's loop may wait for it, with no default timeout.
    Until it has ended, its calls raise ClosedError in a forked child, and its waits do on another loop.
    """

    _kind: ClassVar[str]

    def __init__(self, operations: Operations, operation: Operation, ticket: str) -> None:
        self.ticket = ticket
        self._operations = operations
        self._operation = operation
        self._key = ticket.rpartition("/")[2].encode()
        self._tasks: dict[object, Coroutine[Any, Any, Outcome]] = {}

    def __repr__(self) -> str:
        return f"<kvflow {self._kind}, {self.outcome or 'open'}>"

    def __await__(self) -> Generator[Any, None, Outcome]:
        return self.wait().__await__()

    # It is itself a coroutine, so that a task made from it revokes even if cancelled before its first step.

    def send(self, value: Any) -> Any:
        return self._step("send", value)

    def throw(self, *error: Any) -> Any:
        return self._step("throw", *error)

    def close(self) -> None:
        pass

    @property
    def outcome(self) -> Outcome | None:
        """None until the end, and then fixed: "done", "declined", "failed", "expired" or "revoked"."""
        return cast(Outcome, self._operation.payload.decode()) if self._operation.ended else None

    def renew(self, ttl: float) -> None:
        """Set the expiry to `ttl` seconds from now, whether that is sooner or later than it was.

        Raises:
            ExpiredError: it has ended.
            InvalidArgumentError: `ttl` is not a number above 0.
        """
        ttl = seconds(ttl, "ttl", positive=True)
        if self._operation.ended:
            raise self._expired_error()
        renew_lease(self._operations.core, self._key, ttl)

    async def revoke(self, *, timeout: float | None = None) -> Outcome:
        """End it now, unless it has ended, and give its outcome. Peers' transfers that are under way fail.

        This waits for this process's own threads to leave the blocks, and for no peer. Neither `timeout` nor
        cancelling cuts that wait short, so the blocks are safe to reuse however it exits.
        """
        timeout_or(timeout)
        self._operations.core.cancel(self._operation)
        return await self._wait_for_end(None)

    def wait(self, *, timeout: float | None = None) -> Coroutine[Any, Any, Outcome]:
        """Wait for the end and give the outcome, as awaiting the handle does.

        Cancelling this, or its timing out, revokes, and it exits only once the blocks are safe to reuse.

        Raises:
            DeadlineError: `timeout` passed.
            ExpiredError: a reservation was declined, expired or was revoked.
            PeerLostError: a sender to a reservation failed.
            DeviceError: the stream that a reservation waited for failed.
        """
        return Wait(self._result(timeout), lambda: self._operations.fence_now(self._operation))

    def _step(self, how: str, *arguments: Any) -> Any:
        task = asyncio.current_task()
        waiting = self._tasks.pop(task, None) or self.wait()
        suspended_on = getattr(waiting, how)(*arguments)
        self._tasks[task] = waiting
        return suspended_on

    async def _result(self, timeout: float | None) -> Outcome:
        return await self._wait_for_end(timeout)

    async def _wait_for_end(self, timeout: float | None) -> Outcome:
        if not self._operation.ended:
            self._operations.core.check()
            async with deadline(timeout_or(timeout), lambda: f"waiting for the {self._kind}, now revoked"):
                await self._operations.wait([self._operation])
        return cast(Outcome, self.outcome)

    def _expired_error(self) -> KVFlowError:
        return ExpiredError(f"the {self._kind} has ended ({self.outcome})")


class Offer(Lease):
    """Blocks that are held for readers, from `Engine.offer`. Do not write to them until it has ended.

    `await offer` gives the outcome, once the blocks are free again. No outcome raises, not even "failed".
    """

    _kind = "offer"


class Reservation(Lease):
    """Blocks that senders may fill, from `Engine.reserve`. `await slot` raises unless everything has arrived.

    Until it has ended, do not write to the blocks, and read only the layers for which `layer` has returned.
    Afterwards nothing more is written to them. Unless it is "done", the other layers' contents are undefined.
    """

    _kind = "reservation"

    def __init__(
        self, operations: Operations, operation: Operation, ticket: str, wanted: Sequence[Selection]
    ) -> None:
        super().__init__(operations, operation, ticket)
        self._wanted = [selection._holding for selection in wanted]
        self._arrivals: Counter[int] = Counter()
        self._waiters: dict[int, set[asyncio.Future[None]]] = {}

    async def _result(self, timeout: float | None) -> Outcome:
        if await self._wait_for_end(timeout) != "done":
            raise self._failure()
        return "done"

    async def layer(self, key: LayerKey, *, timeout: float | None = None) -> None:
        """Wait for every head and token of one layer, in each cache that has it. It may then be read.

        Neither cancelling this nor its timing out revokes.

        Raises:
            InvalidArgumentError: the reservation has no such layer.
            DeadlineError: `timeout` passed.
            ExpiredError, PeerLostError, DeviceError: the reservation ended first, as for `wait`.
        """
        key, limit = layer_key(key), timeout_or(timeout)
        holdings = [holding for holding in self._wanted if key in holding.layers]
        if not holdings:
            raise InvalidArgumentError(f"the reservation has no layer {key!r}")
        name, caches = name_hash(key), sum(bool(holding.tokens) for holding in holdings)
        async with deadline(limit, lambda: f"waiting for layer {key!r}"):
            while self._arrivals[name] < caches:
                if self._operation.ended:
                    raise self._failure()._during(f"waiting for layer {key!r}")
                await self._wait_for_arrival(name)

    async def _wait_for_arrival(self, name: int) -> None:
        self._operations.core.check()
        waiter, waiters = asyncio.get_running_loop().create_future(), self._waiters.setdefault(name, set())
        waiters.add(waiter)
        self._operation.wake(waiter)
        try:
            await waiter
        finally:
            waiters.discard(waiter)

    def _arrived(self, name: int) -> None:
        self._arrivals[name] += 1
        for waiter in self._waiters.pop(name, ()):
            if not waiter.done():
                waiter.set_result(None)

    def _failure(self) -> KVFlowError:
        error = self._operation.error
        return self._expired_error() if error is None else error._during("the reservation failed")
