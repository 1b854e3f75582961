"""Ranks that are late, cancelled, dead, duplicated or out of step."""

import asyncio
import os
import signal

import pytest
from support import eventually, outcome, started, still_pending

from kvflow import ClosedError, DeadlineError, InvalidArgumentError, PeerLostError

from .ranks import assert_all, outcomes


async def test_a_rank_that_never_joins_is_named(ranks):
    patient = await started(ranks.new(0, 3).start())
    errors = await outcomes(ranks.new(1, 3).start(timeout=1), patient)
    assert_all(errors, DeadlineError, "rank 2 had not joined")


async def test_a_missing_rank_0_is_named(ranks):
    with pytest.raises(DeadlineError, match=f"rank 0 at {ranks.address}"):
        await ranks.new(1, 2, timeout=0.1).start()


@pytest.mark.parametrize(("hasty", "late"), [(0, 2), (1, 2), (1, 0)])
async def test_a_timeout_fails_one_round_on_every_rank_and_names_the_late_one(ranks, hasty, late):
    groups = await ranks.near(3)
    patient = groups[3 - hasty - late]
    errors = await outcomes(patient.all_gather("old"), groups[hasty].all_gather("old", timeout=0.05))
    errors += await outcomes(groups[late].all_gather("old"))
    assert_all(errors, DeadlineError, f"rank {late} had not arrived", f"timed out on rank {hasty}")
    assert {error.peer for error in errors} == {f"rank {late}"}
    assert await asyncio.gather(*(group.all_gather("new") for group in groups)) == [["new"] * 3] * 3


@pytest.mark.parametrize("quitter", [0, 1])
async def test_a_cancelled_call_never_pairs_with_a_later_one(ranks, quitter):
    groups = await ranks.near(3)
    patient = await started(groups[1 - quitter].all_gather("old"))
    cancelled = await started(groups[quitter].all_gather("old"))
    cancelled.cancel()
    again = await started(groups[quitter].all_gather("new"))
    errors = [await outcome(patient), await outcome(groups[2].all_gather("old"))]
    assert_all(errors, DeadlineError, f"cancelled on rank {quitter}")
    others = (groups[rank].all_gather("new") for rank in (1 - quitter, 2))
    assert await asyncio.gather(again, *others) == [["new"] * 3] * 3


async def test_random_timeouts_never_mix_rounds(ranks):
    async def work(group):
        timeouts = [0 if (step * 7 + group.rank) % 5 == 0 else None for step in range(300)]
        return [await outcome(group.all_gather(step, timeout=limit)) for step, limit in enumerate(timeouts)]

    far, *near = await ranks.with_far(0, 3)
    for results in await asyncio.gather(far.run(lambda side: work(side.group)), *map(work, near)):
        passed = {step: got for step, got in enumerate(results) if not isinstance(got, DeadlineError)}
        assert 0 < len(passed) < 300
        assert passed == {step: [step] * 3 for step in passed}


@pytest.mark.parametrize("frozen", [0, 2])
async def test_a_frozen_rank_is_named_and_can_catch_up(ranks, frozen):
    far, *near = await ranks.with_far(frozen, 3)
    await far.freeze()
    errors = await outcomes(*(group.barrier(timeout=0.1) for group in near))
    assert_all(errors, DeadlineError)
    assert {error.peer for error in errors} == {f"rank {frozen}"}
    far.thaw()
    assert_all(await outcomes(far.run(lambda side: side.group.barrier())), DeadlineError)
    theirs = far.run(lambda side: side.group.all_gather(1))
    assert await asyncio.gather(theirs, *(group.all_gather(1) for group in near)) == [[1] * 3] * 3


async def test_a_busy_rank_0_does_not_succeed_in_a_round_that_another_has_given_up(ranks):
    async def stall_then_call(side):
        os.kill(os.getpid(), signal.SIGSTOP)
        await side.group.barrier()

    far, near = await ranks.with_far(0, 2)
    theirs = far.run(stall_then_call)
    await far.frozen()
    assert_all(await outcomes(near.barrier(timeout=0.05)), DeadlineError, "rank 0")
    far.thaw()
    assert_all(await outcomes(theirs), DeadlineError, "timed out on rank 1")


