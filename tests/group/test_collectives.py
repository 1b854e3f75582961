"""What a healthy group does."""

import asyncio
import os
import time

import numpy
import pytest
from support import WAIT_TIMEOUT, started, still_pending

import kvflow

from .ranks import join

LARGEST = (1 << 20) - 5  # msgpack's header takes the rest


async def test_processes_gather_and_broadcast_msgpack_values(lab, ranks):
    async def work(side, address, rank):
        await join(side, address, rank, 3)
        group = side.group
        await group.barrier()
        gathered = await group.all_gather({rank: [b"\xff", "é", None, numpy.int64(rank)]})
        told = [await group.broadcast(f"from {rank}", root) for root in range(3)]
        return group.rank, group.size, gathered, told

    processes = [await lab.process() for _ in range(3)]
    results = await asyncio.gather(*(far.run(work, ranks.address, n) for n, far in enumerate(processes)))
    gathered = [{rank: [b"\xff", "é", None, rank]} for rank in range(3)]
    assert results == [(rank, 3, gathered, ["from 0", "from 1", "from 2"]) for rank in range(3)]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)], ids=str)
async def test_ranks_start_in_any_order_and_wait_for_the_last(ranks, order):
    early = [await started(ranks.new(rank, 3).start()) for rank in order[:2]]
    assert await still_pending(*early)
    groups = await asyncio.gather(*early, ranks.new(order[2], 3).start())
    assert await asyncio.gather(*(group.all_gather(group.rank) for group in groups)) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("last", [0, 2])
async def test_a_barrier_holds_until_the_last_rank(ranks, last):
    far, *near = await ranks.with_far(last, 3)
    waiting = [await started(group.barrier()) for group in near]
    assert await still_pending(*waiting)
    await asyncio.gather(far.run(lambda side: side.group.barrier()), *waiting)


async def test_a_group_of_one_needs_nobody(ranks):
    async with ranks.new(0, 1, "127.0.0.1:0") as group:
        await group.barrier(timeout=0)
        assert await group.all_gather("a") == ["a"]
        assert await group.broadcast((1, 2)) == [1, 2]


async def test_concurrent_calls_pair_in_call_order(ranks):
    async def one_by_one(side):
        return [await side.group.all_gather(-step) for step in range(200)]

    far, near = await ranks.with_far(0, 2)
    theirs = far.run(one_by_one)
    ours = await asyncio.gather(*(near.all_gather(step) for step in range(200)))
    assert ours == await theirs == [[-step, step] for step in range(200)]


@pytest.mark.parametrize("nbytes", [1, LARGEST])
@pytest.mark.parametrize("leave", ["close", "exit"])
async def test_rank_0_may_leave_right_after_the_last_collective(ranks, leave, nbytes):
    async def gather_and_leave(side):
        await side.group.all_gather(bytes(nbytes))
        if leave == "exit":
            os._exit(0)
        await side.group.close()

    far, *near = await ranks.with_far(0, 8)
    gathering = [await started(group.all_gather(bytes([group.rank]) * nbytes)) for group in near]
    leaving = far.run(gather_and_leave)
    expected = [bytes([rank]) * nbytes for rank in range(8)]
    assert [await gathered == expected for gathered in gathering] == [True] * 7
    await asyncio.gather(leaving, return_exceptions=True)
    with pytest.raises(kvflow.PeerLostError, match="rank 0"):
        await near[0].barrier()
    if leave == "exit":
        await far.kill()


async def test_the_next_group_can_use_the_same_address_at_once(lab, ranks):
    async def work(side, address, rank):
        seen = []
        for run in range(10):
            async with kvflow.Group(address, rank=rank, size=3, timeout=WAIT_TIMEOUT) as group:
                seen.append(await group.all_gather(run))
        return seen

    processes = [await lab.process() for _ in range(3)]
    results = await asyncio.gather(*(far.run(work, ranks.address, n) for n, far in enumerate(processes)))
    assert results == [[[run] * 3 for run in range(10)]] * 3


async def test_256_ranks(lab, ranks):
    async def work(side, address, first):
        async def member(rank):
            async with kvflow.Group(address, rank=rank, size=256, timeout=3 * WAIT_TIMEOUT) as group:
                await group.barrier()
                return await group.all_gather(rank), await group.broadcast(rank, root=255)

        return await asyncio.gather(*map(member, range(first, 256, 4)))

    processes = [await lab.process() for _ in range(4)]
    results = await asyncio.gather(*(far.run(work, ranks.address, n) for n, far in enumerate(processes)))
    assert results == [[(list(range(256)), 255)] * 64] * 4


async def test_ipv6(lab, ranks):
    ranks.address = f"tcp://{lab.silent_address('::1')}"
    far, near = await ranks.with_far(0, 2)
    theirs = far.run(lambda side: side.group.all_gather("far"))
    assert await near.all_gather("near") == await theirs == ["far", "near"]


async def test_a_waiting_group_uses_no_cpu(ranks):
    groups = await ranks.near(3)
    waiting = [await started(group.barrier()) for group in groups[:2]]
    before = time.thread_time()
    assert await still_pending(*waiting, seconds=0.5)
    assert time.thread_time() - before < 0.02
    await asyncio.gather(groups[2].barrier(), *waiting)
