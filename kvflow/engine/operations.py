"""Awaits native operations. On the loop, this is the one place where cancelling waits for the fence."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from .._native import Core, Event, Operation, StreamEvent, fence, run_all, submit_all
from .._util.time import timeout_or
from ..errors import CapacityError, ClosedError, KVFlowError

Handler = Callable[[int, int, bytes, KVFlowError | None], None]
# Begins an operation, given its timeout.
Submission = Callable[[float], Operation]

# Calls that end on the spot never suspend, so a run of them yields to other tasks after this many seconds.
_MAX_BUSY_SECONDS = 500e-6
_PYTHON_SECONDS_PER_CALL = 3e-6


class Operations:
    """Joins one native core to the running loop."""

    def __init__(self, workers: int, default_timeout: float) -> None:
        self.core = Core(workers)
        self.handlers: dict[Event, Handler] = {}
        self._default_timeout = default_timeout
        self._busy_seconds = 0.0
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.core.fileno(), self.collect)

    @property
    def on_own_loop(self) -> bool:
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
                self._loop.call_soon(self.collect)  # After Ctrl-C, the other events are still due.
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
                # A message or a query is lost, so its link must end. Other links' events go on.
                if self.core.usable:
                    self.core.cut(link, CapacityError("out of memory"), CapacityError("it ran out of memory"))

    def succeeded(self, operation: Operation) -> bool:
        """Whether a call has succeeded on the spot, and its caller may go on with no `finish`."""
        if not operation.ended or operation.error is not None:
            return False
        busy = self._busy_seconds + operation.seconds + _PYTHON_SECONDS_PER_CALL
        if busy > _MAX_BUSY_SECONDS:
            return False  # `finish` counts it, and yields.
        self._busy_seconds = busy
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

    async def run_all(
        self, submissions: Sequence[Submission], timeout: float
    ) -> tuple[list[Operation], Operation | None]:
        """Submit all, and `wait`. One that is refused gives a failed operation, and the rest never begin.

        `_native.run_all` is the same for a thread that blocks.
        """
        operations = submit_all(self.core, submissions, timeout)
        try:
            return operations, await self.wait(operations)
        except MemoryError:
            fence(self.core, operations)
            raise

    async def wait(self, operations: Sequence[Operation], *, stop_at_error: bool = True) -> Operation | None:
        """Wait until all have ended, however this exits. Gives the one whose failure stopped the rest."""
        try:
            while True:
                failed = next((each for each in operations if each.error and stop_at_error), None)
                operations = [each for each in operations if not each.ended]
                if failed or not operations:
                    break
                # They end roughly in order, so waiting for the last one saves waking for each.
                waiter = self._waiter_for(operations[-1])
                for each in operations[:-1] if stop_at_error else ():
                    each.wake(waiter, only_if_failed=True)
                await waiter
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
                        await self._waiter_for(operation)
                    except asyncio.CancelledError as error:
                        cancelled = error
        finally:
            fence(self.core, list(operations))
        if cancelled and not isinstance(interruption, asyncio.CancelledError):
            raise cancelled

    def fence_now(self, operation: Operation) -> None:
        """The same, for a caller that cannot suspend."""
        fence(self.core, [operation])
        self.collect()

    async def wait_for_streams(self, events: Sequence[StreamEvent], timeout: float) -> float:
        """Wait for the caller's streams, and give the time that is left."""
        (operation,), _ = await self.run_all([partial(self.core.wait_for_streams, events)], timeout)
        return _time_left(operation, timeout)

    def wait_for_streams_blocking(self, events: Sequence[StreamEvent], timeout: float) -> float:
        (operation,), _ = run_all(self.core, [partial(self.core.wait_for_streams, events)], timeout)
        return _time_left(operation, timeout)

    async def make_way(self, seconds: float) -> None:
        """Count the time of a call that may end without suspending, and yield once such calls add up."""
        self._busy_seconds += seconds
        if self._busy_seconds > _MAX_BUSY_SECONDS:
            self._busy_seconds = 0
            await asyncio.sleep(0)

    def _waiter_for(self, operation: Operation) -> asyncio.Future[None]:
        if not self.on_own_loop:
            raise ClosedError("the engine belongs to the event loop that started it; start one on this loop")
        waiter = self._loop.create_future()
        operation.wake(waiter)
        return waiter


def _time_left(wait: Operation, timeout: float) -> float:
    if wait.error:
        raise wait.error._during("waiting for the caller's stream")
    return max(timeout - wait.seconds, 0)
