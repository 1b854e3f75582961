"""Waiting for things to happen, or not to."""

import asyncio
import os

import pytest

# Seconds after which something that should have happened is a failure. No passing test waits this long.
WAIT_TIMEOUT = 20


async def eventually(condition, *, every=0.002):
    """Poll for a state that no event announces, such as a process stopping or a byte landing."""
    async with asyncio.timeout(WAIT_TIMEOUT):
        while not condition():
            await asyncio.sleep(every)


async def started(awaitable):
    """Return a task that has run up to its first wait."""
    task = asyncio.ensure_future(awaitable)
    await asyncio.sleep(0)
    return task


async def outcome(awaitable):
    """Return the result, or the exception (cancellation included) in place of raising it."""
    [result] = await asyncio.gather(awaitable, return_exceptions=True)
    return result


async def still_pending(*tasks, seconds=0.1):
    """Whether none of the tasks ends for a while. A slow machine cannot make this false."""
    done, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    return not done


def require(available, reason):
    """Skip a test that this machine cannot run, except in CI, where a skip would go unnoticed."""
    if not available:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
