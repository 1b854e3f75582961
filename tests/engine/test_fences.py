"""Promises 1 to 3: done means applied, ended means ended, and never wrong bytes with success."""

import asyncio
import ctypes
import gc
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import (
    FAR,
    LARGE,
    NEAR,
    REUSED,
    Pool,
    any_transport,
    both_sizes,
    eventually,
    every_path,
    local_only,
    moved,
    outcome,
    standin,
    started,
    still_pending,
    tcp_only,
)
from support.marks import IPC_PATHS

import kvflow

# 128 MiB: long enough in flight to be caught there when no relay can hold it.
HUGE = {"layers": 2, "blocks": 64, "block_nbytes": 1 << 20}
ALL = range(16)


# Ways to end a transfer. Each returns only once the engine has promised to write no more.


async def cancel(pair, task):
    task.cancel()
    await outcome(task)


async def cancel_repeatedly(pair, task):
    while not task.done():
        task.cancel()
        await asyncio.sleep(0)


async def time_out(pair, task):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await task
            await asyncio.Event().wait()


async def unregister(pair, task):
    await pair.engine.unregister(pair.cache)


async def force_unlink(pair, task):
    await pair.engine.unlink(pair.peer, force=True)


async def close(pair, task):
    await pair.engine.close()


def endings(*cases):
    errors = {
        unregister: kvflow.NotFoundError,
        force_unlink: kvflow.PeerLostError,
        close: kvflow.PeerLostError,
    }
    params = [pytest.param(end, errors.get(end, asyncio.CancelledError), id=end.__name__) for end in cases]
    return pytest.mark.parametrize(("end", "error"), params)


every_ending = endings(cancel, cancel_repeatedly, time_out, unregister, force_unlink, close)
owners_endings = endings(unregister, force_unlink, close)


async def give_stragglers_a_chance(lab, pair):
    """Move as much again over the same path, which takes as long as any late write would."""
    witness = await lab.near("witness")
    witness.add_cache(**pair.shape)
    await witness.connect((pair.relay or pair.far).address)
    await witness.engine.pull_blocks(witness.remote, witness.cache, witness.pool.blocks, witness.pool.blocks)


async def hold_halfway(lab, pair, start):
    """Start a transfer of every block towards the near side, and hold it at the relay."""
    pair.relay.inbound.pause(after=len(ALL) * lab.block_nbytes)
    task = await started(start())
    await pair.relay.inbound.holding()
    return task


async def push_everything(side):
    await side.engine.push_blocks(side.cache, await side.peer.cache("kv"), side.pool.blocks, side.pool.blocks)


# 1. Done means applied.


@every_path
@both_sizes
async def test_a_push_stays_pending_while_its_destination_is_stopped(pair):
    await pair.far.freeze()
    pushing = await started(pair.push([0, 1], [2, 3]))
    assert await still_pending(pushing)
    pair.far.thaw()
    await pushing
    await pair.assert_moved("push", [0, 1], [2, 3])


@every_path
async def test_a_pushs_bytes_are_there_as_soon_as_it_returns(lab):
    pair = await lab.pair(blocks=8, block_nbytes=300_000)
    for turn in range(400):
        src = [(turn + block) % 8 for block in range(4)]
        await pair.push(src, range(4))
        assert await pair.far.received() == moved(NEAR, src, range(4))


@every_path
@both_sizes
async def test_a_source_may_be_reused_as_soon_as_its_push_returns(pair):
    for seed in range(10, 30):
        pair.pool.fill(seed)
        await pair.push(ALL, ALL)
        pair.pool.fill(REUSED)
        assert await pair.far.received() == moved(seed, ALL, ALL)


# 2. Ended means ended.


@tcp_only
@both_sizes
@every_ending
async def test_a_pull_held_halfway_never_writes_once_ended(lab, end, error):
    pair = await lab.pair(relayed=True)
    pulling = await hold_halfway(lab, pair, lambda: pair.pull(ALL, ALL))
    await end(pair, pulling)
    pair.pool.fill(REUSED)
    assert isinstance(await outcome(pulling), error)
    pair.relay.inbound.resume()
    await give_stragglers_a_chance(lab, pair)
    assert pair.pool.received() == {}
    if error is asyncio.CancelledError:
        await pair.pull(ALL, ALL)
        assert pair.pool.received() == moved(FAR, ALL, ALL)


@tcp_only
@both_sizes
async def test_a_pull_past_its_deadline_never_writes_afterwards(lab):
    pair = await lab.pair(relayed=True)
    pulling = await hold_halfway(lab, pair, lambda: pair.pull(ALL, ALL, timeout=0.2))
    with pytest.raises(kvflow.DeadlineError, match="far"):
        await pulling
    pair.pool.fill(REUSED)
    pair.relay.inbound.resume()
    await give_stragglers_a_chance(lab, pair)
    await pair.pull([0], [1])
    assert pair.pool.received() == moved(FAR, [0], [1])


