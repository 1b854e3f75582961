"""`kvflow.blocking.Group`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import WAIT_TIMEOUT

import kvflow

from .ranks import join


@pytest.fixture
async def both(lab, ranks):
    """A blocking rank 0 here, and rank 1 in another process."""
    far = await lab.process()
    joining = far.run(join, ranks.address, 1, 2)
    group = kvflow.blocking.Group(ranks.address, rank=0, size=2, timeout=WAIT_TIMEOUT)
    with await asyncio.to_thread(group.start):
        await joining
        yield group, far


async def test_threads_share_a_group(both):
    async def count(side):
        return [await side.group.all_gather(step) for step in range(100)]

    def from_threads():
        with ThreadPoolExecutor(8) as threads:
            return list(threads.map(group.all_gather, range(100)))

    group, far = both
    ours, theirs = await asyncio.gather(asyncio.to_thread(from_threads), far.run(count))
    assert [own for own, _ in ours] == list(range(100))
    assert sorted(ours) == sorted(theirs)


async def test_submitted_calls_keep_their_order_and_can_be_cancelled(both):
    group, far = both
    first, second = group.submit(group.barrier), group.submit(group.broadcast, "news")
    assert not first.done()
    first.cancel()
    with pytest.raises(asyncio.CancelledError):
        first.result(WAIT_TIMEOUT)
    with pytest.raises(kvflow.DeadlineError, match="cancelled on rank 0"):
        await far.run(lambda side: side.group.barrier())
    assert await far.run(lambda side: side.group.broadcast()) == second.result(WAIT_TIMEOUT) == "news"


async def test_closing_from_several_threads_ends_a_waiting_call(both):
    group, _ = both
    waiting = group.submit(group.barrier)
    await asyncio.gather(*(asyncio.to_thread(group.close) for _ in range(4)))
    for call in waiting.result, group.barrier, group.start:
        with pytest.raises(kvflow.ClosedError):
            call()


async def test_a_failed_start_leaves_nothing_behind(ranks):
    with pytest.raises(kvflow.DeadlineError, match="rank 1 had not joined"):
        kvflow.blocking.Group(ranks.address, rank=0, size=2, timeout=0.05).start()
