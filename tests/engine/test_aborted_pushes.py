"""A push that has ended is over at both ends: nothing lands later, and its source is no longer read."""

import asyncio
import os
import signal

import numpy as np
import pytest
from support import (
    FAR,
    LARGE,
    NEAR,
    REUSED,
    Pool,
    both_sizes,
    both_wires,
    eventually,
    every_path,
    host_paths,
    local_only,
    moved,
    outcome,
    standin,
    started,
    still_pending,
    tcp_only,
)

import kvflow
from kvflow._util.cores import usable_cores

# 64 MiB: long enough in flight to be caught there.
LONG = {"layers": 2, "blocks": 32, "block_nbytes": 1 << 20}
ALL = range(16)
RETRIED = 4
BEYOND_THE_GRACE = 1.3


# Each starts to send every block to the same block at the far side.


async def push(pair):
    return await started(pair.push(pair.pool.blocks, pair.pool.blocks))


async def write(pair):
    layer = pair.pool.layers[0]
    await pair.far.do(lambda side: side.engine.register_region("layer", side.pool.layers[0], access="rw"))
    ours, theirs = pair.engine.register_region("layer", layer), await pair.peer.region("layer")
    return await started(pair.engine.write(ours, theirs, [(0, 0, ours.nbytes)]))


async def deliver(pair):
    return await started(pair.deliver(pair.pool.blocks, await pair.reserve(pair.pool.blocks)))


# Each ends the call, and returns once its source may be reused.


async def cancel(pair, task):
    while not task.done():
        task.cancel()
        await asyncio.sleep(0)


async def unregister(pair, task):
    await pair.engine.unregister(pair.cache)


async def force_unlink(pair, task):
    await pair.engine.unlink(pair.peer, force=True)


async def close(pair, task):
    await pair.engine.close()


async def landing(pair):
    await pair.far.run(lambda side: eventually(side.pool.touched, every=0))


async def give_stragglers_a_chance(lab, pair):
    """Have the far side move as much again, which takes as long as any late write would."""

    async def copy(side):
        spare = side.add_cache("spare", **shape)
        await side.engine.copy_blocks(side.cache, spare, side.pool.blocks, side.pool.blocks)

    shape = pair.shape
    await pair.far.run(copy)


async def fill_the_connection(pair):
    """An abort stays behind these messages, in this process or its kernel, until the peer reads."""
    return [await started(pair.engine.send(pair.peer, bytes(900_000))) for _ in range(4)]


def count_reused_words(side):
    """How many words of the far pool hold what the source was given after its call had ended."""
    later = Pool(REUSED, blocks=len(side.pool.blocks), block_nbytes=side.pool.arrays[0].shape[1])
    side.pool.memory.download()
    pairs = zip(side.pool.arrays, later.arrays, strict=True)
    return sum(np.count_nonzero(ours.view(np.uint64) == theirs.view(np.uint64)) for ours, theirs in pairs)


# A responsive peer.


@every_path
@pytest.mark.parametrize(
    ("start", "end"),
    [
        (push, cancel),
        (write, cancel),
        (deliver, cancel),
        (push, unregister),
        (push, force_unlink),
        (push, close),
    ],
    ids=lambda step: step.__name__,
)
async def test_nothing_lands_once_the_sender_has_ended_its_call(lab, start, end):
    if end in (force_unlink, close):
        lab.excuse(standin.EXPORTER_FIRST)
    pair = await lab.pair(**LONG)
    task = await start(pair)
    await landing(pair)
    await end(pair, task)
    sampling = pair.far.run(lambda side: side.pool.sample())
    pair.pool.fill(REUSED)
    at_the_end = await sampling
    await outcome(task)
    await give_stragglers_a_chance(lab, pair)
    assert await pair.far.run(lambda side: side.pool.sample()) == at_the_end
    assert await pair.far.run(count_reused_words) == 0


