"""What goes to the kernel and what to the copy engines, and that no bad address reaches either."""

import asyncio
import re

import numpy as np
import pytest
from support import (
    FAR,
    NEAR,
    Side,
    Spec,
    any_transport,
    cuda,
    eventually,
    local_only,
    moved,
    noise,
    on_gpu,
    real,
    standin,
    started,
)
from support.memory import new_memory
from support.model import HEAD_MAJOR

import kvflow

MIB = 1 << 20
SRC, DST = [9, 1, 2, 3, 14, 6], [0, 5, 6, 7, 2, 11]


def tasks(side):
    return side.engine.stats()["cuda_tasks"]


async def copy(lab, src, dst, src_blocks=SRC, dst_blocks=DST, **shape):
    """Between two new caches of a new engine. Gives its side."""
    near = await lab.near()
    caches = near.add_cache("src", seed=FAR, memory=src, **shape), near.add_cache(memory=dst, **shape)
    assert (await near.engine.copy_blocks(*caches, src_blocks, dst_blocks)).transport == "cuda"
    assert near.received() == moved(FAR, src_blocks, dst_blocks)
    return near


@on_gpu
@any_transport
@pytest.mark.parametrize(
    ("src", "dst", "staged"),
    [
        ("cuda", "cuda", False),
        ("cuda_vmm", "cuda_keyless", False),
        ("cuda", "cuda_pinned", False),
        ("cuda_pinned", "cuda_vmm", False),
        ("cuda", "ordinary", True),
        ("shared", "cuda", True),
    ],
)
async def test_a_thousand_scattered_runs_take_one_launch(lab, src, dst, staged):
    shuffled = np.random.default_rng(0).permutation(500)
    near = await copy(lab, src, dst, shuffled, shuffled[::-1], blocks=500, block_nbytes=4096)
    assert (tasks(near), near.engine.stats()["cuda_pinned_nbytes"] > 0) == (1, staged)


