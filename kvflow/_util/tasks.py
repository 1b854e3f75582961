"""Work that runs side by side, for one caller or in the background."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def together(calls: Iterable[Callable[[], Awaitable[T]]]) -> list[T]:
    """Give their results. The first error cancels the rest, and is raised once all have ended.

    No error may reach the TaskGroup. Before Python 3.13 it would leave the caller's task marked as being
    cancelled, and a timeout around this call would later raise CancelledError.
    """
    errors: list[Exception] = []
    results: dict[int, T] = {}

    async def run(number: int, call: Callable[[], Awaitable[T]]) -> None:
        try:
            results[number] = await call()
        except Exception as error:
            if not errors:
                for task in tasks:
                    task.cancel()
            errors.append(error)

    tasks: list[asyncio.Task[None]] = []
    try:
        async with asyncio.TaskGroup() as group:
            tasks.extend(group.create_task(run(*each)) for each in enumerate(calls))
        if errors:
            raise errors[0]
        return [results[number] for number in range(len(tasks))]
    finally:
        # Their tracebacks lead back here, and the cycle would keep all that the calls held.
        errors.clear()
        tasks.clear()


class Tasks:
    """Background tasks with one owner. The loop itself keeps only weak references to them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work, name=self._name)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def cancel(self) -> None:
        # A task whose loop has closed can be neither cancelled nor awaited.
        self._running -= {task for task in self._running if task.get_loop().is_closed()}
        for task in self._running:
            task.cancel()

    async def wait(self) -> None:
        """Wait until none is left, those that start meanwhile included."""
        while self._running:
            await asyncio.wait(self._running)
