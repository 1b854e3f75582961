"""Promise 4: peers that die, freeze or are cut off cost a bounded wait, and nobody else's transfers."""

import asyncio

import pytest
from support import (
    FAR,
    LARGE,
    NEAR,
    REUSED,
    both_sizes,
    both_ways,
    every_path,
    moved,
    outcome,
    started,
    still_pending,
    tcp_only,
)

import kvflow
from kvflow.control.connection import Connection

ALL = range(16)

# Far beyond the test's own time limit, so that only the event under test can end a call.
NO_LIMITS = {"timeout": 1000, "liveness": 1000}


@every_path
@both_sizes
async def test_a_dead_peer_fails_its_calls_at_once(lab):
    pair = await lab.pair(options=NO_LIMITS)
    await pair.far.freeze()
    calls = [await started(pair.push([block], [block])) for block in ALL]
    calls += [await started(pair.peer.cache("kv")), await started(pair.peer.regions())]
    await pair.far.kill()
    for call in calls:
        with pytest.raises(kvflow.PeerLostError, match="far"):
            await call
    await pair.peer.closed()
    assert not pair.engine.peers
    with pytest.raises(kvflow.PeerLostError):
        await pair.pull([0], [0])


@both_sizes
async def test_a_silent_peer_fails_a_call_at_its_deadline_and_the_link_survives(pair):
    await pair.far.freeze()
    with pytest.raises(kvflow.DeadlineError, match="far"):
        await pair.push([2], [3], timeout=0.05)
    with pytest.raises(kvflow.DeadlineError):
        await pair.peer.cache("kv", timeout=0.05)
    pair.far.thaw()
    await pair.assert_unharmed()


async def test_the_engines_timeout_is_each_calls_default(lab):
    near, far = await lab.near(timeout=0.05), await lab.far()
    near.add_cache()
    await far.add_cache()
    remote = await (await near.engine.link(far.address, timeout=20)).cache("kv", timeout=20)
    await far.freeze()
    with pytest.raises(kvflow.DeadlineError):
        await near.engine.push_blocks(near.cache, remote, [0], [0])


async def test_a_silent_peer_is_given_up_at_the_liveness_limit_and_can_be_linked_again(lab):
    pair = await lab.pair(options={"timeout": 1000, "liveness": 1})
    await pair.far.freeze()
    with pytest.raises(kvflow.PeerLostError, match="far"):
        await pair.push([2], [3])
    await pair.peer.closed()
    pair.far.thaw()
    await pair.link()
    await pair.assert_unharmed()


@tcp_only
@both_ways
async def test_a_slow_transfer_is_not_taken_for_silence(lab, way):
    pair = await lab.pair(relayed=True, block_nbytes=LARGE, options={"liveness": 1})
    for direction in (pair.relay.inbound, pair.relay.outbound):
        direction.slow(LARGE)
    moving = await started(pair.move(way, ALL, ALL))
    assert await still_pending(moving, seconds=2.5)
    pair.relay.restore()
    await moving
    await pair.assert_moved(way, ALL, ALL)


@tcp_only
@both_ways
async def test_one_silent_lane_ends_a_link_that_is_otherwise_heard(lab, way):
    pair = await lab.pair(relayed=True, block_nbytes=LARGE, options={"timeout": 1000, "liveness": 1})
    for direction in (pair.relay.inbound, pair.relay.outbound):
        direction.pause(only=1)
    with pytest.raises(kvflow.PeerLostError):
        await pair.move(way, ALL, ALL)


@every_path
@both_sizes
async def test_a_restarted_peer_is_a_new_peer_and_needs_no_restart_here(lab, pair):
    await pair.pull([0], [0])
    await pair.far.kill()
    reborn = await lab.far(listen=pair.far.address, seed=REUSED)
    await reborn.add_cache(blocks=40)
    peer = await pair.engine.link(reborn.address)
    assert peer is not pair.peer
    for way in ("pull", "push"):
        with pytest.raises(kvflow.PeerLostError, match="far"):
            await pair.move(way, [1], [1])

    await pair.engine.pull_blocks(await peer.cache("kv"), pair.cache, [39], [0])
    await reborn.connect(pair.engine.address)
    await reborn.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, [5], [38]))
    assert pair.pool.received() == moved(REUSED, [39], [0])
    assert await reborn.received() == moved(NEAR, [5], [38])


