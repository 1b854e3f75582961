"""Promise 5, and what an engine costs in CPU time, memory, threads and descriptors."""

import asyncio
import contextlib
import ctypes
import fcntl
import os
import resource
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import (
    FAR,
    LARGE,
    NEAR,
    WAIT_TIMEOUT,
    Pool,
    both_ways,
    eventually,
    every_path,
    moved,
    outcome,
    plain_tcp_only,
    started,
    tcp_only,
)
from support.leaks import descriptors, holdings, leaked_since, thread_names
from support.scarcity import MIB, cap_memory, lift_caps, status_nbytes

import kvflow


async def cpu_share(side, seconds):
    start = time.process_time()
    await asyncio.sleep(seconds)
    return (time.process_time() - start) / seconds


@pytest.mark.parametrize("library", [ctypes.PyDLL, ctypes.CDLL], ids=["gil-held", "loop-blocked"])
async def test_a_blocked_process_still_serves_and_is_not_taken_for_dead(lab, library, tmp_path):
    lock, marker = tmp_path / "lock", tmp_path / "blocked"

    def block(side):
        with lock.open() as file:
            marker.touch()
            library(None).flock(file.fileno(), fcntl.LOCK_EX)

    pair = await lab.pair(block_nbytes=16 * 1024, options={"liveness": 1})
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        blocked = pair.far.run(block)
        await eventually(marker.exists)
        with pytest.raises(kvflow.DeadlineError):
            await pair.peer.closed(timeout=1.5)
        await pair.pull([0], [0])
        await pair.pull(range(1, 4), range(1, 4))
        await pair.push([8], [8])
        await pair.push(range(9, 16), range(9, 16))
        assert not blocked.done()
    await blocked
    assert pair.pool.received() == moved(FAR, range(4), range(4))
    assert await pair.far.received() == moved(NEAR, range(8, 16), range(8, 16))


@both_ways
async def test_tasks_and_threads_keep_running_while_a_gibibyte_moves(lab, way):
    pair = await lab.pair(blocks=64, block_nbytes=1 << 20)
    ticks, stop = Counter(), threading.Event()

    def tick_in_thread():
        while not stop.wait(0.001):
            ticks["thread"] += 1

    thread = threading.Thread(target=tick_in_thread)
    thread.start()
    try:
        moving = asyncio.gather(*(pair.move(way, range(64), range(64)) for _ in range(8)))
        while not moving.done():
            await asyncio.sleep(0.001)
            ticks["task"] += 1
    finally:
        stop.set()
        thread.join()
    assert sum(transfer.nbytes for transfer in await moving) == 2**30
    # Transfers that ran on the loop, or held the GIL, would allow about one tick each.
    assert min(ticks["task"], ticks["thread"]) > 8


async def test_engines_use_no_cpu_when_idle_or_waiting(lab):
    idle, waiting, stalled = [await lab.far(name) for name in ("idle", "waiting", "stalled")]
    near = await lab.near()
    near.add_cache()
    await asyncio.gather(
        idle.add_cache(), waiting.add_cache(block_nbytes=LARGE), stalled.add_cache(block_nbytes=LARGE)
    )
    await idle.connect(near.engine.address)
    await idle.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, [0], [0]))
    await waiting.connect(stalled.address)
    await stalled.freeze()

    async def push_many(side):
        pushes = [side.engine.push_blocks(side.cache, side.remote, [0], [0]) for _ in range(100)]
        side.pushes = asyncio.gather(*[await started(push) for push in pushes])

    await waiting.run(push_many)
    assert max(await asyncio.gather(idle.run(cpu_share, 2), waiting.run(cpu_share, 2))) < 0.02
    stalled.thaw()
    assert len(await waiting.run(lambda side: side.pushes)) == 100


@tcp_only
async def test_transfers_held_in_mid_stream_use_no_cpu(lab):
    reader, source = await lab.far("reader", seed=NEAR), await lab.far("source")
    await asyncio.gather(reader.add_cache(block_nbytes=LARGE), source.add_cache(block_nbytes=LARGE))
    relay = await lab.relay(source.address)
    await reader.connect(relay.address)
    relay.inbound.pause(after=LARGE)
    pulls = [
        reader.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, [0], [1]))
        for _ in range(100)
    ]
    await relay.inbound.holding()
    await asyncio.gather(reader.run(cpu_share, 0.2), source.run(cpu_share, 0.2))  # socket buffers fill
    assert max(await asyncio.gather(reader.run(cpu_share, 1.5), source.run(cpu_share, 1.5))) < 0.02
    relay.inbound.resume()
    await asyncio.gather(*pulls)
    assert await reader.received() == moved(FAR, [0], [1])


