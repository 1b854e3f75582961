"""One rank's calls, from their start to their outcome."""

import asyncio
import math
from collections.abc import Callable

from ..errors import CapacityError, DeadlineError
from .messages import CANCELLED, EVERY_ROUND, NOTHING, TIMED_OUT, Failure, Message, error_from, failure

_MAX_WAITING = 4096
# Only rank 0 knows who is late, so a call that has timed out waits this much longer to be told.
_VERDICT_WAIT = 0.5


class Calls:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._count = 0
        self._waiting: dict[int, asyncio.Future[bytes | Failure]] = {}
        self._timers: dict[int, asyncio.TimerHandle] = {}
        self._missed: dict[int, Failure] = {}  # Rounds that failed before this rank reached them.
        self._ending: Failure | None = None

    async def make(
        self, post: Callable[[Message], None], collective: str, root: int, value: bytes, timeout: float
    ) -> bytes:
        """Take part in the next round, and give its packed result."""
        if len(self._waiting) >= _MAX_WAITING:
            raise CapacityError(f"{collective}: {_MAX_WAITING:,} calls are already waiting on this rank")
        number = self._count
        self._count += 1
        if failed := self._missed.pop(number, self._ending):
            raise error_from(failed, collective)
        waiter = self._waiting[number] = self.loop.create_future()
        try:
            try:
                post((number, collective, root, value))
            except MemoryError:
                self._count = number  # Nothing was sent, so the round is the next call's.
                raise
            if not waiter.done() and timeout != math.inf:
                self._timers[number] = self.loop.call_later(timeout, self._expire, post, number, timeout)
            result = await waiter
        except asyncio.CancelledError:
            post((number, CANCELLED, 0, NOTHING))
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

    def _expire(self, post: Callable[[Message], None], number: int, timeout: float) -> None:
        text = f"timed out after {timeout:g} s, and rank 0, which hosts the group, does not answer"
        silence = failure(DeadlineError, text, 0)
        self._timers[number] = self.loop.call_later(_VERDICT_WAIT, self.settle, number, silence)
        post((number, TIMED_OUT, 0, NOTHING))
