"""LLM-DataDist's calls, between real processes."""

import asyncio
import functools
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import WAIT_TIMEOUT, acl, any_transport, eventually, on_npu, standin, still_pending, torch_device
from support.streams import Stream

from kvflow.compat import llm_datadist as ld
from kvflow.engine.links import Links

from .datadist_rig import (
    ROW_NBYTES,
    ROWS,
    SUCCESS,
    TENSORS,
    Cluster,
    Far,
    cluster_info,
    contents,
    described,
    status_of,
)

Code = ld.LLMStatusCode
OURS, THEIRS, OTHER = 1, 2, 3  # Cluster ids, and the seeds of their caches.
KEY = ld.BlocksCacheKey(THEIRS)
NO_ID = 2**64 - 1

paths = pytest.mark.parametrize(
    ("transport", "memory"),
    [
        ("tcp", "host"),
        ("local", "npu"),
        pytest.param("tcp", "npu", marks=pytest.mark.heavy),
        pytest.param("local", "cuda", marks=pytest.mark.heavy),
    ],
)


@pytest.fixture
async def start(lab, memory):
    """Gives this process's cluster, and another's that it has linked to."""
    started = []

    async def start(link=True, **settings):
        settings["transfer_backend"] = "tcp" if lab.transport == "tcp" else None
        far = await Far.start(lab, THEIRS, memory, **settings)
        started.append(near := Cluster(OURS, memory, **settings))
        if link:
            assert near.datadist.link_clusters([far.info], 20_000) == (SUCCESS, [SUCCESS])
        return near, far

    yield start
    while started:
        await started.pop().close()


class Layers(ld.LayerSynchronizer):
    def __init__(self, ready=lambda layer: True):
        self.asked, self._ready = [], ready

    def synchronize_layer(self, layer_index, timeout_in_millis):
        self.asked.append(layer_index)
        return self._ready(layer_index)


@paths
async def test_pull_then_switch_roles_and_push_over_the_other_sides_link(start):
    near, far = await start(local_comm_res="")
    await far.register(THEIRS, KEY)
    cache, ours, theirs = near.register(OURS), contents(OURS), contents(THEIRS)

    near.manager.pull_blocks(KEY, cache, src_blocks=[0, 1], dst_blocks=[0, 2])
    ours[:, [0, 2]] = theirs[:, [0, 1]]
    assert_array_equal(near.holds(OURS), ours)

    assert status_of(near.datadist.switch_role, ld.LLMRole.PROMPT) is Code.LLM_EXIST_LINK
    assert near.datadist.unlink_clusters([far.info]) == (SUCCESS, [SUCCESS])
    assert status_of(near.manager.pull_blocks, KEY, cache, [0], [0]) is Code.LLM_NOT_YET_LINK
    await far(lambda it: it.datadist.switch_role(ld.LLMRole.DECODER))
    assert await far(lambda it: it.address) is None
    near.datadist.switch_role(ld.LLMRole.PROMPT, {"llm.listenIpInfo": "127.0.0.1:0"})
    back = cluster_info(OURS, near.address)
    assert await far(lambda it: it.datadist.link_clusters([back], 20_000)[0]) is SUCCESS

    near.manager.push_blocks(KEY, cache, [3, 1], [0, 1], range(2), range(1, 3), tensor_num_per_layer=1)
    theirs[1:3, [0, 1]] = ours[0:2, [3, 1]]
    assert_array_equal(await far.holds(THEIRS), theirs)

    assert near.datadist.unlink_clusters([cluster_info(THEIRS)], force=True)[0] is SUCCESS
    assert await far(lambda it: it.datadist.unlink_clusters([back], force=True)[0]) is SUCCESS


@any_transport
async def test_a_link_that_the_dialler_has_is_found_before_the_listener_has_recorded_it(start, monkeypatch):
    near, far = await start(link=False)
    released, add = threading.Event(), Links._add
    monkeypatch.setattr(Links, "_add", lambda *args: released.wait(WAIT_TIMEOUT) and add(*args))
    back = cluster_info(OURS, near.address)
    assert await far(lambda it: it.datadist.link_clusters([back], 20_000)[0]) is SUCCESS
    status = asyncio.ensure_future(asyncio.to_thread(status_of, near.datadist.check_link_status, THEIRS))
    await still_pending(status)
    released.set()
    assert await status is SUCCESS


