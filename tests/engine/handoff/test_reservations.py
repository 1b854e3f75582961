"""Reservations: layers arrive one by one, and an owner can always take its blocks back."""

import asyncio

import pytest
from support import (
    FAR,
    LARGE,
    NEAR,
    REUSED,
    both_sizes,
    eventually,
    every_path,
    moved,
    outcome,
    started,
    still_pending,
    tcp_only,
)

import kvflow

ALL = range(64)
BIG = {"blocks": 64, "block_nbytes": LARGE}


def far_delivers(pair, blocks, ticket, layers=None):
    return pair.far.run(lambda side: side.engine.deliver(side.cache.select(blocks, layers=layers), ticket))


@every_path
@both_sizes
async def test_the_receiver_wakes_for_each_layer(lab):
    pair = await lab.pair(layers=3)
    slot = pair.engine.reserve(pair.cache.select([4, 2]))
    waiting = {layer: await started(slot.layer(layer)) for layer in range(3)}
    whole = await started(slot)
    for layer in (2, 0, 1):
        assert await still_pending(whole, *waiting.values(), seconds=0.02)
        await far_delivers(pair, [8, 9], slot.ticket, [layer])
        await waiting.pop(layer)
        assert pair.pool.origins(layer) == {4: (FAR, layer, 8), 2: (FAR, layer, 9)}
    assert await whole == slot.outcome == "done"
    await slot.layer(2)
    assert pair.engine.stats()["grants"] == 1


async def test_a_layer_waits_for_all_its_chunks(pair):
    slot = pair.engine.reserve(pair.cache.select([0, 1, 2]))
    ticket, waiting = slot.ticket, await started(slot.layer(0))
    for position in (2, 0, 1):
        assert await still_pending(waiting, seconds=0.02)
        chunk = range(position, position + 1)
        await pair.far.run(
            lambda side, chunk: side.engine.deliver(
                side.cache.select([8 + chunk.start], tokens=chunk), ticket
            ),
            chunk,
        )
    await asyncio.gather(waiting, slot)
    assert pair.pool.received() == moved(FAR, [8, 9, 10], [0, 1, 2])


@tcp_only
@pytest.mark.parametrize("how", ["revoke", "cancel", "timeout", "expire"])
async def test_no_byte_lands_once_a_reservation_has_ended(lab, how):
    pair = await lab.pair(relayed=True, **BIG)
    slot = pair.engine.reserve(pair.cache.select(ALL))
    pair.relay.inbound.pause(after=64 * LARGE)
    delivering = far_delivers(pair, ALL, slot.ticket)
    await pair.relay.inbound.holding()
    await eventually(pair.pool.touched)
    if how == "revoke":
        await slot.revoke()
    elif how == "expire":
        slot.renew(0.01)
        with pytest.raises(kvflow.ExpiredError, match="expired"):
            await slot
    elif how == "timeout":
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await slot
    else:
        waiting = await started(slot)
        waiting.cancel()
        await outcome(waiting)
    assert slot.outcome == ("expired" if how == "expire" else "revoked")
    pair.pool.fill(REUSED)
    pair.relay.inbound.resume()
    with pytest.raises(kvflow.ExpiredError):
        await delivering
    await pair.pull([0, 1], [0, 1])  # behind the old bytes on the lanes
    assert pair.pool.received() == moved(FAR, [0, 1], [0, 1])


@every_path
async def test_revoking_stops_a_delivery_at_full_speed(lab):
    pair = await lab.pair(blocks=128, block_nbytes=4 * LARGE)
    slot = pair.engine.reserve(pair.cache.select(pair.pool.blocks))
    delivering = far_delivers(pair, pair.pool.blocks, slot.ticket)
    await eventually(pair.pool.touched, every=0)
    ending = await slot.revoke()
    before = pair.pool.sample()
    result = await outcome(delivering)
    assert pair.pool.sample() == before
    assert isinstance(result, kvflow.Transfer if ending == "done" else kvflow.ExpiredError)


@pytest.mark.parametrize("fate", ["kill", "freeze"])
async def test_blocks_come_back_when_the_sender_never_sends(pair, fate):
    await getattr(pair.far, fate)()
    free, tickets = list(range(16)), []
    for _ in range(40):  # several times the pool
        blocks = [free.pop() for _ in range(8)]
        slot = pair.engine.reserve(pair.cache.select(blocks), ttl=0.002)
        tickets.append(slot.ticket)
        with pytest.raises(kvflow.ExpiredError):
            await slot
        free += blocks
    assert (pair.engine.stats()["reservations"], pair.engine.stats()["grants"]) == (0, 1)
    if fate == "freeze":
        pair.far.thaw()
        with pytest.raises(kvflow.ExpiredError):
            await far_delivers(pair, range(8), tickets[-1])
    assert pair.pool.received() == {}


