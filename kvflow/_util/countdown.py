"""Time limits on another process that leave out this loop's own pauses, in which it could not listen."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

_STEPS = 4
_MIN_PAUSE = 0.02  # Timers are always a little late, and a very short limit must still run out.


class Countdown:
    """Calls `expired` after `seconds`. It counts in steps, and a step that took twice its time is void."""

    def __init__(self, seconds: float, expired: Callable[[], None]) -> None:
        self._loop, self._step, self._expired = asyncio.get_running_loop(), seconds / _STEPS, expired
        self._wait(_STEPS)

    def cancel(self) -> None:
        self._timer.cancel()

    def _wait(self, steps: int) -> None:
        self._timer = self._loop.call_later(self._step, self._count, steps, self._loop.time())

    def _count(self, steps: int, began: float) -> None:
        if self._loop.time() - began > max(2 * self._step, _MIN_PAUSE):
            self._wait(steps)
        elif steps > 1:
            self._wait(steps - 1)
        else:
            self._expired()


@contextlib.asynccontextmanager
async def countdown(seconds: float) -> AsyncIterator[Countdown]:
    """Like `asyncio.timeout`. Cancelling the countdown lifts the limit."""
    async with asyncio.timeout(None) as scope:
        limit = Countdown(seconds, lambda: scope.reschedule(0))
        try:
            yield limit
        finally:
            limit.cancel()