@pytest.mark.standin
@pytest.mark.parametrize(("transport", "memory"), [("local", "npu")])
async def test_a_forced_unlink_lets_the_peer_close_what_it_imported(start):
    near, far = await start()
    await far.register(THEIRS, KEY)
    cache = near.register(OURS)
    near.manager.push_blocks(KEY, cache, [0], [0])
    await far.child.freeze()
    thaw = threading.Timer(0.05, far.child.thaw)
    thaw.start()
    assert near.datadist.unlink_clusters([far.info], force=True)[0] is SUCCESS
    near.manager.unregister_cache(cache.cache_id)
    thaw.join()
    await far(lambda it: it.datadist.unlink_clusters([cluster_info(OURS)], force=True))
    assert standin.take_violations() + await far(lambda _: standin.take_violations()) == []


@any_transport
async def test_a_known_blocks_key_needs_nothing_of_the_loop(start):
    near, far = await start()
    await far.register(THEIRS, KEY)
    cache, held, release = near.register(OURS), threading.Event(), threading.Event()
    near.manager.pull_blocks(KEY, cache, [0], [0])

    async def hold_the_loop():
        held.set()
        return release.wait(WAIT_TIMEOUT)

    with ThreadPoolExecutor(1) as thread:
        holding = thread.submit(near.datadist._cluster.run, hold_the_loop())
        held.wait(WAIT_TIMEOUT)
        near.manager.pull_blocks(KEY, cache, [1], [1])
        near.manager.copy_blocks(cache, {1: [2]})
        near.manager.push_blocks(KEY, cache, [2], [3])
        release.set()
        assert holding.result()
    assert_array_equal((await far.holds(THEIRS))[:, 3], contents(THEIRS)[:, 1])


@pytest.mark.standin
@pytest.mark.parametrize(("transport", "memory"), [("local", "npu")])
async def test_a_failed_wait_for_the_callers_stream_names_the_transfer(start, monkeypatch):
    near, far = await start()
    await far.register(THEIRS, KEY)
    cache = near.register(OURS)
    stream = Stream()
    monkeypatch.setattr("kvflow.memory.ascend.stream_handle", lambda *_: stream.npu_stream)
    monkeypatch.setattr(near.datadist._cluster.lowlevel._context.operations, "_default_timeout", 0.05)
    stream.hold()
    try:
        with pytest.raises(ld.LLMException, match=r"LLM_TIMEOUT: pulling from .*for the caller's stream"):
            near.manager.pull_blocks(KEY, cache, [0], [0])
    finally:
        stream.close()


@paths
async def test_rows_move_in_part_by_layer_and_into_blocks(start):
    near, far = await start()
    keys = [ld.CacheKey(THEIRS, NO_ID), ld.CacheKey(THEIRS, 7), ld.CacheKey(THEIRS, NO_ID, prefix_id=7)]
    cache_id = (await far.register(THEIRS, keys, paged=False)).cache_id
    short = (TENSORS, 2, 64)
    rows, ours, theirs = (
        near.register(OURS, paged=False, shape=short),
        contents(OURS, short),
        contents(THEIRS),
    )

    near.manager.pull_cache(keys[1], rows, 1)
    ours[:, 1] = theirs[:, 1, :64]
    near.manager.pull_cache(keys[2], rows, size=10, src_layer_range=range(1, 2), dst_layer_range=range(1))
    ours[:2, 0, :10] = theirs[2:, 2, :10]
    assert_array_equal(near.holds(OURS), ours)

    near.manager.push_cache(ld.CacheKeyByIdAndIndex(THEIRS, cache_id, 3), rows, src_batch_index=0)
    theirs[:, 3, :64] = ours[:, 0]
    assert_array_equal(await far.holds(THEIRS), theirs)

    small = (TENSORS, 5, 40)
    paged, blocks = near.register(OTHER, shape=small), contents(OTHER, small)
    near.manager.pull_blocks(keys[1], paged, dst_blocks=[4, 0, 2])
    blocks[:, 4], blocks[:, 0], blocks[:, 2, :16] = np.split(theirs[:, 1], [40, 80], axis=1)
    assert_array_equal(near.holds(OTHER), blocks)
    assert status_of(near.manager.pull_blocks, keys[1], paged, [], [0, 1, 2, 3]) is Code.LLM_PARAM_INVALID


