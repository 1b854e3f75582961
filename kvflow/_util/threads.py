"""Starts threads. A process that cannot start one gets CapacityError."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

from ..errors import CapacityError

T = TypeVar("T")


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """It does not keep the process from exiting."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise CapacityError(f"starting a thread: {error}") from error
    return thread


async def in_thread(name: str, work: Callable[[], T]) -> T:
    """Not in the loop's own pool, which delays exit, and with libuv aborts if its threads cannot start."""
    result = concurrent.futures.Future[T]()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    start_thread(name, run)
    return await asyncio.wrap_future(result)
