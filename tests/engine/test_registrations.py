"""Registering, looking up and unregistering."""

import gc
import weakref

import numpy as np
import pytest
from support import (
    FAR,
    REUSED,
    any_transport,
    both_sizes,
    both_ways,
    eventually,
    every_path,
    moved,
    outcome,
    started,
    still_pending,
    tcp_only,
)
from support.leaks import mappings

import kvflow


def add_region(side, name, access):
    side.engine.register_region(name, bytearray(64), access=access)


async def test_a_look_up_can_wait_for_the_registration(pair):
    cache = await started(pair.peer.cache("later", wait=20))
    region = await started(pair.peer.region("flat", wait=20))
    await pair.far.add_cache("unrelated")
    assert await still_pending(cache, region)
    await pair.far.add_cache("later", seed=REUSED)
    await pair.far.run(add_region, "flat", "r")
    await pair.engine.pull_blocks(await cache, pair.cache, [0], [1])
    assert pair.pool.received() == moved(REUSED, [0], [1])
    assert (await region).name == "flat"


@any_transport
async def test_a_look_up_that_waits_in_vain_is_not_found(pair):
    with pytest.raises(kvflow.NotFoundError, match="never"):
        await pair.peer.cache("never", wait=0.05)
    with pytest.raises(kvflow.DeadlineError):
        await pair.peer.cache("never", wait=20, timeout=0.05)
    await pair.assert_unharmed()


async def test_a_waiting_look_up_fails_when_the_peer_dies(pair):
    waiting = await started(pair.peer.cache("later", wait=60))
    await pair.far.kill()
    with pytest.raises(kvflow.PeerLostError):
        await waiting


@any_transport
async def test_regions_lists_the_open_regions_only(pair):
    for name, access in {"readable": "r", "writable": "rw", "hidden": "private"}.items():
        await pair.far.run(add_region, name, access)
    assert sorted(await pair.peer.regions()) == ["readable", "writable"]
    with pytest.raises(kvflow.AccessDeniedError, match="access="):
        await pair.peer.region("hidden")
    with pytest.raises(kvflow.NotFoundError, match="readable"):
        await pair.peer.region("missing")


@any_transport
async def test_a_name_cannot_be_registered_twice(pair):
    with pytest.raises(kvflow.InvalidArgumentError, match="kv"):
        pair.engine.register_cache("kv", [np.zeros((4, 4))])
    await pair.assert_unharmed()


@both_sizes
async def test_registrations_may_overlap_and_end_separately(pair):
    await pair.far.do(
        lambda side: side.engine.register_cache("tail", [layer[8:] for layer in side.pool.layers], access="r")
    )
    tail = await pair.peer.cache("tail")
    await pair.far.run(lambda side: side.engine.unregister(side.cache))
    await pair.engine.pull_blocks(tail, pair.cache, [0], [0])
    assert pair.pool.received() == moved(FAR, [8], [0])


@tcp_only
@pytest.mark.parametrize("memory", ["npu/host"])
async def test_a_refused_pull_does_not_pass_on_what_a_pinned_buffer_held_before(lab):
    pair = await lab.pair(relayed=True)
    await pair.pull([0], [0])
    await pair.far.run(lambda side: side.engine.unregister(side.cache))
    # The refusal is held up on the first connection, while the lanes say that no bytes follow.
    pair.relay.inbound.pause(only=0)
    pulling = await started(pair.pull([8], [8]))
    assert await still_pending(pulling)
    pair.relay.inbound.resume()
    assert isinstance(await outcome(pulling), kvflow.NotFoundError)
    assert pair.pool.received() == moved(FAR, [0], [0])


@every_path
@both_sizes
@both_ways
async def test_old_handles_fail_even_if_the_name_is_registered_again(pair, way):
    await pair.move(way, [0], [0])
    pair.pool.fill(pair.pool.seed)
    await pair.far.run(lambda side: side.engine.unregister(side.cache))
    with pytest.raises(kvflow.NotFoundError):
        await pair.peer.cache("kv")
    await pair.far.add_cache()
    with pytest.raises(kvflow.NotFoundError, match="kv"):
        await pair.move(way, [8], [8])
    pair.remote = await pair.peer.cache("kv")
    await pair.assert_unharmed()


@any_transport
@both_ways
async def test_a_local_handle_fails_once_unregistered(pair, way):
    await pair.engine.unregister(pair.cache)
    with pytest.raises(kvflow.NotFoundError, match="kv"):
        await pair.move(way, [8], [8])
    pair.cache = pair.engine.register_cache("kv", pair.pool.layers)
    await pair.assert_unharmed()


@any_transport
async def test_the_engine_keeps_memory_alive_until_it_is_unregistered(lab):
    near = await lab.near()
    layer = np.zeros((4, 64))
    alive = weakref.ref(layer)
    cache = weakref.ref(near.engine.register_cache("kv", [layer]))
    del layer
    gc.collect()
    assert alive() is not None
    await near.engine.unregister(cache())
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(("transport", "memory"), [("local", "shared")])
async def test_a_reader_does_not_keep_unregistered_shared_memory_mapped(lab):
    pair = await lab.pair(block_nbytes=128 * 1024)
    await pair.pull([0], [0])
    before = len(mappings())

    async def drop(side):
        await side.engine.unregister(side.caches.pop("brief"))
        del side.pools["brief"]

    for _ in range(5):
        await pair.far.add_cache("brief", block_nbytes=128 * 1024)
        await pair.engine.pull_blocks(await pair.peer.cache("brief"), pair.cache, [0], [0])
        await pair.far.run(drop)
    await eventually(lambda: len(mappings()) <= before)