@any_transport
async def test_a_push_of_fewer_tensors_than_a_layer_sends_them(start):
    near, far = await start()
    shape = (1, ROWS, ROW_NBYTES)
    await far.register(THEIRS, KEY, shape=shape)
    near.manager.push_blocks(KEY, near.register(OURS, shape=shape), range(ROWS), np.arange(ROWS))
    assert_array_equal(await far.holds(THEIRS), contents(OURS, shape))


@paths
async def test_local_copies_and_swaps(start):
    near, _ = await start(link=False)
    paged, blocks = near.register(OURS), contents(OURS)
    near.manager.copy_blocks(paged, {})
    near.manager.copy_blocks(paged, {0: [1, 3]})
    blocks[:, [1, 3]] = blocks[:, [0]]
    assert status_of(near.manager.copy_blocks, paged, {0: [1], 1: [2]}) is Code.LLM_PARAM_INVALID

    host, swapped = contents(9), contents(9)
    cpu = ld.Cache.create_cpu_cache(described(placement=ld.Placement.HOST), [t.ctypes.data for t in host])
    near.manager.swap_blocks(paged, cpu, {2: 0})
    near.manager.swap_blocks(cpu, paged, {3: 1})
    swapped[:, 0], blocks[:, 1] = blocks[:, 2], swapped[:, 3]
    assert status_of(near.manager.swap_blocks, cpu, paged, {0: ROWS}) is Code.LLM_PARAM_INVALID
    assert status_of(near.manager.swap_blocks, paged, paged, {0: 1}) is Code.LLM_PARAM_INVALID
    assert_array_equal(host, swapped)
    assert_array_equal(near.holds(OURS), blocks)

    src, dst, rows = near.register(4, paged=False), near.register(5, paged=False), contents(5)
    near.manager.copy_cache(dst, src, dst_batch_index=1, src_batch_index=2, offset=8, size=20)
    rows[:, 1, 8:28] = contents(4)[:, 2, 8:28]
    near.manager.copy_cache(dst, dst, 3, 0, offset=90)
    rows[:, 3, 90:] = rows[:, 0, 90:]
    assert status_of(near.manager.copy_cache, dst, src, offset=90, size=7) is Code.LLM_PARAM_INVALID
    assert_array_equal(near.holds(5), rows)


@any_transport
async def test_an_allocation_lasts_until_it_is_deallocated_and_its_keys_are_used_up(start):
    near, far = await start()
    first, second = keys = [ld.CacheKey(THEIRS, 10), ld.CacheKey(THEIRS, 11)]
    await far(lambda it: it.manager.deallocate_cache(it.allocate(THEIRS, keys)))
    assert await far(lambda it: it.caches[THEIRS].tensor_addrs) == []
    rows = near.register(OURS, paged=False)

    for layer in range(1), range(1, 2):
        near.manager.pull_cache(second, rows, src_layer_range=layer, dst_layer_range=layer)
    assert_array_equal(near.holds(OURS)[:, 0], contents(THEIRS)[:, 1])
    assert status_of(near.manager.pull_cache, second, rows) is Code.LLM_KV_CACHE_NOT_EXIST
    assert await far(lambda it: status_of(it.allocate, OTHER, [])) is Code.LLM_OUT_OF_MEMORY

    await far(lambda it: it.manager.remove_cache_key(first))
    assert status_of(near.manager.pull_cache, first, rows) is Code.LLM_KV_CACHE_NOT_EXIST
    await far(lambda it: it.manager.deallocate_cache(it.allocate(OTHER, [first])))
    near.manager.pull_cache(first, rows)
    assert_array_equal(near.holds(OURS)[:, 0], contents(OTHER)[:, 0])
    assert await far(lambda it: status_of(it.allocate, OTHER, [])) is SUCCESS


