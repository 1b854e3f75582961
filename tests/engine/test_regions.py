"""Reading and writing spans of flat memory."""

import numpy as np
import pytest
from support import FAR, NEAR, any_transport, every_path, noise
from support.memory import new_memory

import kvflow

NBYTES = 3_000_001


def add_region(side, access="rw"):
    side.memory = new_memory(NBYTES, np.uint8, side.shape["memory"])
    side.memory.array[:] = noise(side.seed, NBYTES)
    side.memory.upload()
    return side.engine.register_region("flat", side.memory.tensor(), access=access)


async def regions(pair, access="rw"):
    await pair.far.do(add_region, access)
    return add_region(pair.near), await pair.peer.region("flat")


def applied(src, dst, spans):
    for src_offset, dst_offset, nbytes in spans:
        dst[dst_offset : dst_offset + nbytes] = src[src_offset : src_offset + nbytes]
    return dst


def holds(side, src_seed, spans):
    expected = applied(noise(src_seed, NBYTES), noise(side.seed, NBYTES), spans)
    return np.array_equal(side.memory.download(), expected)


def far_holds(pair, spans):
    return pair.far.run(holds, NEAR, spans)


@every_path
async def test_reads_and_writes_of_every_size_move_exactly_their_bytes(pair):
    local, remote = await regions(pair)
    sizes = [1, 7, 63, 4096, 20_001, 65_535, 65_536, 65_537, 1_000_003]
    starts = np.cumsum([0, *sizes[:-1]]) + 3 * np.arange(len(sizes))
    reads = [(int(start) + 5, int(start), size) for start, size in zip(starts, sizes, strict=True)]
    writes = [(NBYTES - dst - size, NBYTES - src - size, size) for src, dst, size in reads]
    for read, write in zip(reads, writes, strict=True):
        assert (await pair.engine.read(remote, local, [read])).nbytes == read[2]
        assert (await pair.engine.write(local, remote, [write])).nbytes == write[2]
    assert holds(pair.near, FAR, reads)
    assert await far_holds(pair, writes)


@every_path
@pytest.mark.parametrize("count", [20, 20_000])
async def test_an_array_of_scattered_spans_moves_in_one_call(pair, count):
    local, remote = await regions(pair)
    rng = np.random.default_rng(count)
    src, dst = rng.integers(0, 1_000_000, count), 2_000_000 + 50 * rng.permutation(count)
    spans = np.column_stack([src, dst, rng.integers(0, 51, count)])
    assert (await pair.engine.read(remote, local, spans)).nbytes == spans[:, 2].sum()
    await pair.engine.write(local, remote, spans)
    assert holds(pair.near, FAR, spans)
    assert await far_holds(pair, spans)


async def test_a_whole_region_and_none_of_it_can_move(pair):
    local, remote = await regions(pair)
    assert (await pair.engine.write(local, remote, [])).nbytes == 0
    assert (await pair.engine.read(remote, local, [(NBYTES, NBYTES, 0)])).nbytes == 0
    await pair.engine.read(remote, local, [(0, 0, NBYTES)])
    assert np.array_equal(pair.near.memory.download(), noise(FAR, NBYTES))


async def test_bad_spans_are_refused_before_a_byte_moves(pair):
    local, remote = await regions(pair)
    for bad in [
        (NBYTES - 7, 100, 8),
        (100, NBYTES - 7, 8),
        (-1, 100, 8),
        (100, -1, 8),
        (100, 100, -8),
        (100, 100, 2**63 - 1),
        (2**63 - 1, 2**63 - 1, 2),
        (2**64 - 4, 100, 8),
        (100, 100, 8.0),
        (100, 100),
        (100, 7, 8),  # overlaps the first span's destination
    ]:
        with pytest.raises(kvflow.InvalidArgumentError):
            await pair.engine.read(remote, local, [(0, 0, 8), bad])
        with pytest.raises(kvflow.InvalidArgumentError):
            await pair.engine.write(local, remote, [(0, 0, 8), bad])
    await pair.assert_unharmed()
    assert np.array_equal(pair.near.memory.download(), noise(NEAR, NBYTES))
    assert await far_holds(pair, [])


async def test_a_region_opened_for_reading_cannot_be_written(pair):
    local, remote = await regions(pair, access="r")
    with pytest.raises(kvflow.AccessDeniedError, match="flat"):
        await pair.engine.write(local, remote, [(0, 0, 8)])
    await pair.engine.read(remote, local, [(0, 0, 8)])
    assert pair.near.memory.array[:8].tolist() == noise(FAR, NBYTES)[:8].tolist()
    assert await far_holds(pair, [])


@any_transport
async def test_caches_and_regions_are_not_interchangeable(pair):
    local, remote = await regions(pair)
    with pytest.raises(kvflow.InvalidArgumentError):
        await pair.engine.read(pair.remote, pair.cache, [(0, 0, 8)])
    with pytest.raises(kvflow.InvalidArgumentError):
        await pair.engine.pull_blocks(remote, local, [0], [0])
    await pair.assert_unharmed()
