"""What memfabric's and Mooncake's TransferEngines share: transfers between raw addresses."""

import asyncio
import logging
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import any_transport, both_ways, eventually, still_pending

from kvflow.engine.lowlevel import AddressMap, grant_of
from kvflow.engine.transfers import Transfers

from .hosts import NBYTES, FarHost, Host, copied, pattern, process, scattered, two

both_libraries = pytest.mark.parametrize("library", ["memfabric", "tcp"], ids=["memfabric", "mooncake-tcp"])
REFUSED = {"memfabric": -2000, "tcp": -1}
HALF = NBYTES // 2


def batch(near, far, way, ours, theirs, lengths):
    call = near.engine.batch_transfer_sync_write if way == "push" else near.engine.batch_transfer_sync_read
    return call(far.name, [near.base + at for at in ours], [far.base + at for at in theirs], list(lengths))


async def assert_moved(near, far, way, ours=(), theirs=(), lengths=()):
    here, there = pattern(1), pattern(2)
    if way == "push":
        there = copied(here, there, ours, theirs, lengths)
    else:
        here = copied(there, here, theirs, ours, lengths)
    assert np.array_equal(near.bytes(), here) and np.array_equal(await far.bytes(), there)


def test_the_map_agrees_with_a_search_of_overlapping_regions():
    rng, regions, ranges = np.random.default_rng(0), AddressMap(), []
    for _ in range(200):
        if len(ranges) > rng.integers(8):
            gone = ranges[rng.integers(len(ranges))][0]
            assert sorted(regions.pop(gone)) == sorted(each for each in ranges if each[0] == gone)
            ranges = [each for each in ranges if each[0] != gone]
        else:
            ranges.append(rng.integers(1, 60, 2).tolist())
            regions.add(*ranges[-1], ranges[-1])
        for address in *range(130), 2**63 - 1, 2**64 - 1:
            length = int(rng.choice([1, 2, 7, 30, 2**63 - 1]))
            holders = [[at, n] for at, n in ranges if at <= address and address + length <= at + n]
            assert regions.get(address, length) in (holders or [None])
            overlaps = any(at < address + length and address < at + n for at, n in ranges)
            assert regions.overlaps(address, length) == overlaps


@any_transport
@both_libraries
async def test_a_batch_between_known_regions_needs_nothing_of_the_loop(lab, library, monkeypatch):
    near, far = await two(lab, library, register=False)
    for offset in 0, HALF:
        assert (near.register(offset, HALF), await far.register(offset, HALF)) == (0, 0)
    assert batch(near, far, "push", [0], [0], [8]) == 0
    pieces = [0, 8, HALF], [0, HALF, 64], [8, 8, 8]
    with monkeypatch.context() as patch:
        patch.setattr(near.engine._opened, "_runner", None)
        assert batch(near, far, "push", *pieces) == 0
    await assert_moved(near, far, "push", *pieces)


@any_transport
async def test_one_new_region_among_many_is_found_without_listing_them_all(lab, monkeypatch):
    near, far = (lab._own(Host("tcp", seed)) for seed in (1, 2))
    assert {near.register(), *(far.register(64 * index, 64) for index in range(32))} == {0}
    assert batch(near, far, "push", [0], [0], [64]) == far.register(HALF, 64) == 0
    with monkeypatch.context() as patch:
        patch.setattr("kvflow.Peer.regions", None)
        assert batch(near, far, "push", [64], [HALF], [64]) == 0
    assert batch(near, far, "push", [0], [HALF], [65]) == -1
    assert np.array_equal(far.bytes(), copied(pattern(1), pattern(2), [0, 64], [0, HALF], [64, 64]))