@tcp_only
async def test_a_sender_that_dies_in_mid_delivery_fails_the_reservation_at_once(lab):
    pair = await lab.pair(relayed=True, **BIG)
    slot = pair.engine.reserve(pair.cache.select(ALL), ttl=1000)
    await far_delivers(pair, ALL, slot.ticket, [0])
    pair.relay.inbound.pause(after=8 * LARGE)
    far_delivers(pair, ALL, slot.ticket, [1])
    await pair.relay.inbound.holding()
    await eventually(lambda: pair.pool.origins(1))
    await pair.far.kill()
    pair.relay.inbound.resume()
    for waiting in (slot.layer(1), slot):
        with pytest.raises(kvflow.PeerLostError, match="a sender failed"):
            await waiting
    assert slot.outcome == "failed"
    await slot.layer(0)


@tcp_only
async def test_a_cancelled_delivery_never_completes_the_reservation(lab):
    pair = await lab.pair(relayed=True, **BIG)
    ticket = await pair.reserve(ALL, ttl=1000)
    pair.relay.outbound.pause(after=8 * LARGE)
    delivering = await started(pair.deliver(ALL, ticket))
    await pair.relay.outbound.holding()
    await pair.far.run(lambda side: eventually(side.pool.touched))
    pair.relay.inbound.pause()  # A peer that is still heard would be waited for.
    delivering.cancel()
    await outcome(delivering)
    pair.pool.fill(REUSED)
    pair.relay.restore()
    assert await pair.ending() == "failed"


async def test_giving_up_on_a_layer_does_not_revoke(pair):
    slot = pair.engine.reserve(pair.cache.select([1]))
    with pytest.raises(kvflow.DeadlineError, match="layer 1"):
        await slot.layer(1, timeout=0.01)
    with pytest.raises(kvflow.InvalidArgumentError, match="no layer 2"):
        await slot.layer(2)
    await far_delivers(pair, [5], slot.ticket)
    assert await slot == "done"


async def test_a_layer_that_has_arrived_cannot_be_written_again(pair):
    ticket = await pair.reserve([1])
    await pair.deliver([5], ticket, [0])
    with pytest.raises(kvflow.InvalidArgumentError, match="overlap"):
        await pair.deliver([6], ticket)
    await pair.deliver([5], ticket, [1])
    with pytest.raises(kvflow.ExpiredError, match="done"):
        await pair.deliver([6], ticket)
    assert await pair.ending() == "done"
    assert await pair.far.received() == moved(NEAR, [5], [1])


async def test_an_early_delivery_waits_for_its_reservation(pair):
    ticket = kvflow.ticket(await pair.far.run(lambda side: side.engine.endpoint), "early")
    delivering = await started(pair.deliver([5], ticket))
    assert await still_pending(delivering)
    await pair.reserve([1], key="early")
    await delivering
    assert await pair.ending() == "done"
    assert await pair.far.received() == moved(NEAR, [5], [1])


async def test_a_sender_can_decline(pair):
    slot = pair.engine.reserve(pair.cache.select([1]), ttl=1000)
    ticket = slot.ticket
    await pair.far.run(lambda side: side.engine.decline(ticket))
    with pytest.raises(kvflow.ExpiredError, match="declined"):
        await slot.layer(0)
    assert slot.outcome == "declined"


async def test_a_reservation_of_nothing_is_done_and_its_sender_succeeds(pair):
    slot = pair.engine.reserve(pair.cache.select([]))
    await slot.layer(0)
    assert await slot == "done"
    assert (await far_delivers(pair, [5], slot.ticket)).nbytes == 0
    assert pair.pool.received() == {}


@pytest.mark.parametrize("how", ["wait_for", "gather", "task"])
async def test_a_wait_that_is_cancelled_before_it_begins_still_revokes(pair, how):
    slot = pair.engine.reserve(pair.cache.select([1]))
    if how == "wait_for":
        waiting = asyncio.wait_for(slot, 0)
    else:
        waiting = asyncio.gather(slot) if how == "gather" else asyncio.create_task(slot.wait())
        waiting.cancel()
    assert isinstance(await outcome(waiting), TimeoutError | asyncio.CancelledError)
    assert slot.outcome == "revoked"
    with pytest.raises(kvflow.ExpiredError, match="revoked"):
        await far_delivers(pair, [5], slot.ticket)
    assert pair.pool.received() == {}