@any_transport
async def test_a_key_follows_its_cache_through_deallocation_and_a_new_registration(start):
    near, far = await start()
    cache = near.register(OURS)
    await far(lambda it: it.caches.update(kv=it.manager.allocate_blocks_cache(described(), KEY)))
    near.manager.push_blocks(KEY, cache, [0], [3])
    near.manager.pull_blocks(KEY, cache, [3], [1])
    assert_array_equal(near.holds(OURS)[:, 1], contents(OURS)[:, 0])
    assert await far(lambda it: status_of(it.register, OTHER, KEY)) is Code.LLM_PARAM_INVALID

    await far(lambda it: it.manager.deallocate_blocks_cache(it.caches["kv"]))
    larger = (TENSORS, 2 * ROWS, ROW_NBYTES)
    cache_id = (await far.register(THEIRS, KEY, shape=larger)).cache_id
    near.manager.pull_blocks(KEY, cache, [7], [2])
    assert_array_equal(near.holds(OURS)[:, 2], contents(THEIRS, larger)[:, 7])

    await far(lambda it: it.manager.unregister_cache(cache_id))
    assert status_of(near.manager.pull_blocks, KEY, cache, [0], [0]) is Code.LLM_KV_CACHE_NOT_EXIST
    near.manager.unregister_cache(cache.cache_id)
    assert status_of(near.manager.copy_blocks, cache, {0: [1]}) is Code.LLM_KV_CACHE_NOT_EXIST


@any_transport
async def test_a_bad_call_names_its_cause_and_moves_nothing(start, caplog):
    near, far = await start(enable_remote_cache_accessible=True)
    await far.register(THEIRS, KEY)
    await far.register(4, ld.BlocksCacheKey(THEIRS, 1), remote_accessible=False)
    await far.register(5, ld.BlocksCacheKey(THEIRS, 2), shape=(TENSORS, ROWS, 2))
    await far.register(6, ld.BlocksCacheKey(THEIRS, 3), placement=ld.Placement.HOST)
    cache, rows, manager = near.register(OURS), near.register(OTHER, paged=False), near.manager
    for call, cause in [
        (lambda: manager.pull_blocks(KEY, cache, [0, ROWS], [0, 1]), "block 4 is out of range"),
        (lambda: manager.pull_blocks(KEY, cache, [0, 1], [1, 1]), "named twice"),
        (lambda: manager.pull_blocks(KEY, cache, [0, 1], [0]), "2 source blocks for 1"),
        (lambda: manager.pull_blocks(KEY, cache, [], [0]), "src_blocks must be given"),
        (lambda: manager.pull_blocks(KEY, rows, [0], [0]), "must be a blocks cache"),
        (lambda: manager.pull_blocks(KEY, cache, [0], [0], src_layer_range=range(1)), "2 tensors of"),
        (lambda: manager.pull_blocks(ld.BlocksCacheKey(THEIRS, 1), cache, [0], [0]), "private"),
        (lambda: manager.pull_blocks(ld.BlocksCacheKey(THEIRS, 2), cache, [0], [0]), "2 and 96 bytes"),
        (lambda: manager.push_blocks(ld.BlocksCacheKey(THEIRS, 3), cache, [0], [0]), "private"),
        (lambda: manager.push_blocks(KEY, cache, [0], [0], range(2), range(1, 3)), "need 6 tensors"),
        (lambda: manager.push_blocks(KEY, cache, [0], [0], range(0, 2, 2)), "step of 1"),
        (lambda: manager.pull_cache(ld.CacheKey(THEIRS, 1, 0, 1), rows), "exactly one"),
        (lambda: manager.pull_cache(ld.CacheKeyByIdAndIndex(THEIRS, 1), rows, size=97), "do not fit"),
        (lambda: manager.register_cache(described(), [1, 2]), "2 addrs for 4"),
        (lambda: manager.register_cache(described(), [0] * 4), "cannot be memory"),
        (lambda: manager.register_cache(described(), [4096] * 4), "not this process's memory"),
        (lambda: manager.deallocate_cache(rows), "use unregister_cache"),
    ]:
        with pytest.raises(ld.LLMException, match=cause) as failure:
            call()
        assert failure.value.status_code is Code.LLM_PARAM_INVALID
    del failure
    assert "block 4 is out of range" in caplog.text
    for arguments, keywords in [
        ((None, cache, [0], [0]), {}),
        ((KEY, cache, [0.5], [0]), {}),
        ((KEY, cache, [0], [0]), {"src_layers_range": range(1)}),
    ]:
        with pytest.raises(TypeError):
            manager.pull_blocks(*arguments, **keywords)
    assert_array_equal(near.holds(OURS), contents(OURS))
    assert_array_equal(near.holds(OTHER), contents(OTHER))
    assert_array_equal(await far.holds(THEIRS), contents(THEIRS))