async def test_a_frozen_rank_does_not_hold_up_rank_0s_close(ranks):
    far, host = await ranks.with_far(1, 2)
    await far.freeze()
    async with asyncio.timeout(10):
        await host.close()
    far.thaw()
    assert_all(await outcomes(far.run(lambda side: side.group.barrier())), PeerLostError, "rank 0")


@pytest.mark.parametrize("dead", [0, 2])
async def test_a_dead_rank_fails_waiting_and_later_calls(ranks, dead):
    far, *near = await ranks.with_far(dead, 3)
    waiting = [await started(group.barrier()) for group in near]
    await far.kill()
    assert_all(await outcomes(*waiting), PeerLostError, f"rank {dead} has died")
    assert_all(await outcomes(*(group.all_gather(1) for group in near)), PeerLostError, f"rank {dead} has")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("parent", [0, 1])
async def test_a_forked_child_neither_disturbs_the_group_nor_hides_its_parents_death(ranks, parent):
    def fork(side):
        async def try_the_group():
            error = await outcome(side.group.barrier())
            await side.group.close()
            return type(error).__name__.encode()

        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.write(writing, asyncio.run(try_the_group()))
                signal.pause()
            finally:
                os._exit(1)
        os.close(writing)
        return pid, os.read(reading, 100)

    far, near = await ranks.with_far(parent, 2)
    pid, error = await far.run(fork)
    try:
        assert error == b"ClosedError"
        await asyncio.gather(near.barrier(), far.run(lambda side: side.group.barrier()))
        await far.kill()
        assert_all(await outcomes(near.barrier()), PeerLostError, f"rank {parent}")
    finally:
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("rank", "size", "words"),
    [
        (1, 4, "rank 1 is a duplicate"),
        (0, 4, "rank 0 is a duplicate"),
        (2, 5, "rank 2 has size=5, but rank 0 has size=4"),
    ],
)
async def test_a_misfit_fails_every_rank_that_is_joining(ranks, rank, size, words):
    first, second = ranks.new(0, 4), ranks.new(1, 4)
    joining = [await started(group.start()) for group in (first, second)]
    _, coordinator = first._running
    await eventually(lambda: 1 in coordinator._streams)  # Nothing public says who has joined so far.
    assert_all(await outcomes(ranks.new(rank, size).start(), *joining), InvalidArgumentError, words)


@pytest.mark.parametrize("rank", [0, 1])
async def test_a_duplicate_does_not_harm_a_complete_group(ranks, rank):
    groups = await ranks.near(2)
    with pytest.raises(InvalidArgumentError, match=f"rank {rank} is a duplicate"):
        await ranks.new(rank, 2).start()
    await asyncio.gather(*(group.barrier() for group in groups))


@pytest.mark.parametrize("odd", ["barrier()", "broadcast(root=2)"])
async def test_calls_that_differ_fail_every_rank(ranks, odd):
    groups = await ranks.near(3)
    odd_call = groups[2].barrier() if odd == "barrier()" else groups[2].broadcast(root=2)
    errors = await outcomes(groups[0].broadcast(), odd_call)
    errors += await outcomes(groups[1].broadcast())
    assert_all(errors, InvalidArgumentError, f"rank 2 called {odd}", "rank 0 called broadcast(root=0)")


@pytest.mark.parametrize("leaver", [0, 1])
async def test_closing_fails_this_ranks_calls_and_tells_the_others(ranks, leaver):
    groups = await ranks.near(3)
    own, other = await started(groups[leaver].barrier()), await started(groups[1 - leaver].barrier())
    await asyncio.gather(groups[leaver].close(), groups[leaver].close())
    assert_all(await outcomes(own, groups[leaver].barrier(), groups[leaver].start()), ClosedError)
    assert_all(await outcomes(other), PeerLostError, f"rank {leaver}")


@pytest.mark.parametrize("rank", [0, 1])
async def test_a_start_can_be_closed_or_cancelled(ranks, rank):
    group = ranks.new(rank, 2)
    starting = await started(group.start())
    await group.close()
    assert_all(await outcomes(starting), ClosedError)
    starting = await started(ranks.new(rank, 2).start())
    assert await still_pending(starting)
    starting.cancel()
    assert isinstance(await outcome(starting), asyncio.CancelledError)
    await ranks.near(2)