@both_sizes
async def test_a_restarted_dialler_is_served_under_its_old_name(lab):
    near = await lab.near()
    near.add_cache()
    for _ in range(3):
        far = await lab.far()
        await far.add_cache()
        await far.connect(near.engine.address)
        await far.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, [0], [1]))
        assert await far.received() == moved(NEAR, [0], [1])
        await far.kill()


@tcp_only
@both_sizes
async def test_a_blip_fails_only_the_transfers_in_flight(lab):
    pair = await lab.pair(relayed=True, options=NO_LIMITS)
    pair.relay.outbound.pause(after=lab.block_nbytes)
    pushing = await started(pair.push(ALL, ALL))
    await pair.relay.outbound.holding()
    await pair.relay.cut()
    with pytest.raises(kvflow.PeerLostError):
        await pushing
    linking = await started(pair.link())
    assert await still_pending(linking, seconds=0.3)
    pair.relay.restore()
    await linking
    await pair.push(ALL, ALL)
    await pair.assert_moved("push", ALL, ALL)


@tcp_only
@both_sizes
async def test_lost_acknowledgements_end_the_link_on_both_sides(lab):
    pair = await lab.pair(relayed=True, options={"timeout": 1000, "liveness": 1})
    await pair.far.do(lambda side: setattr(side, "old", side.peer))
    pair.relay.inbound.black_hole()
    with pytest.raises(kvflow.PeerLostError):
        await pair.push([2], [3])
    await pair.far.run(lambda side: side.old.closed(timeout=20))
    await pair.engine.unregister(pair.cache)
    pair.cache = pair.engine.register_cache("kv", pair.pool.layers)
    pair.relay.restore()
    await pair.link()
    await pair.assert_unharmed()


@tcp_only
async def test_a_link_can_be_made_again_while_the_peer_still_holds_the_old_one(lab):
    pair = await lab.pair(relayed=True, options={"liveness": 1000})
    pair.relay.outbound.black_hole()
    await pair.engine.unlink(pair.peer, force=True)
    pair.relay = None
    await pair.link()
    await pair.assert_unharmed()


@every_path
@both_sizes
async def test_a_frozen_peer_with_full_buffers_does_not_hold_up_the_living(lab):
    living = await lab.pair(options=NO_LIMITS)
    frozen = await lab.far("frozen", **NO_LIMITS)
    await frozen.add_cache()
    peer = await living.engine.link(frozen.address)
    remote = await peer.cache("kv")
    await frozen.freeze()
    stuck = [
        asyncio.ensure_future(living.engine.push_blocks(living.cache, remote, ALL, ALL)) for _ in range(2000)
    ]
    await asyncio.sleep(0)
    for _ in range(20):
        await living.assert_unharmed()
    assert not any(push.done() for push in stuck)
    await living.engine.unlink(peer, force=True)
    assert {type(await outcome(push)) for push in stuck} == {kvflow.PeerLostError}
    assert living.pool.received() == moved(FAR, [0], [1])


@pytest.mark.parametrize("transport", ["local"])
async def test_a_peer_that_dies_while_it_is_probed_is_dialled_again_and_no_transport_is_blamed(
    lab, monkeypatch
):
    async def receive_and_kill_after_its_conn_info(connection):
        value = await receive(connection)
        if isinstance(value, dict) and isinstance(value.get("local"), bytes):
            await connection._until_ready(writing=False)  # It has said that it can reach this process.
            await far.kill()
            killed.append(True)
        return value

    near, far, killed, receive = await lab.near(), await lab.far(), [], Connection.receive
    monkeypatch.setattr(Connection, "receive", receive_and_kill_after_its_conn_info)
    assert isinstance(await outcome(near.engine.link(far.address, timeout=2)), kvflow.DeadlineError)
    assert killed
