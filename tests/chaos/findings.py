"""What ends a run."""

import asyncio
import contextlib
import time
import traceback

from ..support import WAIT_TIMEOUT

_TICK = 0.1


class Finding(Exception):
    """A promise that was broken. The text starts with its kind, such as "late write:"."""


class Watch:
    """One process's tasks, the first thing to go wrong in them, and waits that outlive their bounds.

    Its clock stands still while the process is stopped, so that a frozen one is not blamed for a hang.
    """

    def __init__(self, pace):
        self._patience = WAIT_TIMEOUT * pace
        self.now = self.longest_overrun = 0.0
        self.tasks = set()
        self.failure = asyncio.get_running_loop().create_future()
        self._bounds = {}
        self._ticker = asyncio.create_task(self._tick())

    def report(self, finding):
        if not self.failure.done():
            self.failure.set_exception(finding)

    def spawn(self, coroutine):
        self.tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._ended)
        return task

    @contextlib.contextmanager
    def bound(self, what, seconds=0):
        """What is inside has `seconds`, and hangs if it takes far longer."""
        self._bounds[key := object()] = self.now + seconds, what
        try:
            yield
        finally:
            self.longest_overrun = max(self.longest_overrun, self.now - self._bounds.pop(key)[0])

    async def until_none(self, kind, leftovers):
        """Wait for `await leftovers()` to be empty. What stays is a finding of that kind."""
        limit = self.now + self._patience
        while left := await leftovers():
            if self.now > limit:
                raise Finding(f"{kind}: {left}")
            await asyncio.sleep(_TICK / 2)

    def close(self):
        self._ticker.cancel()
        self.failure.cancel()

    def _ended(self, task):
        self.tasks.discard(task)
        try:
            task.result()
        except Finding as finding:
            self.report(finding)
        except (Exception, asyncio.CancelledError) as error:
            finding = Finding(f"unexpected error: {error!r}")
            finding.add_note(traceback.format_exc())  # A cause would not leave this process.
            self.report(finding)

    async def _tick(self):
        while True:
            before = time.monotonic()
            await asyncio.sleep(_TICK)
            self.now += min(time.monotonic() - before, 5 * _TICK)
            for due, what in self._bounds.values():
                if self.now > due + self._patience:
                    self.report(Finding(f"hang: {what} has outlived its deadline by {self._patience} s"))