@paths
async def test_layers_go_to_keys_and_to_addresses(start):
    near, far = await start()
    await far.register(THEIRS, KEY)
    addrs = (await far.register(OTHER)).tensor_addrs
    cache, ours, keyed, addressed = near.register(OURS), contents(OURS), contents(THEIRS), contents(OTHER)

    configs = [
        ld.TransferWithCacheKeyConfig(KEY, range(1, 2), range(1)),
        ld.TransferConfig(THEIRS, [addrs[2], addrs[3], addrs[1], addrs[0]]),
    ]
    task = near.manager.transfer_cache_async(cache, layers := Layers(), configs, [0, 1], [3, 2])
    assert task.get_results() == [SUCCESS, SUCCESS] and layers.asked == [0, 1]
    keyed[:2, [3, 2]] = ours[2:, :2]
    addressed[[2, 3, 1, 0], 2:] = ours[:, [1, 0]]

    long = (2, 2, ROW_NBYTES + 8)
    rows, row = near.register(4, paged=False, shape=long), contents(4, long)
    config = ld.TransferWithCacheKeyConfig(KEY, range(1), range(1, 2))
    assert (
        near.manager.transfer_cache_async(rows, layers, [config], None, [1, 0], ROW_NBYTES).synchronize() == 0
    )
    keyed[2:, 1], keyed[2:, 0, :8] = row[:, 0, :-8], row[:, 0, -8:]

    rows = near.register(5, paged=False, shape=(2, 2, 8))
    config = ld.TransferConfig(THEIRS, [address + ROW_NBYTES + 4 for address in addrs[:2]], src_batch_index=1)
    assert near.manager.transfer_cache_async(rows, layers, [config]).synchronize() is SUCCESS
    addressed[:2, 1, 4:12] = contents(5, (2, 2, 8))[:, 1]

    outside = ld.TransferConfig(THEIRS, [*addrs[:3], addrs[3] + ROWS * ROW_NBYTES])
    task = near.manager.transfer_cache_async(cache, layers, [outside], [0], [0])
    assert task.synchronize() is Code.LLM_PARAM_INVALID
    assert_array_equal(await far.holds(THEIRS), keyed)
    assert_array_equal(await far.holds(OTHER), addressed)


@any_transport
async def test_destinations_that_overlap_are_refused(start):
    near, far = await start()
    addrs = (await far.register(THEIRS, KEY)).tensor_addrs
    cache = near.register(OURS)
    for last in (addrs[0], addrs[0] + ROW_NBYTES):
        config = ld.TransferConfig(THEIRS, [*addrs[:3], last])
        task = near.manager.transfer_cache_async(cache, Layers(), [config], [0, 1], [0, 1])
        assert task.synchronize() is Code.LLM_PARAM_INVALID
        ours = [*cache.tensor_addrs[:3], cache.tensor_addrs[0] + last - addrs[0]]
        tangled = near.manager.register_blocks_cache(described(), ours)
        assert status_of(near.manager.pull_blocks, KEY, tangled, [0], [0]) is Code.LLM_PARAM_INVALID
    assert_array_equal(near.holds(OURS), contents(OURS))
    assert_array_equal(await far.holds(THEIRS), contents(THEIRS))