@host_paths
async def test_a_push_that_timed_out_never_lands_on_its_retry(lab):
    pair = await lab.pair(layers=1, blocks=16, block_nbytes=1 << 20)
    fresh = pair.near.add_cache("fresh", seed=REUSED, **pair.shape)
    rng = np.random.default_rng(0)
    for _ in range(40):
        await outcome(pair.push(ALL, ALL, timeout=rng.uniform(0.0003, 0.004)))
        blocks = rng.permutation(16)[: rng.choice([2, 4, 16])].tolist()
        await pair.engine.push_blocks(fresh, pair.remote, blocks, blocks)
        received = await pair.far.received()
        assert {block: received[block] for block in blocks} == moved(REUSED, blocks, blocks)


@tcp_only
async def test_a_cancelled_push_waits_for_the_bytes_that_are_still_in_its_sockets(lab):
    """The kernel sends from the source's own pages."""
    pair = await lab.pair(relayed=True, options={"liveness": 600}, **LONG)
    pair.relay.outbound.pause(after=LARGE, only=1)
    pushing = await push(pair)
    await pair.relay.outbound.holding()
    pushing.cancel()
    assert await still_pending(pushing, seconds=BEYOND_THE_GRACE)
    pair.relay.outbound.resume()
    assert isinstance(await outcome(pushing), asyncio.CancelledError)


@tcp_only
async def test_a_link_is_not_cut_because_an_abort_is_slow_to_arrive(lab):
    pair = await lab.pair(relayed=True, options={"liveness": 600}, **LONG)
    pair.relay.outbound.pause(after=LARGE)
    pushing = await push(pair)
    await pair.relay.outbound.holding()
    fillers = await fill_the_connection(pair)
    pushing.cancel()
    assert await still_pending(pushing, *fillers, seconds=BEYOND_THE_GRACE)
    pair.relay.outbound.resume()
    assert isinstance(await outcome(pushing), asyncio.CancelledError)
    await asyncio.gather(*fillers)


@tcp_only
@pytest.mark.parametrize("end", [force_unlink, close])
async def test_a_receiver_that_leaves_in_mid_push_says_why(lab, end):
    async def leave(side):
        await eventually(side.pool.touched, every=0)
        await (side.engine.close() if end is close else side.engine.unlink(side.peer, force=True))

    pair = await lab.pair(**LONG)
    leaving = pair.far.run(leave)
    with pytest.raises(kvflow.PeerLostError, match=r"closed its engine|unlinked by force"):
        while True:
            await pair.push(pair.pool.blocks, pair.pool.blocks)
    await leaving


@both_wires
@pytest.mark.standin
@pytest.mark.parametrize("memory", ["host/npu"])
@pytest.mark.parametrize("end", [cancel, force_unlink])
async def test_a_peer_that_is_slow_to_stop_is_waited_for_beyond_the_grace(lab, end):
    pair = await lab.pair(block_nbytes=LARGE)
    await pair.far.do(lambda _: standin.pause())
    pushing = await push(pair)
    await pair.far.run(lambda _: eventually(lambda: standin.gauge("queued_copies") > 0))
    ending = asyncio.create_task(end(pair, pushing))
    assert await still_pending(ending, pushing, seconds=BEYOND_THE_GRACE)
    await pair.far.do(lambda _: standin.resume())
    await ending
    await outcome(pushing)


# A silent peer.


@every_path
@both_sizes
async def test_a_push_given_up_while_its_peer_is_frozen_never_begins_there(lab, pair):
    await pair.far.freeze()
    with pytest.raises(kvflow.DeadlineError):
        await pair.push(ALL, ALL, timeout=0.01)
    pair.pool.fill(REUSED)
    retrying = await started(pair.push([0], [1]))
    pair.far.thaw()
    await retrying
    assert await pair.far.received() == moved(REUSED, [0], [1])