@any_transport
@both_libraries
@both_ways
@pytest.mark.parametrize(
    "memory", ["ordinary", "npu/npu", "cuda/cuda", pytest.param("ordinary/npu", marks=pytest.mark.heavy)]
)
async def test_a_batch_is_scattered_over_many_regions_and_memory_never_registered(lab, library, memory, way):
    near, far = await two(lab, library, memory, register=False)
    for offset in range(0, HALF, NBYTES // 8):
        assert near.register(offset, NBYTES // 8) == 0
    for offset in range(0, NBYTES, NBYTES // 4):
        assert await far.register(offset, NBYTES // 4) == 0
    pieces = scattered(3, 128)
    assert batch(near, far, way, *pieces) == 0
    await assert_moved(near, far, way, *pieces)
    stats = near.engine._opened._engine.stats()
    assert stats["regions"] == stats["grants"] == 4


@any_transport
@both_ways
@pytest.mark.parametrize("memory", ["ordinary", pytest.param("npu/npu", marks=pytest.mark.heavy)])
async def test_unregistered_pieces_share_a_few_transfers(lab, memory, way):
    near, far = await two(lab, "memfabric", memory, register=False)
    assert await far.register() == 0
    pieces = scattered(4, 70_000)
    assert batch(near, far, way, *pieces) == 0
    await assert_moved(near, far, way, *pieces)
    stats = near.engine._opened._engine.stats()
    assert (stats["transfers_done"], stats["grants"]) == (2, 0)


@any_transport
async def test_a_write_describes_each_unregistered_piece_to_one_region_only(lab, monkeypatch):
    near, far = await two(lab, "memfabric", "npu/npu", register=False)
    for offset in range(0, NBYTES, NBYTES // 4):
        assert await far.register(offset, NBYTES // 4) == 0
    described, planned = [], Transfers.planned

    def record(self, src, *rest, **options):
        described.append(len(grant_of(src).addresses))
        return planned(self, src, *rest, **options)

    monkeypatch.setattr(Transfers, "planned", record)
    pieces = scattered(5, 128)
    assert batch(near, far, "push", *pieces) == 0
    await assert_moved(near, far, "push", *pieces)
    assert described == [32] * 4


@any_transport
@both_libraries
async def test_a_batch_with_one_bad_piece_is_refused_whole(lab, library, caplog):
    near, far = await two(lab, library, register=False)
    assert (near.register(0, HALF), await far.register(4096, HALF)) == (0, 0)
    unmapped = mmap.PAGESIZE - near.base
    for way in "push", "pull":
        for ours, theirs, length, cause in [
            (64, 4095, 2, "no registered region"),
            (64, 4096 + HALF - 1, 2, "no registered region"),
            (64, 4096 + HALF, 1, f"1 bytes at {far.base + 4096 + HALF:#x}"),
            (64, -far.base, 1, "no registered region"),
            (64, 2**64 - 1 - far.base, 2, "0xffffffffffffffff"),
            (64, 8192, 2**64 - 1, "out of range"),
            (HALF, 8192, 2**63 - 1, "out of range"),
            (HALF - 1, 8192, 2, "run past their registration"),
            (unmapped, 8192, 1, "not this process's memory"),
            (-near.base, 8192, 1, "cannot be memory"),
            (4, 4098, 8, "overlap"),
        ]:
            caplog.clear()
            assert batch(near, far, way, [0, ours], [4096, theirs], [8, length]) == REFUSED[library]
            assert cause in caplog.text
        assert batch(near, far, way, [0, 8], [4096], [8, 8]) == -1
        assert batch(near, far, way, [], [], []) == batch(near, far, way, [0], [0], [0]) == 0
    for wrong in [-1], [1.0], [2**64], b"12345678", None:
        with pytest.raises(TypeError):
            near.engine.batch_transfer_sync_write(far.name, [near.base], [far.base], wrong)
    await assert_moved(near, far, "push")

    assert batch(near, far, "push", [0, 0], [4096, 4096], [8, 8]) == 0  # the same piece twice
    await assert_moved(near, far, "push", [0], [4096], [8])


@any_transport
@both_libraries
@both_ways
async def test_pieces_from_different_regions_may_not_overlap_in_the_destination(lab, library, way, caplog):
    near, far = await two(lab, library, register=False)
    for offset in 0, HALF:
        assert (near.register(offset, HALF), await far.register(offset, HALF)) == (0, 0)

    def ends(sources, destinations):
        return (sources, destinations) if way == "push" else (destinations, sources)

    for destinations in [0, 7], [7, 0], [0, 0]:
        assert batch(near, far, way, *ends([0, HALF], destinations), [8, 8]) == REFUSED[library]
    assert caplog.text.count("overlap in the destination") == 3
    await assert_moved(near, far, way)
    pieces = *ends([0, HALF, 0], [0, 8, 0]), [8, 8, 8]
    assert batch(near, far, way, *pieces) == 0
    await assert_moved(near, far, way, *pieces)


@any_transport
@both_libraries
@both_ways
async def test_the_two_sides_of_an_engines_transfer_to_itself_may_not_overlap(lab, library, way, caplog):
    near = lab._own(Host(library, 1))
    assert near.register() == 0
    assert batch(near, near, way, [0], [0], [64]) == 0
    overlapping = [([0], [63], [64]), ([63], [0], [64]), ([0, 200], [100, 7], [8, 8])]
    for pieces in overlapping:
        assert batch(near, near, way, *pieces) == REFUSED[library]
    assert caplog.text.count("overlap in memory") == len(overlapping)
    assert np.array_equal(near.bytes(), pattern(1))
    ours, theirs, lengths = [0, 24], [8, 16], [8, 8]
    assert batch(near, near, way, ours, theirs, lengths) == 0
    ends = (ours, theirs) if way == "push" else (theirs, ours)
    assert np.array_equal(near.bytes(), copied(pattern(1), pattern(1), *ends, lengths))


@any_transport
@both_libraries
@both_ways
async def test_a_peers_later_registrations_are_noticed_at_once(lab, library, way):
    near, far = await two(lab, library, register=False)
    assert batch(near, far, way, [0], [0], [100]) == REFUSED[library]
    assert await far.register(0, HALF) == 0
    assert batch(near, far, way, [0], [0], [100]) == 0
    assert await far.unregister() == 0
    assert batch(near, far, way, [200], [200], [100]) == REFUSED[library]
    assert await far.register(0, 1000) == 0
    assert batch(near, far, way, [400], [400], [100]) == 0
    assert (await far.unregister(), await far.register(600, NBYTES - 600)) == (0, 0)  # unseen in between
    assert batch(near, far, way, [600], [600], [100]) == 0
    await assert_moved(near, far, way, [0, 400, 600], [0, 400, 600], [100] * 3)


@any_transport
async def test_a_restarted_peer_is_reached_but_not_by_a_call_made_before(lab, caplog):
    near, far = await two(lab, "memfabric")
    assert batch(near, far, "push", [0], [0], [8]) == 0
    await far.child.freeze()
    pending = asyncio.ensure_future(asyncio.to_thread(batch, near, far, "push", [0], [0], [NBYTES]))
    assert await still_pending(pending)
    await far.child.kill()
    assert await pending == -1
    assert batch(near, far, "push", [0], [0], [8]) == -1  # at once: it dials only once

    far = await FarHost.start(lab, "memfabric", 2, name=far.name)
    assert await far.register() == 0
    assert batch(near, far, "push", [8], [16], [32]) == 0
    await assert_moved(near, far, "push", [8], [16], [32])


@any_transport
@both_libraries
async def test_many_threads_transfer_and_register_at_once(lab, library):
    near, far = await two(lab, library, register=False)
    assert await far.register() == 0
    share = NBYTES // 8

    def work(index):
        at, way = index * share, ("push", "pull")[index % 2]
        codes = [near.register(at, share)]
        codes += [batch(near, far, way, [piece], [piece], [4096]) for piece in range(at, at + share, 4096)]
        return {*codes, near.unregister(at)}

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(8))) == [{0}] * 8
    merged = np.where(np.arange(NBYTES) // share % 2, pattern(2), pattern(1))
    assert np.array_equal(near.bytes(), merged) and np.array_equal(await far.bytes(), merged)


@any_transport
@both_libraries
async def test_an_engine_reaches_its_own_memory_by_its_name(lab, library):
    host = lab._own(Host(library, 1))
    assert host.register() == 0
    assert batch(host, host, "push", [0], [HALF], [HALF]) == 0
    assert np.array_equal(host.bytes(), np.tile(pattern(1)[:HALF], 2))


@any_transport
@both_libraries
async def test_a_bad_registration_leaves_none_of_its_batch(lab, library):
    host = lab._own(Host(library, 1))
    for address, nbytes in (host.base + HALF, 0), (0, 8), (mmap.PAGESIZE, 8), (host.base + HALF, 2**63):
        assert host.engine.batch_register_memory([host.base, address], [8, nbytes]) == REFUSED[library]
    assert host.engine.batch_register_memory([host.base], [8, 8]) == -1
    assert host.unregister() == {"memfabric": -2007, "tcp": -3}[library]


@any_transport
@both_libraries
async def test_engines_take_the_secret_from_the_environment(lab, library, monkeypatch, caplog):
    far = await FarHost.start(lab, library, 2)
    monkeypatch.setenv("KVFLOW_SECRET", "not the child's")
    near = lab._own(Host(library, 1))
    assert await far.register() == 0
    with caplog.at_level(logging.WARNING):
        assert batch(near, far, "pull", [0], [0], [8]) == -1
    assert "secret" in caplog.text and "not the child's" not in caplog.text
    await assert_moved(near, far, "pull")


@any_transport
@pytest.mark.heavy
@pytest.mark.parametrize("memory", ["npu"])
async def test_registering_a_new_tensor_waits_until_it_is_zeroed(lab, memory):
    def register(side):
        import torch

        side.host, side.tensor = Host("memfabric", 2), torch.zeros(NBYTES, dtype=torch.uint8, device="npu")
        assert side.host.engine.register_memory(side.tensor.data_ptr(), NBYTES) == 0
        return side.host.name, side.tensor.data_ptr()

    child, near = await process(lab, torch_npu=True), lab._own(Host("memfabric", 1, memory))
    name, address = await child.run(register)
    assert near.engine.transfer_sync_write(name, near.base, address, NBYTES) == 0
    assert np.array_equal(await child.run(lambda side: side.tensor.cpu().numpy()), pattern(1))
    await child.run(lambda side: side.host.engine.destroy())


@any_transport
@pytest.mark.parametrize("count", [1, 2], ids=["one piece", "a batch"])
async def test_unregistering_fails_a_read_in_flight_for_good(lab, count):
    near, far = await two(lab, "tcp")
    assert near.engine.get_first_buffer_address(far.name) == far.base
    engine = near.engine._opened._engine
    await far.child.freeze()
    offsets = [0, HALF][:count]
    reading = asyncio.ensure_future(
        asyncio.to_thread(batch, near, far, "pull", offsets, offsets, [HALF] * count)
    )
    await eventually(lambda: engine.stats()["operations"])
    assert near.unregister() == 0
    far.child.thaw()
    assert await reading == -1
    assert np.array_equal(near.bytes(), pattern(1))