@any_transport
async def test_a_layer_is_sent_only_once_it_is_ready(start):
    near, far = await start()
    await far.register(THEIRS, KEY)
    cache, theirs = near.register(OURS), contents(THEIRS)
    first, second = configs = [ld.TransferWithCacheKeyConfig(KEY, *[range(i, i + 1)] * 2) for i in (0, 1)]
    computed = threading.Event()
    layers = Layers(lambda layer: layer == 0 or computed.wait(WAIT_TIMEOUT))

    task = near.manager.transfer_cache_async(cache, layers, configs, [0], [0])
    await eventually(lambda: layers.asked == [0, 1])
    assert task.synchronize(1) is Code.LLM_TIMEOUT
    theirs[:2, 0] = contents(OURS)[:2, 0]
    assert_array_equal(await far.holds(THEIRS), theirs)
    computed.set()
    assert task.synchronize() is SUCCESS
    theirs[2:, 0] = contents(OURS)[2:, 0]

    for ready, code in (lambda _: False, Code.LLM_PARAM_INVALID), (lambda _: 1 / 0, Code.LLM_FAILED):
        task = near.manager.transfer_cache_async(cache, Layers(ready), [second, first], [1], [1])
        assert task.get_results() == [None, code] and task.synchronize() is code
    assert_array_equal(await far.holds(THEIRS), theirs)


@any_transport
async def test_each_cluster_gets_its_own_link_status(start, lab, caplog):
    near, far = await start(link=False)
    link = near.datadist.link_clusters
    assert link([cluster_info(OTHER, far.address)], 20_000)[0] is Code.LLM_LINK_FAILED
    assert "not cluster 3" in caplog.text
    assert status_of(near.datadist.check_link_status, THEIRS) is Code.LLM_NOT_YET_LINK

    taken = {"llm.listenIpInfo": far.address}
    before = near.address
    assert status_of(near.datadist.switch_role, ld.LLMRole.PROMPT, taken) is Code.LLM_PARAM_INVALID
    assert near.address == before

    assert link([far.info], 20_000)[0] is SUCCESS
    near.datadist.check_link_status(THEIRS)
    codes = [Code.LLM_LINK_FAILED, Code.LLM_ALREADY_LINK]
    assert link([cluster_info(OTHER, lab.silent_address()), far.info], 20) == (codes[0], codes)


@any_transport
async def test_a_link_that_both_ends_asked_for_lasts_until_both_have_unlinked(start):
    near, far = await start()
    near.register(OURS, key := ld.BlocksCacheKey(OURS))
    await far.register(THEIRS)
    back = cluster_info(OURS, near.address)
    for code in SUCCESS, Code.LLM_ALREADY_LINK:
        assert await far(lambda it: it.datadist.link_clusters([back], 20_000)[0]) is code

    assert near.datadist.unlink_clusters([far.info], 20_000)[0] is SUCCESS
    await far(lambda it: it.manager.pull_blocks(key, it.caches[THEIRS], range(ROWS), range(ROWS)))
    assert_array_equal(await far.holds(THEIRS), contents(OURS))
    assert await far(lambda it: it.datadist.unlink_clusters([back], 20_000)[0]) is SUCCESS
    assert status_of(near.datadist.check_link_status, THEIRS) is Code.LLM_NOT_YET_LINK

    assert near.datadist.link_clusters([far.info], 20_000)[0] is SUCCESS
    await far.child.freeze()
    assert near.datadist.unlink_clusters([far.info], 50)[0] is Code.LLM_UNLINK_FAILED
    assert status_of(near.datadist.check_link_status, THEIRS) is Code.LLM_NOT_YET_LINK
    far.child.thaw()


@pytest.mark.parametrize("transport", ["tcp"])
async def test_a_pull_that_timed_out_writes_no_more_and_a_dead_cluster_can_be_replaced(start, lab):
    near, far = await start(sync_kv_timeout=300)
    await far.register(THEIRS, KEY)
    cache = near.register(OURS)

    def pull(block):
        return status_of(near.manager.pull_blocks, KEY, cache, [block], [block])

    await eventually(lambda: pull(0) is SUCCESS)
    await far.child.freeze()
    assert pull(1) is Code.LLM_TIMEOUT
    far.child.thaw()
    await eventually(lambda: pull(2) is SUCCESS)
    assert_array_equal(near.holds(OURS)[:, 1], contents(OURS)[:, 1])

    await far.child.kill()
    assert pull(1) is Code.LLM_NOT_YET_LINK
    far = await Far.start(lab, THEIRS, "host")
    await far.register(OTHER, KEY)
    assert near.datadist.link_clusters([far.info], 20_000)[0] is SUCCESS
    await eventually(lambda: pull(1) is SUCCESS)
    assert_array_equal(near.holds(OURS)[:, 1], contents(OTHER)[:, 1])


