"""A thread that wakes every millisecond, to see what holds the GIL. `TaskTicker` does so for the loop."""

import threading
import time
from itertools import pairwise

from kvflow.cli.harness.timing import TICK_SECONDS


class ThreadTicker:
    def __init__(self) -> None:
        self._ticks, self._running = [time.perf_counter()], True
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            self._ticks.append(time.perf_counter())
            if not self._running:
                return

    def stop(self) -> list[float]:
        self._running = False
        self._thread.join()
        return self._ticks


def worst_gap(ticks: list[float]) -> float:
    return max(later - earlier for earlier, later in pairwise(ticks))
