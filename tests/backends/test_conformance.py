"""What every back end must do. Its row in BACKEND_PATHS runs these, and every test marked `every_path`."""

import asyncio
import itertools

import pytest
from support import FAR, LARGE, NEAR, REUSED, both_ways, every_backend, moved, outcome, started
from support.marks import BACKEND_PATHS

import kvflow
from kvflow._native import BACKENDS

MIB = 1 << 20
# A back end's slice is at most 16 MiB, so this takes several of them.
SEVERAL_SLICES = {"layers": 2, "blocks": 9, "block_nbytes": MIB + 8}
ALL = range(9)


def packed_nbytes(side):
    return side.engine.stats()["packed_nbytes"]


def test_every_back_end_has_paths_over_its_own_transport():
    tested = {name: {transport for transport, _ in paths} for name, paths in BACKEND_PATHS.items()}
    assert tested == {name: {transport} for name, transport in BACKENDS.items()}


@every_backend
@both_ways
async def test_it_moves_its_own_memory_without_staging(lab, way, transport):
    pair = await lab.pair(**SEVERAL_SLICES)
    src, dst = [8, 1, 2, 3, 0, 6, 5, 4], [0, 5, 6, 7, 2, 1, 3, 8]
    done = await pair.move(way, src, dst)
    assert (done.transport, done.nbytes) == (transport, 16 * (MIB + 8))
    await pair.assert_moved(way, src, dst)
    assert packed_nbytes(pair.near) == await pair.far.run(packed_nbytes) == 0


@every_backend
async def test_it_carries_moves_of_every_size_both_ways_at_once(lab):
    pair = await lab.pair(layers=1, blocks=256, block_nbytes=32 << 10)
    # Nothing, the most that travels inline, and moves on either side of a slice's end.
    cuts = [0, 0, 1, 3, 6, 14, 23, 55, 88, 128]
    runs = [range(start, end) for start, end in itertools.pairwise(cuts)]
    pulls = [pair.pull(run, run) for run in runs]
    pushes = [pair.push(*[[block + 128 for block in run]] * 2) for run in runs]
    await asyncio.gather(*pulls, *pushes)
    assert pair.pool.received() == moved(FAR, range(128), range(128))
    assert await pair.far.received() == moved(NEAR, range(128, 256), range(128, 256))


@every_backend
async def test_a_cancelled_move_writes_no_more_and_spares_the_link(lab):
    pair = await lab.pair(**SEVERAL_SLICES)
    await pair.pull([0], [0])  # So that the next one is under way when it is cancelled.
    pulling = await started(pair.pull(ALL, ALL))
    pulling.cancel()
    await outcome(pulling)
    pair.pool.fill(REUSED)
    await pair.pull([1], [2])
    await pair.engine.unlink(pair.peer)
    assert pair.pool.received() == moved(FAR, [1], [2])


@every_backend
async def test_it_forgets_memory_that_was_unregistered(lab):
    async def replace(side):
        await side.engine.unregister(side.cache)
        side.pool.fill(REUSED)
        side.add_cache(seed=9, block_nbytes=LARGE)

    pair = await lab.pair(block_nbytes=LARGE)
    await pair.pull([0], [1])
    await pair.far.run(replace)
    with pytest.raises(kvflow.NotFoundError):
        await pair.pull([2], [1])
    pair.pool.fill(NEAR)
    await pair.link()
    await pair.pull([0], [1])
    assert pair.pool.received() == moved(9, [0], [1])


@every_backend
@both_ways
async def test_a_dead_peer_fails_the_move(lab, way):
    pair = await lab.pair(block_nbytes=LARGE)
    await pair.move(way, [0], [1])
    await pair.far.kill()
    with pytest.raises(kvflow.PeerLostError):
        await pair.move(way, [2], [3])
