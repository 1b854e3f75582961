"""Numbers one rank's collectives, and holds each until its outcome arrives."""

import asyncio
import math
from collections.abc import Callable

from ..errors import CapacityError, DeadlineError
from .messages import CANCELLED, EVERY_ROUND, TIMED_OUT, Failure, Request, error_from, failure

_MAX_WAITING = 4096
# Only rank 0 knows who is late, so a call that has timed out waits this much longer to be told.
_OUTCOME_GRACE = 0.5


class PendingCollectives:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._count = 0
        self._waiting: dict[int, asyncio.Future[bytes | Failure]] = {}
        self._timers: dict[int, asyncio.TimerHandle] = {}
        self._missed: dict[int, Failure] = {}  # Rounds that failed before this rank reached them.
        self._ending: Failure | None = None

    async def run(
        self, post: Callable[[Request], None], collective: str, root: int, value: bytes, timeout: float
    ) -> bytes:
        """Take part in the next round, and give its packed result."""
        if len(self._waiting) >= _MAX_WAITING:
            raise CapacityError(f"{collective}: {_MAX_WAITING:,} calls are already waiting on this rank")
        number = self._count
        if failed := self._missed.pop(number, self._ending):
            self._count += 1
            raise error_from(failed, collective)
        waiter = self._waiting[number] = self.loop.create_future()
        try:
            post(Request(number, collective, root, value))
            self._count += 1  # Only now, so that a value that could not be sent uses no round.
            if not waiter.done() and timeout != math.inf:
                self._timers[number] = self.loop.call_later(timeout, self._expire, post, number, timeout)
            result = await waiter
        except asyncio.CancelledError:
            post(Request(number, CANCELLED))
            raise
        finally:
            del self._waiting[number]
            if timer := self._timers.pop(number, None):
                timer.cancel()
        if isinstance(result, bytes):
            return result
        raise error_from(result, collective)

    def settle(self, number: int, result: bytes | Failure) -> None:
        if waiter := self._waiting.get(number):
            if not waiter.done():
                waiter.set_result(result)
        elif not isinstance(result, bytes):
            if number == EVERY_ROUND:
                self.end(result)
            elif number >= self._count:
                self._missed[number] = result

    def end(self, failed: Failure) -> None:
        """Fail the calls that wait and all later ones. The first cause stands."""
        self._ending = self._ending or failed
        for number in self._waiting:
            self.settle(number, self._ending)

    def _expire(self, post: Callable[[Request], None], number: int, timeout: float) -> None:
        text = f"timed out after {timeout:g} s, and rank 0, which hosts the group, does not answer"
        silence = failure(DeadlineError, text, 0)
        self._timers[number] = self.loop.call_later(_OUTCOME_GRACE, self.settle, number, silence)
        post(Request(number, TIMED_OUT))
