"""Which way device memory goes, in how many device tasks, and through how much pinned memory."""

import asyncio

import numpy as np
import pytest
from support import (
    FAR,
    LARGE,
    NEAR,
    any_transport,
    both_ways,
    both_wires,
    eventually,
    local_only,
    moved,
    on_devices,
    on_npu,
    standin,
    started,
    tcp_only,
)

MIB = 1 << 20
BUFFER_NBYTES = 16 * MIB
COPIES = ("aclrtMemcpyAsync", "aclrtMemcpy2dAsync", "aclrtMemcpyBatch")
SRC, DST = [9, 1, 2, 3, 14, 6], [0, 5, 6, 7, 2, 11]


def peak(side=None):
    return standin.gauge("peak_pinned_nbytes")


@pytest.mark.parametrize("transport", ["tcp", "local", "rdma"])
@pytest.mark.parametrize("memory", ["npu/npu", "cuda/cuda"])
@both_ways
async def test_a_transfer_between_devices_names_its_wire(lab, way, transport):
    pair = await lab.pair(block_nbytes=LARGE)
    assert (await pair.move(way, SRC, DST)).transport == transport
    await pair.assert_moved(way, SRC, DST)


@pytest.mark.standin
@local_only
@both_ways
@pytest.mark.parametrize("memory", ["npu/npu", "npu/npu_other", "npu_expandable/npu_expandable"])
async def test_on_one_host_the_receiver_imports_and_copies_with_no_pinned_memory(pair, way):
    def usage(side):
        return [standin.gauge(name) for name in ("imports", "exports", "peak_pinned_nbytes")]

    for _ in range(3):
        assert (await pair.move(way, SRC, DST)).transport == "local"
    await pair.assert_moved(way, SRC, DST)
    sides = [usage(None), await pair.far.run(usage)]
    assert (sides if way == "pull" else sides[::-1]) == [[1, 0, 0], [0, 1, 0]]


@pytest.mark.standin
@local_only
@pytest.mark.parametrize("memory", ["npu_expandable"])
@pytest.mark.parametrize("prepare", [None, standin.load_old], ids=["recent", "old"])
async def test_tensors_that_span_the_mappings_of_an_expandable_segment_are_imported(lab, prepare):
    source, near, shape = await lab.process(prepare=prepare), await lab.near(), {"block_nbytes": 300_000}
    await source.start("source", **lab.options())
    await source.add_cache(**shape)
    near.add_cache(**shape)
    await near.connect(source.address)
    await near.engine.pull_blocks(near.remote, near.cache, range(16), range(16))
    assert near.received() == moved(FAR, range(16), range(16))
    assert (standin.gauge("imports"), peak()) == (2, 0)


@pytest.mark.standin
@local_only
@pytest.mark.parametrize(
    ("memory", "obstacle"),
    [
        ("npu/npu_keyless", lambda side: None),
        ("npu/npu_other", lambda side: standin.switch_off("peer_access")),
        ("npu/npu", lambda side: standin.refuse("aclrtIpcMemImportByKey")),
        ("npu/npu", lambda side: standin.refuse("aclrtIpcMemSetImportPid")),
    ],
    ids=["no-key", "no-peer-access", "import-refused", "pid-refused"],
)
async def test_memory_that_cannot_be_imported_is_staged_with_one_warning(pair, obstacle, caplog):
    obstacle(None)
    await pair.far.run(obstacle)
    for _ in range(2):
        await pair.pull(SRC, DST)
    await pair.assert_moved("pull", SRC, DST)
    assert (standin.gauge("imports"), peak()) == (0, BUFFER_NBYTES)
    [said] = caplog.messages
    assert "cannot be imported" in said and "stand-in: " in said


@pytest.mark.standin
@any_transport
@pytest.mark.parametrize(
    ("src", "dst", "off", "staged"),
    [
        ("npu", "npu", [], False),
        ("npu", "npu_other", [], False),
        ("npu_other", "npu", ["peer_access"], True),
        ("npu", "pinned", [], False),
        ("pinned", "npu", [], False),
        ("npu", "ordinary", [], True),
        ("shared", "npu", [], True),
    ],
)
async def test_copy_blocks_is_staged_only_where_the_device_cannot_reach(lab, src, dst, off, staged):
    standin.switch_off(*off)
    near = await lab.near()
    caches = near.add_cache("src", seed=FAR, memory=src), near.add_cache(memory=dst)
    before = peak()
    assert (await near.engine.copy_blocks(*caches, SRC, DST)).transport == "npu"
    assert near.received() == moved(FAR, SRC, DST)
    assert (peak() > before) == staged


@on_npu
@any_transport
@pytest.mark.parametrize("host", ["ordinary", "shared", "pinned"])
async def test_blocks_swap_out_and_back_in(lab, host):
    near, shape = await lab.near(), {"blocks": 40, "block_nbytes": 500_000}
    cache, swap = near.add_cache(**shape), near.add_cache("swap", seed=FAR, memory=host, **shape)
    there, back = np.random.default_rng(0).permutation(40), np.roll(range(40), 1)
    await near.engine.copy_blocks(cache, swap, range(40), there)
    await near.engine.copy_blocks(swap, cache, there, back)
    assert near.received() == moved(NEAR, range(40), back)


@on_npu
@tcp_only
async def test_evenly_spaced_blocks_too_wide_for_a_2d_copy_arrive(lab):
    near, shape = await lab.near(), {"layers": 1, "blocks": 6, "block_nbytes": 5_000_008}
    await near.engine.copy_blocks(
        near.add_cache("src", seed=FAR, **shape), near.add_cache(**shape), [0, 2, 4], [1, 3, 5]
    )
    assert near.received() == moved(FAR, [0, 2, 4], [1, 3, 5])