@any_transport
async def test_a_task_whose_wait_was_interrupted_is_not_taken_for_done(start):
    near, far = await start()
    await far.register(THEIRS, KEY)
    release, waiting = threading.Event(), threading.Event()

    def interrupt(_, frame):
        if frame.f_code.co_filename == threading.__file__ and not waiting.is_set():
            waiting.set()
            raise InterruptedError

    def ready(layer):
        while not waiting.wait(0.01):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return release.wait(WAIT_TIMEOUT)

    config = ld.TransferWithCacheKeyConfig(KEY, range(2), range(2))
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        task = near.manager.transfer_cache_async(near.register(OURS), Layers(ready), [config], [0], [1])
        signal.signal(signal.SIGUSR1, interrupt)
        with pytest.raises(InterruptedError):
            task.synchronize()
        assert task.synchronize(0) is Code.LLM_TIMEOUT
        release.set()
        assert task.synchronize() is SUCCESS
    finally:
        waiting.set()
        release.set()
        signal.signal(signal.SIGUSR1, before)
    assert_array_equal((await far.holds(THEIRS))[:, 1], contents(OURS)[:, 0])


def rank_table(addresses):
    devices = [
        {"device_id": str(rank), "rank_id": str(rank), "host_port": address.split(":")[1]}
        for rank, address in enumerate(addresses)
    ]
    return json.dumps({"server_list": [{"server_id": "127.0.0.1", "device": devices}]})


async def linked(cluster, comm_id):
    def status():
        return cluster.datadist.query_register_mem_status(comm_id)

    await eventually(lambda: status() is not ld.RegisterMemStatus.PREPARING)
    return status()


@any_transport
async def test_a_collective_link_joins_every_pair_once_all_have_called(start, lab):
    near, far = await start(link=False, listen_ip_info=None)
    other = await Far.start(lab, OTHER, "host")
    await asyncio.gather(far.register(THEIRS, KEY), other.register(OTHER, ld.BlocksCacheKey(OTHER)))
    places = [lab.silent_address() for _ in range(3)]
    arguments = "pd", {THEIRS: 0, OURS: 1, OTHER: 2}, rank_table(places)

    comm_id = near.datadist.link(*arguments)
    theirs = await far(lambda it: it.datadist.link(*arguments))
    assert near.datadist.query_register_mem_status(comm_id) is ld.RegisterMemStatus.PREPARING
    statuses = await asyncio.gather(
        other(lambda it: linked(it, it.datadist.link(*arguments))),
        far(lambda it: linked(it, theirs)),
        linked(near, comm_id),
    )
    assert statuses == [ld.RegisterMemStatus.OK] * 3

    cache = near.register(OURS)
    await other(lambda it: it.manager.pull_blocks(KEY, it.caches[OTHER], [3], [0]))
    near.manager.pull_blocks(ld.BlocksCacheKey(OTHER), cache, [0], [1])
    near.manager.pull_blocks(KEY, cache, [2], [0])
    assert_array_equal(near.holds(OURS)[:, :2], contents(THEIRS)[:, 2:])

    near.datadist.unlink(comm_id)
    await far(lambda it: it.datadist.unlink(theirs))
    assert status_of(near.manager.pull_blocks, KEY, cache, [0], [0]) is Code.LLM_NOT_YET_LINK
    assert status_of(near.datadist.unlink, comm_id) is Code.LLM_NOT_YET_LINK