@host_paths
@pytest.mark.parametrize("relink", [False, True], ids=["same_link", "relinked"])
async def test_a_peer_frozen_midway_finishes_only_its_slices_and_spares_the_retry(lab, transport, relink):
    pair = await lab.pair(**LONG)
    blocks = pair.pool.blocks
    fresh = pair.near.add_cache("fresh", seed=RETRIED, **LONG)
    await pair.far.freeze_when_touched()
    pushing = await push(pair)
    await pair.far.frozen()
    await (force_unlink if relink else cancel)(pair, pushing)
    await outcome(pushing)
    pair.pool.fill(REUSED)

    async def retry():
        if relink:
            await pair.link()
        await pair.engine.push_blocks(fresh, pair.remote, blocks[::2], blocks[::2])

    retrying = await started(retry())
    pair.far.thaw()
    await retrying
    await give_stragglers_a_chance(lab, pair)
    received = await pair.far.received()
    assert {block: received[block] for block in blocks[::2]} == moved(RETRIED, blocks[::2], blocks[::2])
    under_way = {"local": usable_cores() << 20, "tcp": usable_cores() * 4 << 20, "rdma": 32 << 20}[transport]
    assert 8 * await pair.far.run(count_reused_words) <= under_way


@both_wires
async def test_a_frozen_peer_that_cannot_be_told_loses_its_link(lab):
    pair = await lab.pair(options={"liveness": 600}, block_nbytes=LARGE)
    await pair.far.freeze()
    pushing = await push(pair)
    fillers = await fill_the_connection(pair)
    await cancel(pair, pushing)
    pair.pool.fill(REUSED)
    for filler in fillers:
        assert isinstance(error := await outcome(filler), kvflow.PeerLostError)
        assert "could not be told" in str(error)
    pair.far.thaw()
    await pair.link()
    await pair.push([0], [1])
    assert await pair.far.received() == moved(REUSED, [0], [1])


@local_only
@pytest.mark.standin
@pytest.mark.parametrize("memory", ["npu/host"])
async def test_a_sender_that_is_slow_to_close_its_link_still_tells_of_its_aborts(lab):
    """Its BYE has to wait for its device, which is busy with a push that came the other way."""

    async def push_back(side):
        remote = await side.peer.cache("kv")
        side.pushing = await started(outcome(side.engine.push_blocks(side.cache, remote, [0], [0])))

    pair = await lab.pair(block_nbytes=LARGE)
    source = pair.near.add_cache("source", memory="host", **pair.shape)
    standin.pause()
    await pair.far.run(push_back)
    await eventually(lambda: standin.gauge("queued_copies") > 0)
    await pair.far.freeze()
    pushing = await started(pair.engine.push_blocks(source, pair.remote, ALL, ALL))
    unlinking = await started(force_unlink(pair, pushing))
    await outcome(pushing)
    pair.near.pools["source"].fill(REUSED)
    pair.far.thaw()
    await give_stragglers_a_chance(lab, pair)
    standin.resume()
    await unlinking
    assert await pair.far.received() == {}


@local_only
async def test_a_senders_own_pause_does_not_use_up_the_grace(lab):
    """Both are paused together if their host is."""

    async def cancel_and_pause(side):
        pushing = await started(side.engine.push_blocks(side.cache, side.remote, ALL, ALL))
        pushing.cancel()
        await asyncio.sleep(0)
        os.kill(os.getpid(), signal.SIGSTOP)
        waited = await still_pending(pushing)
        await outcome(pushing)
        return waited

    sender, receiver = await lab.far("sender"), await lab.far("receiver")
    await asyncio.gather(sender.add_cache(), receiver.add_cache())
    await sender.connect(receiver.address)
    await receiver.freeze()
    waited = sender.run(cancel_and_pause)
    await sender.frozen()
    assert await still_pending(waited, seconds=BEYOND_THE_GRACE)
    sender.thaw()
    assert await waited


@local_only
async def test_pulls_go_on_while_an_abort_is_unconfirmed(lab):
    pair = await lab.pair(block_nbytes=LARGE)
    await pair.far.freeze()
    await cancel(pair, await push(pair))
    waiting = await started(pair.push([2], [3]))
    await pair.pull([0], [1])
    pair.far.thaw()
    await waiting
    assert pair.pool.received() == moved(FAR, [0], [1])
    assert await pair.far.received() == moved(NEAR, [2], [3])
