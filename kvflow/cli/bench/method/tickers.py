"""Bystanders that wake every millisecond, to see what holds up the loop or the GIL."""

import asyncio
import threading
import time
from itertools import pairwise

PERIOD = 0.001


class TaskTicker:
    def __init__(self) -> None:
        self._ticks, self._running = [time.perf_counter()], True
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while True:
            # Always a whole period: uvloop rounds a shorter sleep to none, and would spin.
            await asyncio.sleep(PERIOD)
            self._ticks.append(time.perf_counter())
            if not self._running:
                return

    async def stop(self) -> list[float]:
        self._running = False
        await self._task
        return self._ticks


class ThreadTicker:
    def __init__(self) -> None:
        self._ticks, self._running = [time.perf_counter()], True
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self) -> None:
        while True:
            time.sleep(PERIOD)
            self._ticks.append(time.perf_counter())
            if not self._running:
                return

    def stop(self) -> list[float]:
        self._running = False
        self._thread.join()
        return self._ticks


def worst_gap(ticks: list[float]) -> float:
    return max(later - earlier for earlier, later in pairwise(ticks))


def lateness(ticks: list[float]) -> list[float]:
    """How late each step of a fixed schedule was served, so that a long stall weighs as many steps."""
    late, due = [], ticks[0] + PERIOD
    for tick in ticks[1:]:
        while due <= tick:
            late.append(tick - due)
            due += PERIOD
    return late or [0.0]
