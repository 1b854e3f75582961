"""Between processes: what is imported and what is staged, and that a reader outlives its exporter."""

import asyncio
import contextlib
import functools
import logging
import os
import resource
from ctypes import byref, c_int
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest
from support import FAR, NEAR, both_ways, cuda, eventually, leaks, local_only, moved, on_gpu, outcome, standin
from support.confine import libc, two_containers

import kvflow

pytestmark = local_only
both_kinds = pytest.mark.parametrize("memory", ["cuda", "cuda_vmm"])
SRC, DST = [9, 1, 2, 3, 14, 6], [0, 5, 6, 7, 2, 11]
SEVERAL_MAPPINGS = {"block_nbytes": 200_000}
PIDFD_GETFD = 438


def with_variables(**variables):
    for name, value in variables.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})


async def start(lab, child, name, **shape):
    def keep_warnings(side):
        logging.getLogger("kvflow").addHandler(handler := BufferingHandler(100))
        side.warnings = handler.buffer

    await child.run(keep_warnings)
    await child.start(name, **lab.options())
    await child.add_cache(**SEVERAL_MAPPINGS | shape)
    return child


async def reader_and_source(lab, reader=None, source=None, **shape):
    """Two processes, each with those environment variables. A fault would spoil this one for later tests."""
    ends = []
    for name, seed, variables in [("reader", NEAR, reader), ("source", FAR, source)]:
        child = await lab.process(seed=seed, prepare=functools.partial(with_variables, **variables or {}))
        ends.append(await start(lab, child, name, **shape))
    await ends[0].connect(ends[1].address)
    return ends


def pull(side, src=SRC, dst=DST, **options):
    return side.engine.pull_blocks(side.remote, side.cache, src, dst, **options)


async def path_taken(reader):
    """Pull twice. Gives "imported", or else the one warning."""
    await reader.run(pull), await reader.run(pull)
    assert await reader.received() == moved(FAR, SRC, DST)
    staged, said = await reader.run(
        lambda side: (
            side.engine.stats()["cuda_pinned_nbytes"] > 0,
            [each.getMessage() for each in side.warnings],
        )
    )
    assert len(said) == staged, said
    return said[0] if staged else "imported"


async def assert_context_alive(reader):
    await reader.do(lambda side: side.pool.fill(NEAR))
    await reader.run(lambda side: side.engine.copy_blocks(side.cache, side.cache, [0, 2], [3, 1]))
    assert await reader.received() == moved(NEAR, [0, 2], [3, 1])


@both_kinds
@both_ways
async def test_the_receiver_imports_and_the_source_does_nothing(lab, way):
    pair = await lab.pair(**SEVERAL_MAPPINGS)
    await pair.move(way, SRC, DST)
    await pair.assert_moved(way, SRC, DST)
    ends = [pair.engine.stats(), await pair.far.run(lambda side: side.engine.stats())]
    assert [(each["cuda_tasks"], each["cuda_pinned_nbytes"]) for each in ends][
        :: 1 if way == "pull" else -1
    ] == [
        (1, 0),
        (0, 0),
    ]


@pytest.mark.parametrize(
    ("memory", "setting", "expected"),
    [
        ("cuda", None, "KVFLOW_CUDA_IPC names legacy or vmm"),
        ("cuda_vmm", "", "KVFLOW_CUDA_IPC names legacy or vmm"),
        ("cuda", "vmm", "KVFLOW_CUDA_IPC names legacy)"),
        ("cuda_vmm", "legacy", "KVFLOW_CUDA_IPC names vmm)"),
        ("cuda", " VMM, Legacy ", "imported"),
        ("cuda_keyless", "legacy,vmm", "exporting device memory failed"),
    ],
)
async def test_only_the_kinds_that_the_reader_names_are_imported(lab, setting, expected):
    reader, _ = await reader_and_source(lab, {"KVFLOW_CUDA_IPC": setting}, {"KVFLOW_CUDA_IPC": None})
    assert expected in await path_taken(reader)


@on_gpu
async def test_two_engines_in_one_process_need_no_import(lab, monkeypatch, caplog):
    monkeypatch.delenv("KVFLOW_CUDA_IPC")
    near, source = await lab.near(), await lab.near("source")
    near.add_cache(), source.add_cache(seed=FAR)
    await near.connect(source.engine.address)
    await pull(near)
    assert near.received() == moved(FAR, SRC, DST)
    assert (near.engine.stats()["cuda_pinned_nbytes"], caplog.messages) == (0, [])


@on_gpu
async def test_a_setting_that_names_no_kind_is_refused(lab, monkeypatch):
    monkeypatch.setenv("KVFLOW_CUDA_IPC", "1")
    with pytest.raises(
        kvflow.InvalidArgumentError, match="KVFLOW_CUDA_IPC takes legacy, vmm or both, not '1'"
    ):
        (await lab.near()).add_cache()


@pytest.mark.standin
@both_kinds
@pytest.mark.parametrize(("reader", "source"), [("0", "1"), ("1,0", "0,1"), ("1", "1,0")])
async def test_it_does_not_matter_which_gpus_each_process_sees(lab, reader, source):
    ends = await reader_and_source(lab, {"CUDA_VISIBLE_DEVICES": reader}, {"CUDA_VISIBLE_DEVICES": source})
    assert await path_taken(ends[0]) == "imported"


