"""An issuer's handles on its offers and reservations."""

import asyncio
from collections import Counter
from collections.abc import Coroutine, Generator, Sequence
from typing import Any, ClassVar, Literal, cast

from ..._native import Operation
from ..._util.time import deadline, seconds, timeout_or
from ...errors import ExpiredError, InvalidArgumentError, KVFlowError
from ...memory.geometry import layer_key
from ...memory.layout import LayerKey
from ...memory.selection import Selection
from ..operations import Operations
from .waiting import Wait
from .wire import hashed

Outcome = Literal["done", "declined", "expired", "revoked", "failed"]


class Lease(Coroutine[Any, Any, Outcome]):
    """It ends exactly once, whatever peers do, and from then on its blocks are safe to reuse."""

    _kind: ClassVar[str]

    def __init__(self, operations: Operations, operation: Operation, ticket: str, key: bytes) -> None:
        self.ticket = ticket
        self._operations = operations
        self._operation = operation
        self._key = key
        self._tasks: dict[object, Coroutine[Any, Any, Outcome]] = {}

    def __repr__(self) -> str:
        return f"<kvflow {self._kind}, {self.outcome or 'open'}>"

    def __await__(self) -> Generator[Any, None, Outcome]:
        return self.wait().__await__()

    # It is a coroutine, for any number of tasks, so that `gather` and `wait_for` need not wrap it.

    def send(self, value: Any) -> Any:
        return self._step("send", value)

    def throw(self, *error: Any) -> Any:
        return self._step("throw", *error)

    def close(self) -> None:
        pass

    @property
    def outcome(self) -> Outcome | None:
        """None until the end, and then fixed."""
        return cast(Outcome, self._operation.payload.decode()) if self._operation.ended else None

    def renew(self, ttl: float) -> None:
        """Expire `ttl` seconds from now. Raises ExpiredError if it has ended."""
        ttl = seconds(ttl, "ttl", positive=True)
        if self._operation.ended:
            raise self._lapsed()
        self._operations.core.renew(self._key, ttl)

    async def revoke(self, *, timeout: float | None = None) -> Outcome:
        """End it now, unless it has ended. This waits for this process's own threads, and for no peer."""
        timeout_or(timeout)
        self._operations.core.cancel(self._operation)
        return await self._ending(None)

    def wait(self, *, timeout: float | None = None) -> Coroutine[Any, Any, Outcome]:
        """What awaiting the handle does. Cancelling this, or its timing out, revokes."""
        return Wait(self._result(timeout), lambda: self._operations.fence_now(self._operation))

    def _step(self, how: str, *arguments: Any) -> Any:
        task = asyncio.current_task()
        waiting = self._tasks.pop(task, None) or self.wait()
        suspended_on = getattr(waiting, how)(*arguments)
        self._tasks[task] = waiting
        return suspended_on

    async def _result(self, timeout: float | None) -> Outcome:
        return await self._ending(timeout)

    async def _ending(self, timeout: float | None) -> Outcome:
        if not self._operation.ended:
            self._operations.core.check()
            async with deadline(timeout_or(timeout), lambda: f"waiting for the {self._kind}, now revoked"):
                await self._operations.wait([self._operation])
        return cast(Outcome, self.outcome)

    def _lapsed(self) -> KVFlowError:
        return ExpiredError(f"the {self._kind} has ended ({self.outcome})")


class Offer(Lease):
    """Blocks that are held for readers. `await offer` gives the outcome, once they are free again."""

    _kind = "offer"


class Reservation(Lease):
    """Blocks that senders may fill. `await slot` raises unless everything has arrived."""

    _kind = "reservation"

    def __init__(
        self,
        operations: Operations,
        operation: Operation,
        ticket: str,
        key: bytes,
        wanted: Sequence[Selection],
    ) -> None:
        super().__init__(operations, operation, ticket, key)
        self._wanted = [selection._holding for selection in wanted]
        self._arrivals: Counter[int] = Counter()
        self._sleepers: dict[int, set[asyncio.Future[None]]] = {}

    async def _result(self, timeout: float | None) -> Outcome:
        if await self._ending(timeout) != "done":
            raise self._failure()
        return "done"

    async def layer(self, key: LayerKey, *, timeout: float | None = None) -> None:
        """Wait for every head and token of one layer. Cancelling this does not revoke."""
        key, limit = layer_key(key), timeout_or(timeout)
        holdings = [holding for holding in self._wanted if key in holding.layers]
        if not holdings:
            raise InvalidArgumentError(f"the reservation has no layer {key!r}")
        name, groups = hashed(key), sum(bool(holding.tokens) for holding in holdings)
        async with deadline(limit, lambda: f"waiting for layer {key!r}"):
            while self._arrivals[name] < groups:
                if self._operation.ended:
                    raise self._failure()._during(f"waiting for layer {key!r}")
                await self._sleep(name)

    async def _sleep(self, name: int) -> None:
        self._operations.core.check()
        sleeper, sleepers = asyncio.get_running_loop().create_future(), self._sleepers.setdefault(name, set())
        sleepers.add(sleeper)
        self._operation.wake(sleeper)
        try:
            await sleeper
        finally:
            sleepers.discard(sleeper)

    def _arrived(self, name: int) -> None:
        self._arrivals[name] += 1
        for sleeper in self._sleepers.pop(name, ()):
            if not sleeper.done():
                sleeper.set_result(None)

    def _failure(self) -> KVFlowError:
        error = self._operation.error
        return self._lapsed() if error is None else error._during("the reservation failed")