async def test_an_engine_starts_no_python_thread_and_names_its_own(lab):
    def threads(side):
        return threading.active_count(), Counter(thread_names())

    near, far = await lab.near(), await lab.process()
    near.add_cache(block_nbytes=LARGE)
    _, before = await far.run(threads)
    await far.start("far", **lab.options())
    await far.add_cache(block_nbytes=LARGE)
    await far.connect(near.engine.address)
    await far.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, [0], [0]))
    python_threads, after = await far.run(threads)
    assert python_threads == 1
    # The kernel starts io_uring's threads for some versions of uvloop.
    assert {name.partition("-")[0] for name in after - before} - {"iou"} == {"kvflow"}


@tcp_only
@pytest.mark.parametrize("order", [np.arange, np.random.default_rng(0).permutation], ids=["runs", "shuffled"])
async def test_a_requests_size_and_python_cost_do_not_grow_with_layers(lab, order):
    async def python_calls(cache, remote, blocks):
        calls = Counter()

        def count(frame, event, argument):
            calls[frame.f_globals.get("__name__", "").partition(".")[0]] += 1

        await pair.engine.pull_blocks(remote, cache, blocks[:1], blocks[:1])  # plans are cached
        sys.setprofile(count)
        try:
            await pair.engine.pull_blocks(remote, cache, blocks, blocks)
        finally:
            sys.setprofile(None)
        return calls["kvflow"]

    def register(side):
        side.pools["deep"] = Pool(side.seed, layers=160, blocks=700)
        tensors = side.pools["deep"].layers
        return side.engine.register_cache(
            "deep", list(zip(tensors[::2], tensors[1::2], strict=True)), access="r"
        )

    pair = await lab.pair(relayed=True)
    await pair.far.do(register)
    deep, remote, blocks = register(pair.near), await pair.peer.cache("deep"), order(700)
    sent = pair.relay.outbound.nbytes
    await pair.engine.pull_blocks(remote, deep, blocks, blocks)
    assert pair.relay.outbound.nbytes - sent < 700 * 32
    assert pair.near.received("deep") == moved(FAR, blocks, blocks)

    await pair.engine.unlink(pair.peer)
    pair.relay = None
    await pair.link()
    # Against 112,000 pieces.
    assert 0 < await python_calls(deep, await pair.peer.cache("deep"), blocks) < 100


async def test_an_engines_own_memory_stays_under_64_mib(lab):
    def prepare(side):
        side.pools["kv"] = Pool(side.seed, layers=32, blocks=4096)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        return status_nbytes(side, "VmRSS")

    async def start(side, options):
        await side.start(f"engine-{side.seed}", **options)
        side.caches["kv"] = side.engine.register_cache("kv", side.pool.layers, access="rw")
        return side.engine.address

    def flood(side, sizes):
        blocks = np.random.default_rng(0).permutation(4096)
        pulls = [side.engine.pull_blocks(side.remote, side.cache, blocks[:n], blocks[:n]) for n in sizes]
        pushes = [side.engine.push_blocks(side.cache, side.remote, blocks[:n], blocks[:n]) for n in sizes]
        side.flood = asyncio.gather(*pushes, *pulls)

    async def total(side):
        return sum(transfer.nbytes for transfer in await side.flood)

    children = first, second = await lab.process(seed=NEAR), await lab.process(seed=FAR)
    before = await asyncio.gather(*(child.run(prepare) for child in children))
    _, address = await asyncio.gather(*(child.run(start, lab.options()) for child in children))
    await first.connect(address)
    # Eager pushes of 125 MiB in all, towards a peer that is not reading, then transfers of 128 MiB each.
    sizes = [2] * 2000 + [4096] * 2
    await second.freeze()
    await first.run(flood, sizes)
    await first.run(lambda side: asyncio.sleep(0))
    second.thaw()
    assert await first.run(total) == 2 * sum(sizes) * 32 * 1024
    for child, baseline in zip(children, before, strict=True):
        assert await child.run(status_nbytes, "VmHWM") - baseline < 64 * 2**20


def limit_descriptors(side):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


@pytest.mark.parametrize("count", [150, pytest.param(1000, marks=pytest.mark.heavy)])
async def test_peers_that_come_and_go_leave_nothing_behind(lab, pair, count):
    await pair.far.run(limit_descriptors)
    await pair.far.run(lambda side: setattr(side, "baseline", holdings()))
    for number in range(count):
        async with kvflow.Engine(**lab.options(listen=None)) as engine:
            peer = await engine.link(pair.far.address)
            cache = engine.register_cache("kv", pair.pool.layers)
            await engine.pull_blocks(await peer.cache("kv"), cache, [0], [1])
            if number % 2:
                await engine.unlink(peer)
    assert await pair.far.run(lambda side: leaked_since(side.baseline, grace=10)) == []
    await pair.assert_unharmed()


