"""Awaits native operations. This is the one place where cancelling waits for the fence."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from .._native import Core, Event, Operation, StreamEvent
from .._util.time import timeout_or
from ..errors import CapacityError, ClosedError, KVFlowError

Handler = Callable[[int, int, bytes, KVFlowError | None], None]

# Calls that end on the spot never suspend, so a loop of them must make way for other tasks now and then.
_MAX_TURN = 500e-6
_PYTHON_SECONDS_PER_CALL = 3e-6


class Operations:
    """Joins one native core to the running loop."""

    def __init__(self, workers: int, default_timeout: float) -> None:
        self.core = Core(workers)
        self.handlers: dict[Event, Handler] = {}
        self._default_timeout = default_timeout
        self._turn = 0.0
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.core.fileno(), self.collect)

    @property
    def at_home(self) -> bool:
        return asyncio.get_running_loop() is self._loop

    @property
    def orphaned(self) -> bool:
        """Whether the loop was closed first, so that nothing that waits on it can be woken."""
        return self._loop.is_closed()

    def timeout(self, given: float | None) -> float:
        return self._default_timeout if given is None else timeout_or(given)

    def collect(self) -> None:
        if self.core.usable:
            try:
                self._dispatch(self.core.collect())
            except BaseException:
                self._loop.call_soon(self.collect)  # Ctrl-C can come at any point, and the rest are kept.
                raise

    def close(self) -> None:
        self._loop.remove_reader(self.core.fileno())
        events = self.core.close()
        while events:
            try:
                self._dispatch(events)
            except RuntimeError:
                if not self.orphaned:
                    raise

    def _dispatch(self, events: deque[tuple[int, int, int, bytes, KVFlowError | None]]) -> None:
        while events:
            kind, link, number, payload, error = events.popleft()
            try:
                self.handlers[Event(kind)](link, number, payload, error)
            except MemoryError:
                # Its peer must not wait for what was dropped, and the other events must still be heard.
                if self.core.usable:
                    self.core.cut(link, CapacityError("out of memory"), CapacityError("it ran out of memory"))

    def succeeded(self, operation: Operation) -> bool:
        """Whether a call has succeeded on the spot, and its caller may go on with no `finish`."""
        if not operation.ended or operation.error is not None:
            return False
        turn = self._turn + operation.seconds + _PYTHON_SECONDS_PER_CALL
        if turn > _MAX_TURN:
            return False  # `finish` counts it, and makes way.
        self._turn = turn
        return True

    async def finish(self, operation: Operation) -> Operation:
        """Wait for the end and raise its error. However this exits, no memory is touched any more."""
        if not operation.ended:
            await self.wait((operation,))
        else:
            await self.make_way(operation.seconds + _PYTHON_SECONDS_PER_CALL)
        if operation.error is not None:
            raise operation.error
        return operation

    async def wait(self, operations: Sequence[Operation], *, stop_at_error: bool = True) -> Operation | None:
        """Wait until all have ended, however this exits. Gives the one whose failure stopped the rest."""
        try:
            while True:
                failed = next((each for each in operations if each.error and stop_at_error), None)
                operations = [each for each in operations if not each.ended]
                if failed or not operations:
                    break
                await self._any_ended(operations)
        except BaseException as interruption:
            await self.fence(operations, interruption)
            raise
        if operations:
            await self.fence(operations)
        return failed

    async def fence(self, operations: Sequence[Operation], interruption: BaseException | None = None) -> None:
        """Stop them, and wait for that through any cancellation, which is not lost."""
        for operation in operations:
            self.core.cancel(operation)
        cancelled = None
        try:
            for operation in operations:
                # A coroutine that is being closed may not suspend again.
                while not operation.ended and not isinstance(interruption, GeneratorExit):
                    try:
                        await self._any_ended((operation,))
                    except asyncio.CancelledError as error:
                        cancelled = error
        finally:
            for operation in operations:
                self.core.block_until_ended(operation)
        if cancelled and not isinstance(interruption, asyncio.CancelledError):
            raise cancelled

    def fence_now(self, operation: Operation) -> None:
        """The same, for a caller that cannot suspend."""
        self.core.cancel(operation)
        self.core.block_until_ended(operation)
        self.collect()

    async def wait_for_streams(self, events: Sequence[StreamEvent], timeout: float) -> float:
        """Wait for the caller's streams, and give the time that is left."""
        try:
            return max(timeout - (await self.finish(self.core.wait_for_streams(events, timeout))).seconds, 0)
        except KVFlowError as error:
            raise error._during("waiting for the caller's stream") from error.__cause__

    async def make_way(self, seconds: float) -> None:
        """Count a call that may well end without suspending."""
        self._turn += seconds
        if self._turn > _MAX_TURN:
            self._turn = 0
            await asyncio.sleep(0)

    def _any_ended(self, operations: Sequence[Operation]) -> asyncio.Future[None]:
        if not self.at_home:
            raise ClosedError("the engine belongs to the event loop that started it; start one on this loop")
        waiter = self._loop.create_future()
        for operation in operations:
            operation.wake(waiter)
        return waiter