@pytest.mark.standin
@pytest.mark.parametrize(
    ("off", "src", "expected"),
    [
        ([], range(100), {"aclrtMemcpyAsync": 1}),
        ([], range(0, 200, 2), {"aclrtMemcpy2dAsync": 1}),
        ([], range(90, 0, -10), {"aclrtMemcpyBatch": 1}),
        ([], [90, 40, 7, 3], {"aclrtMemcpyAsync": 4}),
        (["2d"], range(0, 200, 2), {"aclrtMemcpyBatch": 1}),
        (["batch"], range(90, 0, -10), {"aclrtMemcpyAsync": 9}),
        (["batch", "2d"], range(0, 200, 2), {"aclrtMemcpyAsync": 100}),
    ],
)
@any_transport
async def test_neighbours_merge_and_batch_and_2d_copies_are_used_if_they_work(lab, off, src, expected):
    standin.switch_off(*off)
    near, shape = await lab.near(), {"layers": 1, "blocks": 200}
    caches = near.add_cache("src", seed=FAR, memory="npu", **shape), near.add_cache(memory="pinned", **shape)
    for _ in range(2):  # the first finds out what works
        near.pool.fill(NEAR)
        standin.take_calls()
        await near.engine.copy_blocks(*caches, src, range(len(src)))
        calls = standin.take_calls()
        assert near.received() == moved(FAR, src, range(len(src)))
    assert {name: calls[name] for name in COPIES if calls[name]} == expected


@pytest.mark.standin
@on_npu
@both_wires
async def test_a_cann_without_the_recent_calls_works(lab):
    old, near = await lab.process(prepare=standin.load_old), await lab.near()
    await old.start("old", **lab.options())
    await old.add_cache()
    near.add_cache()
    await near.connect(old.address)
    await near.engine.pull_blocks(near.remote, near.cache, SRC, DST)
    await near.engine.push_blocks(near.cache, near.remote, [1, 3, 4], [8, 10, 12])
    assert near.received() == moved(FAR, SRC, DST)
    assert await old.received() == moved(NEAR, [1, 3, 4], [8, 10, 12])


@pytest.mark.standin
@on_devices
@any_transport
async def test_copies_in_one_direction_overlap(lab):
    near, shape = await lab.near(), {"layers": 1, "blocks": 4, "block_nbytes": BUFFER_NBYTES}
    caches = near.add_cache("src", seed=FAR, **shape), near.add_cache(**shape)
    standin.hang_next_copy()
    before = standin.gauge("finished_copies")
    copying = await started(near.engine.copy_blocks(*caches, range(4), range(4)))
    await eventually(lambda: standin.gauge("finished_copies") == before + 3)
    standin.resume()
    await copying
    assert near.received() == moved(FAR, range(4), range(4))


@pytest.mark.standin
@on_devices
@tcp_only
async def test_the_wire_runs_ahead_while_a_device_copy_is_under_way(lab, memory):
    pair = await lab.pair(relayed=True, layers=1, blocks=80, block_nbytes=MIB)
    standin.pause()
    pulling = await started(pair.pull(range(80), range(80)))
    await eventually(
        lambda: pair.relay.inbound.nbytes >= 3 * BUFFER_NBYTES and standin.gauge("queued_copies")
    )
    assert not pair.pool.touched()
    assert pair.engine.stats()[f"{memory}_pinned_nbytes"] == 3 * BUFFER_NBYTES
    standin.resume()
    await pulling
    await pair.assert_moved("pull", range(80), range(80))


@pytest.mark.standin
@on_devices
@tcp_only
async def test_the_source_copies_ahead_while_the_wire_is_held(lab):
    def copied_ahead(side):
        return eventually(lambda: standin.gauge("finished_copies") == 3)

    pair = await lab.pair(relayed=True, layers=1, blocks=80, block_nbytes=MIB)
    pair.relay.inbound.pause(after=MIB)
    pulling = await started(pair.pull(range(80), range(80)))
    await pair.far.run(copied_ahead)
    assert not pair.pool.touched()
    pair.relay.inbound.resume()
    await pulling
    await pair.assert_moved("pull", range(80), range(80))


@pytest.mark.standin
@pytest.mark.parametrize(("transport", "memory"), [("tcp", "npu"), ("local", "npu_keyless")])
@pytest.mark.parametrize(("options", "most"), [({"staging": "32MiB"}, 32 * MIB), ({}, 256 * MIB)])
async def test_pinned_memory_is_bounded_while_both_ends_pull_and_push(lab, options, most):
    async def exchange(side):
        remote = await side.peer.cache("kv")
        async with asyncio.TaskGroup() as group:
            for block in range(40):
                group.create_task(side.engine.pull_blocks(remote, side.cache, [block], [40 + block]))
                group.create_task(side.engine.push_blocks(side.cache, remote, [block], [80 + block]))
                group.create_task(side.engine.copy_blocks(side.cache, side.caches["swap"], [block], [block]))

    pair = await lab.pair(options=options, blocks=120, block_nbytes=LARGE)
    swap = {"blocks": 40, "block_nbytes": LARGE, "memory": "ordinary"}
    await pair.far.add_cache("swap", **swap)
    pair.near.add_cache("swap", **swap)
    await asyncio.gather(pair.far.run(exchange), exchange(pair.near))
    assert pair.pool.received() == moved(FAR, [*range(40)] * 2, range(40, 120))
    assert await pair.far.received() == moved(NEAR, [*range(40)] * 2, range(40, 120))
    assert 0 < peak() <= most and 0 < await pair.far.run(peak) <= most