@tcp_only
@both_sizes
@owners_endings
async def test_a_peers_push_held_halfway_never_lands_once_the_owner_has_fenced(lab, end, error):
    pair = await lab.pair(relayed=True)
    pushing = await hold_halfway(lab, pair, lambda: pair.far.run(push_everything))
    await end(pair, None)
    pair.pool.fill(REUSED)
    pair.relay.inbound.resume()
    assert isinstance(await outcome(pushing), error)
    await give_stragglers_a_chance(lab, pair)
    assert pair.pool.received() == {}


@every_path
@every_ending
async def test_a_pull_at_full_speed_never_writes_once_ended(lab, end, error):
    pair = await lab.pair(**HUGE)
    for _ in range(20):
        pulling = await started(pair.pull(pair.pool.blocks, pair.pool.blocks))
        await eventually(pair.pool.touched, every=0)
        if not pulling.done():
            break
        pair.pool.fill(NEAR)
    await end(pair, pulling)
    at_the_end = pair.pool.sample()
    result = await outcome(pulling)
    await give_stragglers_a_chance(lab, pair)
    assert pair.pool.sample() == at_the_end
    assert isinstance(result, error) or pair.pool.received() == moved(FAR, pair.pool.blocks, pair.pool.blocks)


@every_path
@owners_endings
async def test_a_peers_push_at_full_speed_never_lands_once_the_owner_has_fenced(lab, end, error):
    pair = await lab.pair(**HUGE)
    pushing = pair.far.run(push_everything)
    await eventually(pair.pool.touched, every=0)
    await end(pair, None)
    at_the_end = pair.pool.sample()
    result = await outcome(pushing)
    await give_stragglers_a_chance(lab, pair)
    assert pair.pool.sample() == at_the_end
    assert isinstance(result, error) or pair.pool.received() == moved(FAR, pair.pool.blocks, pair.pool.blocks)


@every_path
@both_sizes
async def test_a_pull_from_a_frozen_peer_can_be_cancelled_alone(lab, pair):
    await pair.far.freeze()
    await cancel_repeatedly(pair, await started(pair.pull(ALL, ALL)))
    pair.pool.fill(REUSED)
    pair.far.thaw()
    await give_stragglers_a_chance(lab, pair)
    await pair.pull([0], [1])
    assert pair.pool.received() == moved(FAR, [0], [1])


@any_transport
async def test_a_cancelled_copy_never_writes_afterwards(lab):
    near = await lab.near()
    src, dst = near.add_cache("src", seed=FAR, **HUGE), near.add_cache(**HUGE)
    spare, blocks = near.add_cache("spare", **HUGE), near.pool.blocks
    copying = await started(near.engine.copy_blocks(src, dst, blocks, blocks))
    await eventually(near.pool.touched, every=0)
    await cancel_repeatedly(None, copying)
    at_the_end = near.pool.sample()
    await near.engine.copy_blocks(src, spare, blocks, blocks)
    assert near.pool.sample() == at_the_end


@every_path
@both_sizes
async def test_cancelling_some_transfers_does_not_disturb_the_others(lab):
    pair = await lab.pair(blocks=64)
    rng = np.random.default_rng(0)
    for _ in range(10):
        pair.pool.fill(NEAR)
        pulls = [asyncio.ensure_future(pair.pull([63 - block], [block])) for block in range(64)]
        doomed = rng.permutation(64)[:32]
        for block in doomed:
            await asyncio.sleep(0)
            pulls[block].cancel()
        results = await asyncio.gather(*pulls, return_exceptions=True)
        received = pair.pool.received()
        for block, result in enumerate(results):
            if not (block in doomed and isinstance(result, asyncio.CancelledError)):
                assert (result.nbytes, received[block]) == (2 * lab.block_nbytes, (FAR, 63 - block))


@tcp_only
@pytest.mark.parametrize("end", [unregister, close])
async def test_memory_outlives_its_last_reference_while_a_transfer_is_in_flight(lab, end):
    pair = await lab.pair(relayed=True, block_nbytes=LARGE)
    pool = Pool(NEAR, block_nbytes=LARGE)
    alive = weakref.ref(pool.layers[0].base)
    pair.cache = pair.engine.register_cache("dropped", pool.layers)
    pair.relay.inbound.pause(after=16 * LARGE)
    pulling = await started(pair.pull(ALL, ALL))
    await pair.relay.inbound.holding()
    pulling.cancel()
    del pool, pulling
    gc.collect()
    assert alive() is not None

    await end(pair, None)
    pair.cache = None
    await eventually(lambda: gc.collect() >= 0 and alive() is None)
    successor = Pool(REUSED, block_nbytes=LARGE)  # likely to be given the same pages
    pair.relay.inbound.resume()
    await give_stragglers_a_chance(lab, pair)
    assert successor.received() == {}


