"""Work that a scheduler leaves to its engine's thread."""

import asyncio
from collections.abc import Awaitable, Callable

from ...blocking.runner import Runner

Work = Callable[[], Awaitable[object]]


class Background:
    """A step's work is handed over at its end, so that the two threads do not take the GIL from each other.

    Its errors are dropped.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._due: list[Work] = []

    def add(self, work: Work) -> None:
        self._due.append(work)

    def start(self) -> None:
        if self._due:
            due, self._due = self._due, []
            self._runner.post(_side_by_side(due))


async def _side_by_side(due: list[Work]) -> None:
    await asyncio.gather(*(work() for work in due), return_exceptions=True)