async def test_running_out_of_descriptors_fails_one_call_and_not_the_service(lab):
    def leave(side, spare):
        with contextlib.suppress(OSError):
            while True:
                side.hoard.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(min(spare, len(side.hoard))):
            os.close(side.hoard.pop())

    async def link_and_unlink(side, address):
        await side.engine.unlink(await side.engine.link(address, timeout=10))

    pair, other = await lab.pair(block_nbytes=LARGE), await lab.near("other")
    await pair.far.run(limit_descriptors)
    await pair.far.run(lambda side: setattr(side, "hoard", []))
    # Each step lets the link get one descriptor further before it runs out.
    for spare in range(32):
        await pair.far.run(leave, spare)
        if (error := await outcome(pair.far.run(link_and_unlink, other.engine.address))) is None:
            break
        assert isinstance(error, kvflow.CapacityError), f"with {spare} to spare: {error!r}"
    assert 0 < spare < 31

    await pair.far.run(leave, 0)
    knocking = await started(other.engine.link(pair.far.address))
    await pair.assert_unharmed()
    assert await pair.far.run(cpu_share, 0.3) < 0.5  # a listener that cannot accept must not spin
    await pair.far.run(leave, 256)
    await outcome(knocking)
    assert (await other.engine.link(pair.far.address)).name == "far"


@every_path
async def test_a_program_that_an_engine_starts_inherits_none_of_its_descriptors(lab):
    before = set(descriptors())
    await (await lab.pair(block_nbytes=LARGE)).assert_unharmed()
    ours = set(descriptors()) - before
    listing = subprocess.run(["ls", "-l", "/proc/self/fd"], close_fds=False, capture_output=True, text=True)
    assert ours
    assert not [target for target in ours if target in listing.stdout]


BARE_PROGRAM = """
import asyncio, sys

import kvflow

assert "kvflow.engine" not in sys.modules
assert all(getattr(kvflow, name).__name__.endswith(name) and name in dir(kvflow) for name in kvflow.__all__)
assert not {"torch", "aiohttp"} & set(sys.modules)
sys.modules.update(torch=None, torch_npu=None, ml_dtypes=None)

async def main():
    imported = set(sys.modules)
    async with kvflow.Engine(listen="127.0.0.1:0") as source, kvflow.Engine(transports=["tcp"]) as reader:
        source.register_region("text", b"crossed", access="r")
        remote, buffer = await (await reader.link(source.address)).region("text"), bytearray(7)
        await reader.read(remote, reader.register_region("text", buffer), [(0, 0, 7)])
        print(buffer.decode())
    # A first use may come when there is no descriptor to read a module with.
    assert set(sys.modules) == imported, set(sys.modules) - imported

asyncio.run(main())
"""


def test_a_transfer_needs_no_optional_library():
    run = subprocess.run([sys.executable, "-W", "error", "-c", BARE_PROGRAM], capture_output=True, text=True)
    assert (run.stdout, run.stderr, run.returncode) == ("crossed\n", "", 0)


@tcp_only
async def test_running_out_of_memory_fails_one_call_and_not_the_process(lab):
    def confine(side):
        side.engine.register_region("all", bytes(1 << 20), access="r")
        cap_memory(side, 4 * MIB, "address-space")

    pair = await lab.pair()
    await pair.far.run(confine)
    ends = await pair.peer.region("all"), pair.engine.register_region("all", bytearray(1 << 20))
    every_byte = np.column_stack([np.arange(1 << 20)] * 2 + [np.ones(1 << 20, int)])
    result = await outcome(pair.engine.read(*ends, every_byte))
    assert isinstance(result, kvflow.CapacityError | kvflow.PeerLostError | kvflow.Transfer)
    await pair.far.run(lift_caps)
    await pair.link()
    await pair.assert_unharmed()


@plain_tcp_only
async def test_an_idle_engine_gives_its_pipes_back(lab):
    def pipes():
        return sum(target.startswith("pipe") for target in descriptors())

    pair = await lab.pair(options={"liveness": 2}, block_nbytes=LARGE)
    before = pipes()
    async with asyncio.timeout(WAIT_TIMEOUT):
        while pipes() == before:  # A heartbeat may close them between a push and the count.
            await pair.push(range(16), range(16))
    await eventually(lambda: pipes() == before)
