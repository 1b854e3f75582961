"""The limits of a group, and ranks that run out of memory."""

import asyncio

import pytest
from group.ranks import Ranks, assert_all, outcomes
from support import any_transport, eventually, outcome
from support.scarcity import MIB, allow_descriptors, cap_memory, lift_caps, spare_memory

import kvflow
from kvflow import CapacityError, InvalidArgumentError, PeerLostError

from .table import most

pytestmark = any_transport

LARGEST = bytes(most("A value, packed") - 5)

either_role = pytest.mark.parametrize("rank", [0, 1], ids=["coordinator", "participant"])


@pytest.fixture
async def ranks(lab):
    made = Ranks(lab)
    yield made
    await made.close()


def gather_with(far, groups, value):
    """Each rank's outcome, the far one's first. A result is reduced to whether it is right."""

    async def gather(group):
        return await group.all_gather(value) == [value] * group.size

    return outcomes(far.run(lambda side: gather(side.group)), *map(gather, groups))


@pytest.mark.heavy
async def test_ranks_and_what_they_gather(ranks):
    async def refuse(side):
        with pytest.raises(InvalidArgumentError, match=f"1 to {size}"):
            kvflow.Group("127.0.0.1:1", rank=0, size=size + 1)
        with pytest.raises(InvalidArgumentError, match=f"at most {nbytes:,} bytes"):
            await side.group.all_gather(value + b"v")

    size = most("Ranks")
    nbytes = most("A value in `all_gather`") // size**2
    value = bytes(nbytes - 3)
    allow_descriptors()
    far, *groups = await ranks.with_far(0, size, spare_memory=256 * MIB)
    await far.run(refuse)
    assert await gather_with(far, groups, value) == [True] * size


@either_role
async def test_a_value(ranks, rank):
    async def refuse(side):
        enormous = bytes(256 * MIB)
        with spare_memory(16 * MIB):
            for value in bytes(largest + 1), enormous:
                for call in side.group.all_gather(value), side.group.broadcast(value, root=rank):
                    with pytest.raises(InvalidArgumentError, match="1 MiB"):
                        await call

    largest = len(LARGEST)
    far, near = await ranks.with_far(rank, 2)
    await far.run(refuse)
    await far.run(cap_memory, 32 * MIB)
    assert await gather_with(far, [near], LARGEST) == [True] * 2


@either_role
async def test_waiting_calls(ranks, rank):
    async def queue_up(side):
        side.waiting = asyncio.gather(*(side.group.barrier() for _ in range(count)))
        await asyncio.sleep(0)
        with pytest.raises(CapacityError, match=f"{count:,} calls"):
            await side.group.barrier()

    count = most("Calls waiting on one rank")
    far, near = await ranks.with_far(rank, 2, spare_memory=32 * MIB)
    await far.run(queue_up)
    await asyncio.gather(far.do(lambda side: side.waiting), *(near.barrier() for _ in range(count)))
    assert await gather_with(far, [near], "room again") == [True] * 2


@pytest.mark.parametrize("spare", [8 * MIB, 28 * MIB], ids=["to join", "to pack"])
async def test_a_result_that_rank_0_has_no_memory_for_fails_that_round_alone(ranks, spare):
    def arrivals(side):
        return sum(len(each.values) for each in side.group._running[1]._rounds._open.values())

    far, last, *others = await ranks.with_far(0, 16)
    early = asyncio.create_task(gather_with(far, others, LARGEST))
    await far.run(lambda side: eventually(lambda: arrivals(side) == 15))
    await far.run(cap_memory, spare)
    errors = [await outcome(last.all_gather(LARGEST)), *await early]
    assert_all(errors, CapacityError, "rank 0 has no memory")
    assert await gather_with(far, [last, *others], "less") == [True] * 16


async def test_a_rank_with_no_memory_for_what_arrives_ends_the_group_and_says_why(ranks):
    far, *groups = await ranks.with_far(1, 16, spare_memory=12 * MIB)
    error, *_ = await gather_with(far, groups, LARGEST)
    assert_all([error], PeerLostError, "ran out of memory")
    assert_all(await outcomes(*(group.barrier() for group in groups)), PeerLostError, "rank 1")


async def test_a_call_that_there_is_no_memory_to_send_uses_no_round(ranks):
    async def try_with_ever_more(side):
        value = bytes(largest)
        for spare in range(0, 32 * MIB, MIB // 2):
            cap_memory(side, spare)
            result = await outcome(side.group.broadcast(value, root=1))
            lift_caps()
            if not isinstance(result, MemoryError):
                return spare

    largest = len(LARGEST)
    far, near = await ranks.with_far(1, 2)
    spare, value = await asyncio.gather(far.run(try_with_ever_more), near.broadcast(root=1))
    assert spare and value == LARGEST