@pytest.mark.standin
@on_gpu
@any_transport
@pytest.mark.parametrize(
    ("blocks", "block_nbytes", "expected"),
    [
        ([3], 4096, {"cuMemcpyAsync": 1}),
        ([3, 1, 5], MIB, {"cuMemcpyAsync": 3}),
        ([3, 1, 5], MIB - 8, {"cuLaunchKernel": 1}),
        ([1, 2, 3, 4, 0, 6], MIB // 4, {"cuMemcpyAsync": 1, "cuLaunchKernel": 1}),
    ],
)
async def test_long_runs_go_to_the_copy_engines(lab, blocks, block_nbytes, expected):
    standin.take_calls()
    await copy(lab, "cuda", "cuda", blocks, range(len(blocks)), layers=1, blocks=8, block_nbytes=block_nbytes)
    calls = standin.take_calls()
    assert {name: calls[name] for name in ("cuMemcpyAsync", "cuLaunchKernel") if calls[name]} == expected


@on_gpu
@any_transport
@pytest.mark.parametrize("alignment", [16, 4, 1])
async def test_runs_of_any_length_and_alignment_arrive_and_nothing_beside_them_changes(lab, alignment):
    near, draw = await lab.near(), np.random.default_rng(alignment)
    for number in range(12):
        rows, width = draw.integers(1, 40), alignment * int(2 ** draw.uniform(0, 16) // alignment + 1)
        views, memories = [], []
        for seed in (FAR, NEAR):
            start, gap = alignment * draw.integers(0, 5, 2)
            memory = new_memory((3, rows, start + width + gap), np.uint8, "cuda")
            memory.array[:] = noise(seed, memory.array.shape)
            memory.upload()
            memories.append(memory), views.append(memory.array[:, :, start : start + width])
        caches = [
            near.engine.register_cache(f"{number}{end}", [memory.tensor(view)])
            for end, memory, view in zip("ab", memories, views, strict=True)
        ]
        await near.engine.copy_blocks(*caches, [2, 0], [0, 1])
        views[1][:2] = views[0][[2, 0]]
        expected = memories[1].array.copy()
        assert np.array_equal(memories[1].download(), expected), (rows, width)


@on_gpu
@any_transport
async def test_more_runs_than_one_table_holds_arrive(lab):
    shuffled = np.random.default_rng(0).permutation(40_000)
    near = await copy(lab, "cuda", "cuda", shuffled, range(40_000), layers=1, blocks=40_000, block_nbytes=16)
    assert tasks(near) == 1  # Any two runs that rise are evenly spaced.
    falling = range(39_999, -1, -1)
    near = await copy(lab, "cuda", "cuda", falling, range(40_000), layers=1, blocks=40_000, block_nbytes=16)
    assert tasks(near) == 2


@on_gpu
@local_only
@pytest.mark.parametrize(
    ("src", "dst"),
    [({}, {}), ({"tp": 4}, {"tp": 2, "block_size": 128}), ({"axes": HEAD_MAJOR}, {"block_size": 32})],
    ids=["alike", "tp-and-block-size", "axes"],
)
async def test_resharding_takes_one_launch_for_each_pair_of_ranks(lab, src, dst):
    def offer(side):
        side.ranks = [rank.compute() for rank in Spec(**shape, **src).ranks(side.engine, "cuda")]
        return [side.engine.offer(rank.select()).ticket for rank in side.ranks]

    shape, near, far = {"tokens": range(512), "dim": 64}, await lab.near(), await lab.far()
    tickets, ranks = await far.run(offer), Spec(**shape, **dst).ranks(near.engine, "cuda")
    await asyncio.gather(*(near.engine.fetch(tickets, rank.select()) for rank in ranks))
    assert all(rank.holds() for rank in ranks)
    assert (tasks(near), await far.run(tasks)) == (len(tickets), 0)


@pytest.mark.standin
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("transport", "memory", "row"), [("local", "cuda", "IPC"), ("tcp", "cuda", "Staged")]
)
async def test_the_docs_give_the_counts(lab, row):
    def counts(side):
        calls = standin.take_calls()
        return f"{calls['cuLaunchKernel']} and {calls['cuMemcpyAsync']}"

    near, far = await lab.near(), await lab.far()
    registered = far.run(Side.add_paged_cache)
    near.add_paged_cache(), counts(near)
    await registered
    await near.connect(far.address)
    src, dst = (np.random.default_rng(seed).permutation(40)[:32] for seed in (0, 1))
    await near.engine.pull_blocks(near.remote, near.cache, src, dst)
    assert near.received("latent") == near.received("rope") == moved(FAR, src, dst)
    documented = (standin.ROOT / "docs" / "performance.md").read_text().partition("## CUDA")[2]
    assert re.findall(rf"(?m)^\| {row}[^|]*\| (.*?) \| (.*?) \|$", documented)[:1] == [
        (await far.run(counts), counts(near))
    ]


@pytest.mark.standin
@on_gpu
@any_transport
async def test_without_the_kernel_plain_copies_do_with_a_warning(lab):
    async def run(side):
        said = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("kvflow.engine.devices.log.warning", lambda text, *parts: said.append(text % parts))
            standin.switch_off("jit")
            shape, blocks = {"blocks": 1500, "layers": 1}, range(1499, -1, -1)
            caches = side.add_cache("src", seed=NEAR, **shape), side.add_cache(**shape)
            await side.engine.copy_blocks(*caches, blocks, range(1500))
        return side.received() == moved(NEAR, blocks, range(1500)), tasks(side), said

    arrived, count, [said] = await (await lab.far()).run(run)
    assert (arrived, count) == (True, 1500)
    assert "on cuda:0, loading the copy kernel" in said and "CUDA_ERROR_JIT_COMPILER_NOT_FOUND" in said


@pytest.mark.standin
@on_gpu
@any_transport
@pytest.mark.parametrize(
    ("src", "dst", "off", "count"),
    [
        ("cuda_other", "cuda", [], 1),
        ("cuda_other", "cuda", ["peer_access"], 2),
        ("cuda_vmm", "cuda_other", [], 8),  # Peer access does not open a mapping.
        ("cuda", "ordinary", ["host_pointer"], 8),
    ],
)
async def test_the_kernel_is_given_only_what_it_reaches(lab, src, dst, off, count):
    standin.switch_off(*off)
    assert tasks(await copy(lab, src, dst)) == count


@on_gpu
@any_transport
@pytest.mark.parametrize("kind", ["plain", "vmm"])
@pytest.mark.parametrize("end", ["source", "destination"])
async def test_memory_that_was_freed_while_registered_fails_the_call_and_spares_the_context(lab, kind, end):
    near, doomed = await lab.near(), cuda.Allocation(4 * MIB, real.device(), kind)
    cache = near.add_cache(layers=1)
    await near.engine.copy_blocks(cache, cache, [0, 2], [3, 1])
    freed = near.engine.register_cache("freed", [kvflow.Pointer(doomed.address, (16, 1024))])
    doomed.free()
    with pytest.raises(kvflow.DeviceError, match="finding GPU memory at 0x"):
        await near.engine.copy_blocks(*[freed, cache][:: 1 if end == "source" else -1], SRC, DST)
    await near.engine.copy_blocks(cache, cache, [4, 6], [7, 5])
    assert near.received() == moved(NEAR, [0, 2, 4, 6], [3, 1, 7, 5])


@on_gpu
@any_transport
@pytest.mark.parametrize("way", ["up", "down"])
@pytest.mark.parametrize("blocks", [[14, 1, 9], range(16)], ids=["scattered", "one run"])
async def test_host_memory_may_be_pinned_in_parts_or_in_part_or_no_longer(lab, way, blocks):
    near, host = await lab.near(), kvflow.empty((16, 128 << 10), "uint8")
    on_device, halves = new_memory(host.shape, np.uint8, "cuda"), [host.ctypes.data, host[8:].ctypes.data]
    with cuda.on(real.device()):
        for half in halves:
            cuda.call("cuMemHostRegister_v2", half, host.nbytes // 2, cuda.PORTABLE_AND_MAPPED)
    caches = (
        near.engine.register_cache("host", [host]),
        near.engine.register_cache("kv", [on_device.tensor()]),
    )
    for seed in (10, 20, 30):
        host[:], on_device.array[:] = noise(seed, host.shape), noise(seed + 1, host.shape)
        on_device.upload()
        await near.engine.copy_blocks(*caches[:: 1 if way == "up" else -1], blocks, blocks)
        assert np.array_equal(host[blocks], on_device.download()[blocks])
        if halves:
            with cuda.on(real.device()):
                cuda.call("cuMemHostUnregister", halves.pop())
    if not real.is_real():  # The driver stages it, which is slow and safe.
        assert standin.take_violations() == ["device task with unpinned memory (cuMemcpyAsync)"]


@pytest.mark.standin
@on_gpu
@any_transport
async def test_only_the_mappings_that_a_slice_touches_are_checked(lab):
    standin.take_calls()
    await copy(lab, "cuda_vmm", "cuda_vmm", [0, 99], [0, 99], layers=1, blocks=100, block_nbytes=MIB // 4)
    assert standin.take_calls()["cuMemGetAddressRange"] == 4


@pytest.mark.standin
@on_gpu
@any_transport
async def test_four_launches_at_once_take_five_sms(lab):
    near, before = await lab.near(), standin.gauge("launched_blocks")
    cache = near.add_cache(layers=1, blocks=512)
    standin.pause()
    copies = []
    for first in range(0, 512, 128):
        falling = range(first + 63, first - 1, -1)
        copying = near.engine.copy_blocks(cache, cache, falling, range(first + 64, first + 128))
        copies.append(await started(copying))
        await eventually(lambda: standin.gauge("queued_copies") == len(copies))
    assert standin.gauge("launched_blocks") - before == 5
    standin.resume()
    await asyncio.gather(*copies)


@pytest.mark.standin
@pytest.mark.parametrize(("transport", "memory"), [("local", "npu/cuda"), ("tcp", "cuda/npu")])
async def test_a_gpu_and_an_npu_exchange_blocks_through_the_host(pair):
    await pair.assert_unharmed()