@any_transport
async def test_a_late_collective_unlink_spares_the_next_link(start, lab):
    near, far = await start(link=False)
    await far.register(THEIRS, KEY)
    arguments = "pd", {OURS: 0, THEIRS: 1}, rank_table([near.address, far.address])
    ours, theirs = near.datadist.link(*arguments), await far(lambda it: it.datadist.link(*arguments))
    assert await linked(near, ours) is await far(lambda it: linked(it, theirs)) is ld.RegisterMemStatus.OK

    await far(lambda it: it.datadist.unlink(theirs))
    again = await far(lambda it: it.datadist.link(*arguments))
    await eventually(lambda: not near.datadist._cluster.comms._arrivals[THEIRS].empty())
    near.datadist.unlink(ours)
    ours = near.datadist.link(*arguments)
    assert await far(lambda it: linked(it, again)) is ld.RegisterMemStatus.OK
    assert await linked(near, ours) is ld.RegisterMemStatus.OK
    near.manager.pull_blocks(KEY, near.register(OURS), range(ROWS), range(ROWS))
    assert_array_equal(near.holds(OURS), contents(THEIRS))


@pytest.mark.heavy
@any_transport
async def test_a_collective_link_that_nobody_joins_fails_in_time(start, lab, caplog):
    near, _ = await start(link=False, link_total_time=1)
    comm_id = near.datadist.link("pd", {OURS: 0, THEIRS: 1}, rank_table([near.address, lab.silent_address()]))
    assert await linked(near, comm_id) is ld.RegisterMemStatus.FAILED
    assert "waiting for cluster 2 to call link" in caplog.text


@any_transport
async def test_the_secret_comes_from_the_environment(start, lab, monkeypatch):
    monkeypatch.setenv("KVFLOW_SECRET", "shared")
    near, stranger = await start(link=False)
    friend = await Far.start(lab, OTHER, "host", secret="shared")
    _, codes = near.datadist.link_clusters([stranger.info, friend.info], 20_000)
    assert codes == [Code.LLM_LINK_FAILED, SUCCESS]


@pytest.mark.standin
@any_transport
@on_npu
@pytest.mark.parametrize("ending", ["unregister_cache", "finalize"])
async def test_every_thread_that_ends_a_cache_waits_for_its_copies(lab, memory, ending):
    cluster = Cluster(OURS, memory)
    cache = cluster.register(OURS)
    calls = {
        "unregister_cache": lambda: cluster.manager.unregister_cache(cache.cache_id),
        "finalize": cluster.datadist.finalize,
    }
    with ThreadPoolExecutor(3) as threads:
        run = functools.partial(asyncio.get_running_loop().run_in_executor, threads)
        standin.pause()
        try:
            copying = run(status_of, cluster.manager.copy_blocks, cache, {0: [1]})
            await eventually(lambda: standin.gauge("queued_copies"))
            endings = [run(calls[ending]) for _ in range(2)]
            assert await still_pending(*endings)
        finally:
            standin.resume()
        await asyncio.gather(copying, *endings)
    await cluster.close()


ALLOCATES_ON_THE_DEVICE = """
import kvflow.compat, torch, torch_npu
kvflow.compat.install()
from llm_datadist import *

datadist, config = LLMDataDist(LLMRole.MIX, 0), LLMConfig()
config.mem_pool_cfg = '{"memory_size": 1024}'
datadist.init(config.generate_options())
manager, desc = datadist.cache_manager, CacheDesc(1, [2, 8], DataType.DT_FLOAT)
source, result = (torch.empty(2, 8, device="npu") for _ in range(2))
src, dst = (manager.register_cache(desc, [tensor.data_ptr()]) for tensor in (source, result))
allocated = manager.allocate_cache(desc)
assert kvflow.Pointer(allocated.tensor_addrs[0], 1).device.startswith("npu")
source.fill_(7)  # Still in torch_npu's queue when the copy is asked for.
manager.copy_cache(allocated, src)
manager.copy_cache(dst, allocated, 1)
manager.deallocate_cache(allocated)
assert result.cpu()[1].tolist() == [7] * 8
"""


@pytest.mark.heavy
@on_npu
@pytest.mark.usefixtures("torch")
def test_allocations_lie_on_the_device_and_calls_follow_the_current_stream(memory):
    acl.library()
    done = subprocess.run(
        [sys.executable, "-c", ALLOCATES_ON_THE_DEVICE],
        env=torch_device.environment(),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
