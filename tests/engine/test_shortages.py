"""No descriptor, no thread, or no room for a large allocation fails one call, or at worst one link."""

import asyncio
import contextlib

import numpy as np
import pytest
from support import (
    FAR,
    LARGE,
    NEAR,
    WAIT_TIMEOUT,
    any_transport,
    host_paths,
    moved,
    outcome,
    started,
    tcp_only,
)
from support.scarcity import CAPS, MIB, spare_descriptors, spare_memory

import kvflow
import kvflow.blocking
from kvflow._native import Event


@pytest.mark.parametrize("cap", CAPS)
async def test_calls_too_large_for_the_memory_left_fail_with_capacity_error(lab, cap):
    async def attempt(side):
        theirs, ours = await side.peer.region("all"), side.engine.register_region("all", bytearray(MIB))
        every_byte = np.column_stack([np.arange(MIB)] * 2 + [np.ones(MIB, int)])
        with spare_memory(2 * MIB, cap):
            reads = [side.engine.read(theirs, ours, every_byte) for _ in range(4)]
            results = await asyncio.gather(*reads, return_exceptions=True)
        await side.engine.read(theirs, ours, every_byte)
        return {type(result) for result in results}

    pair = await lab.pair()
    pair.engine.register_region("all", bytes(MIB), access="r")
    assert await pair.far.run(attempt) - {kvflow.Transfer} == {kvflow.CapacityError}
    await pair.assert_unharmed()


def no_memory(*_):
    return bytes(1 << 60)


@tcp_only
async def test_a_look_up_that_runs_out_of_memory_fails_alone(pair):
    await pair.far.run(lambda side: side.engine._context.queries.handlers.update(regions=no_memory))
    with pytest.raises(kvflow.CapacityError, match="out of memory"):
        await pair.peer.regions()
    await pair.assert_unharmed()


@tcp_only
async def test_a_message_that_cannot_be_kept_ends_its_link_and_no_other(lab, pair):
    other = await lab.near("other")
    await pair.far.run(
        lambda side: side.engine._context.operations.handlers.update({Event.MESSAGE: no_memory})
    )
    peer = await other.engine.link(pair.far.address)
    await outcome(other.engine.send(peer, "dropped"))
    await peer.closed(timeout=WAIT_TIMEOUT)
    await pair.assert_unharmed()


# Each of these starts something and ends it again, given an engine and the address of another.


async def an_engine(side, address):
    async with kvflow.Engine(listen="127.0.0.1:0"):
        pass


async def a_blocking_engine(side, address):
    with kvflow.blocking.Engine(listen="127.0.0.1:0") as engine:
        engine.stats()


async def a_link_by_host_name(side, address):
    await side.engine.unlink(await side.engine.link(address.replace("127.0.0.1", "localhost")))


async def shared_memory(side, address):
    kvflow.empty(8 * MIB, "uint8")[:] = 1


async def a_store(side, address):
    async with kvflow.Store(side.engine, capacity="8MiB") as store:
        assert await store.put("key", b"value") in ("stored", "failed")


async def a_registry_and_a_member(side, address):
    async with kvflow.Registry() as registry, kvflow.Engine(registry=registry.url, timeout=side.timeout):
        pass


async def an_own_ticket(side, address):
    offer = side.engine.offer(side.cache.select([0]))
    try:
        await side.engine.fetch(offer.ticket, side.cache.select([1]))
    finally:
        await offer.revoke()


SHORTAGES = {
    "descriptors": spare_descriptors,
    "address-space": lambda step: spare_memory((1 + 3 * step) * MIB, "address-space"),
}


@any_transport
@pytest.mark.parametrize("shortage", SHORTAGES)
@pytest.mark.parametrize(
    "work",
    [
        an_engine,
        a_blocking_engine,
        a_link_by_host_name,
        shared_memory,
        a_store,
        a_registry_and_a_member,
        an_own_ticket,
    ],
)
async def test_running_out_at_any_step_of_a_start_gives_capacity_error_and_leaks_nothing(lab, work, shortage):
    async def sweep(side, address):
        # A listener with no descriptor leaves its caller waiting.
        refusals = kvflow.CapacityError, *([kvflow.DeadlineError] if work is a_registry_and_a_member else [])
        side.timeout = 0.3
        for step in range(200):
            with SHORTAGES[shortage](step), contextlib.suppress(*refusals):
                await work(side, address)
                return step

    near, far = await lab.near(), await lab.far()
    await far.add_cache()
    assert await far.run(sweep, near.engine.address) in range(1, 200)
    await far.run(setattr, "timeout", WAIT_TIMEOUT)
    await far.run(work, near.engine.address)


@host_paths
@pytest.mark.parametrize("shortage", SHORTAGES)
async def test_a_link_moves_bytes_with_no_room_for_a_pipe_or_a_mapping(lab, shortage):
    async def move_both_ways(side):
        with SHORTAGES[shortage](0):
            await side.engine.pull_blocks(side.remote, side.cache, range(8), range(8))
            await side.engine.push_blocks(side.cache, side.remote, range(8, 16), range(8, 16))

    pair = await lab.pair(block_nbytes=LARGE)
    await pair.far.connect(pair.engine.address)
    await pair.far.run(move_both_ways)
    assert await pair.far.received() == moved(NEAR, range(8), range(8))
    assert pair.pool.received() == moved(FAR, range(8, 16), range(8, 16))


@any_transport
@pytest.mark.parametrize("shortage", SHORTAGES)
async def test_a_listener_that_runs_out_at_any_step_keeps_its_links_and_takes_the_next(lab, shortage):
    def begin(side, step):
        side.shortage = contextlib.ExitStack()
        side.shortage.enter_context(SHORTAGES[shortage](step))

    pair, other = await lab.pair(), await lab.near("other")
    for step in range(40):
        await pair.far.run(begin, step)
        linking = await started(other.engine.link(pair.far.address, timeout=0.3))
        await pair.pull([0], [1])
        result = await outcome(linking)
        await pair.far.run(lambda side: side.shortage.close())
        if isinstance(result, kvflow.Peer):
            break
        assert isinstance(result, kvflow.CapacityError | kvflow.DeadlineError), repr(result)
    assert step > 0
    assert (await other.engine.link(pair.far.address)).name == "far"
    await pair.assert_unharmed()
