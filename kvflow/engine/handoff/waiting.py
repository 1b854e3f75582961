"""A wait that notices being cancelled before it has begun, which an `async def` cannot."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")


class Wait(Coroutine[Any, Any, T]):
    """Runs `work`. If a task throws into it before its first step, it calls `abort` first."""

    def __init__(self, work: Coroutine[Any, Any, T], abort: Callable[[], None]) -> None:
        self._work = work
        self._abort: Callable[[], None] | None = abort

    def __await__(self) -> Generator[Any, None, T]:
        self._abort = None
        return self._work.__await__()

    def send(self, value: Any) -> Any:
        self._abort = None
        return self._work.send(value)

    def throw(self, *error: Any) -> Any:
        abort, self._abort = self._abort, None
        if abort:
            abort()
        return self._work.throw(*error)

    def close(self) -> None:
        self._work.close()