@pytest.mark.standin
@both_kinds
async def test_a_gpu_that_the_reader_cannot_reach_is_staged(lab):
    reader, _ = await reader_and_source(lab, {"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "1"})
    await reader.run(lambda side: standin.switch_off("peer_access"))
    assert "importing device memory failed" in await path_taken(reader)
    assert await reader.run(lambda side: standin.gauge("imports")) == 0


@pytest.mark.standin
@pytest.mark.parametrize(("memory", "expected"), [("cuda", "imported"), ("cuda_vmm", "cannot be imported")])
async def test_between_containers_descriptors_are_not_taken_from_the_wrong_process(lab, expected):
    ends = await two_containers(lab)  # Each is pid 1, and they have the same descriptors.
    reader, source = [
        await start(lab, end, name) for end, name in zip(ends, ("reader", "source"), strict=True)
    ]
    await source.connect(reader.address)
    await source.run(pull, [4], [15])
    await reader.connect(source.address)
    assert expected in await path_taken(reader)


@pytest.mark.parametrize("memory", ["cuda_vmm"])
async def test_an_export_leaves_the_program_half_of_its_descriptors(lab):
    def limit(side):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * len(leaks.descriptors()) - 10, hard))

    reader, source = await reader_and_source(lab)
    await source.run(limit)
    assert "ulimit -n" in await path_taken(reader)


@pytest.mark.standin
@both_kinds
@pytest.mark.parametrize("ending", ["kill", "unlink", "unregister", "close"])
async def test_an_import_is_closed_when_its_link_or_its_memory_goes(lab, ending):
    pair = await lab.pair(**SEVERAL_MAPPINGS)
    await pair.pull([0], [1])
    assert standin.gauge("imports") > 0
    await {
        "kill": pair.far.kill,
        "unlink": lambda: pair.engine.unlink(pair.peer),
        "unregister": lambda: pair.far.run(lambda side: side.engine.unregister(side.cache)),
        "close": lambda: pair.far.run(lambda side: side.engine.close()),
    }[ending]()
    await eventually(lambda: standin.gauge("imports") == 0)


@both_kinds
async def test_a_kill_in_mid_copy_fails_the_call_and_leaves_the_readers_context_alive(lab):
    async def keep_pulling(side, blocks):
        while True:
            await pull(side, blocks, blocks)

    reader, source = await reader_and_source(lab, block_nbytes=1_000_000)
    assert await path_taken(reader) == "imported"
    pulling = [reader.run(keep_pulling, range(first, 16, 2)) for first in (0, 1)]
    await reader.run(lambda side: eventually(lambda: side.engine.stats()["cuda_tasks"] > 8))
    await source.kill()
    assert {type(each) for each in await asyncio.gather(*map(outcome, pulling))} == {kvflow.PeerLostError}
    await assert_context_alive(reader)


async def read_from_the_dead(reader, source):
    """A kill is noticed in a moment, before the driver has cleaned up. So this hides it, by keeping the
    source's sockets open, and copies once the process is quite gone. Gives the call's error."""
    with contextlib.ExitStack() as held:
        held.callback(os.close, process := os.pidfd_open(source.pid))
        for entry in Path(f"/proc/{source.pid}/fd").iterdir():
            if os.readlink(entry).startswith("socket:"):
                held.callback(os.close, libc("syscall", PIDFD_GETFD, process, int(entry.name), 0))
        await source.kill()
        await reader.do(lambda side: side.pool.fill(NEAR))
        return await outcome(reader.run(pull, timeout=1))


def gpus_rotated():
    """A process that is given this has another GPU under each number."""
    cuda.call("cuDeviceGetCount", byref(count := c_int()))
    if count.value < 2:
        pytest.skip("with one GPU, this says nothing of reading from another")
    first, *others = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count.value)))).split(",")
    return {"CUDA_VISIBLE_DEVICES": ",".join([*others, first])}


@both_kinds
@pytest.mark.parametrize("where", ["one GPU", "two GPUs"])
async def test_a_copy_out_of_a_dead_exporters_memory_leaves_the_readers_context_alive(lab, where):
    """Once this has passed on two real GPUs, that kind of handle can be imported by default."""
    # The three neighbours among the blocks are a run for the copy engines, and the kernel takes the rest.
    source = gpus_rotated() if where == "two GPUs" else None
    reader, source = await reader_and_source(lab, source=source, block_nbytes=400_000)
    assert await path_taken(reader) == "imported"
    before = await reader.run(lambda side: side.engine.stats()["cuda_tasks"])
    assert isinstance(await read_from_the_dead(reader, source), kvflow.DeadlineError)
    assert await reader.run(lambda side: side.engine.stats()["cuda_tasks"]) >= before + 2
    assert (await reader.received()).keys() == set(DST)
    await assert_context_alive(reader)


@pytest.mark.standin
@on_gpu
@pytest.mark.parametrize(("setting", "error"), [(None, kvflow.DeadlineError), ("legacy", kvflow.DeviceError)])
async def test_on_a_driver_where_that_copy_faults_only_the_default_is_safe(lab, setting, error):
    reader, source = await reader_and_source(lab, {"KVFLOW_CUDA_IPC": setting})
    await reader.run(lambda side: standin.configure(orphans_fault=1))
    await reader.run(pull)
    assert isinstance(await read_from_the_dead(reader, source), error)
    if not setting:
        await assert_context_alive(reader)
