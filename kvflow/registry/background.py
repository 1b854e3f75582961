"""Joins a registry for a server that must start whether or not the registry is up."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from .._util.log import log
from ..errors import KVFlowError

Step = Callable[[], Awaitable[object]]

# For how long a serving engine's start waits. That is long enough for a registry that is up to refuse a
# wrong setting, which then stops the start.
START_TIMEOUT = 2.0
_REFUSAL_DELAY = 10.0


@contextlib.asynccontextmanager
async def joining(steps: Iterable[Step], failure: str, timeout: float) -> AsyncIterator[bool]:
    """Run the steps in order, and enter once they are done or after `timeout`. Gives whether they are done.

    An error before that is raised. A later one is logged after the words of `failure`, and its step is tried
    again. Leaving cancels what is left.
    """

    async def keep_trying(step: Step) -> None:
        logged = None
        while True:
            try:
                await step()
                return
            except KVFlowError as error:
                if not entered:
                    raise
                if str(error) != logged:
                    log.error("%s: %s", failure, logged := str(error))
            await asyncio.sleep(_REFUSAL_DELAY)

    async def run() -> None:
        for step in steps:
            await keep_trying(step)

    entered, task = False, asyncio.create_task(run(), name="kvflow-registry")
    try:
        await asyncio.wait([task], timeout=timeout)
        entered = True
        if task.done():
            task.result()
        yield task.done()
    finally:
        task.cancel()
        await asyncio.wait([task])