# 3. Never wrong bytes with success.


@tcp_only
@both_sizes
async def test_a_source_unregistered_while_the_relay_holds_it_never_yields_new_bytes(lab):
    async def reuse(side):
        await side.engine.unregister(side.cache)
        side.pool.fill(REUSED)

    pair = await lab.pair(relayed=True, blocks=256 if lab.block_nbytes == LARGE else 16)
    blocks = pair.pool.blocks
    pulling = await hold_halfway(lab, pair, lambda: pair.pull(blocks, blocks))
    await pair.far.run(reuse)
    pair.relay.inbound.resume()
    result = await outcome(pulling)
    assert isinstance(result, kvflow.NotFoundError) or pair.pool.received() == moved(FAR, blocks, blocks)


@every_path
@owners_endings
async def test_a_reader_frozen_midway_fails_if_its_source_lets_go(lab, end, error, transport, memory):
    async def pull_everything(side):
        await side.engine.pull_blocks(await side.peer.cache("kv"), side.cache, blocks, blocks)

    options = {}
    if (transport, memory) in IPC_PATHS:
        # A frozen reader cannot close its import, so its source waits for the link to end and goes first.
        # The stand-in's streams freeze with their process, and may be taken for hung.
        options, error = {"liveness": 2}, (error, kvflow.PeerLostError, kvflow.DeviceError)
        lab.excuse(standin.EXPORTER_FIRST)
    pair = await lab.pair(options=options, **HUGE)
    blocks = pair.pool.blocks
    await pair.far.freeze_when_touched()
    pulling = pair.far.run(pull_everything)
    await pair.far.frozen()
    await end(pair, None)
    pair.pool.fill(REUSED)
    pair.far.thaw()
    result = await outcome(pulling)
    assert isinstance(result, error) or await pair.far.received() == moved(NEAR, blocks, blocks)


@local_only
@pytest.mark.parametrize("memory", ["ordinary", "host/npu"])
@endings(unregister, close)
async def test_a_source_that_is_unmapped_midway_is_reported_as_let_go(lab, end, error):
    async def pull_everything(side):
        await side.engine.pull_blocks(await side.peer.cache("doomed"), side.cache, blocks, blocks)

    def was_read():
        # Not the first page, which registering touches.
        page, resident = ctypes.c_void_p(source[0, 4].ctypes.data), ctypes.c_uint8()
        assert libc.mincore(page, 1, ctypes.byref(resident)) == 0
        return resident.value

    pair = await lab.pair(**HUGE)
    blocks, libc = pair.pool.blocks, ctypes.CDLL(None)
    source = np.frombuffer(mmap.mmap(-1, 128 << 20), np.uint8).reshape(2, len(blocks), -1)
    pair.cache = pair.engine.register_cache("doomed", list(source), access="r")
    assert not was_read()
    pulling = pair.far.run(pull_everything)
    await eventually(was_read, every=0)
    await pair.far.freeze()
    await end(pair, None)
    assert libc.mprotect(ctypes.c_void_p(source.ctypes.data), source.nbytes, 0) == 0
    # The reader's copy must fail before its reactor hears why.
    for thread in Path(f"/proc/{pair.far.pid}/task").iterdir():
        os.sched_setaffinity(int(thread.name), [min(os.sched_getaffinity(0))])
        if (thread / "comm").read_text() == "kvflow-reactor\n":
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    pair.far.thaw()
    assert isinstance(await outcome(pulling), error | None)
    await pair.far.kill()


@every_path
async def test_a_push_cancelled_midway_never_announces_new_bytes(lab):
    pair = await lab.pair(**HUGE)
    blocks = pair.pool.blocks
    await pair.far.freeze_when_touched()
    pushing = await started(pair.push(blocks, blocks, notify="arrived"))
    await pair.far.frozen()
    await cancel(pair, pushing)
    pair.pool.fill(REUSED)
    pair.far.thaw()
    await give_stragglers_a_chance(lab, pair)
    await pair.engine.send(pair.peer, "end")

    async def first_message(side):
        return (await side.engine.receive())[1]

    assert await pair.far.run(first_message) == "end" or await pair.far.received() == moved(
        NEAR, blocks, blocks
    )


@every_path
async def test_a_reader_frozen_midway_fails_if_its_source_is_killed(lab):
    reader, source = await lab.far("reader", seed=NEAR), await lab.far("source")
    await asyncio.gather(reader.add_cache(**HUGE), source.add_cache(**HUGE))
    await reader.connect(source.address)
    await reader.freeze_when_touched()
    blocks = range(HUGE["blocks"])
    pulling = reader.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, blocks, blocks))
    await reader.frozen()
    await source.kill()
    reader.thaw()
    result = await outcome(pulling)
    assert isinstance(result, kvflow.PeerLostError) or await reader.received() == moved(FAR, blocks, blocks)
