"""Linking, unlinking, switching roles and closing."""

import asyncio

import pytest
from support import (
    FAR,
    LARGE,
    LOOPS,
    NEAR,
    any_transport,
    both_sizes,
    both_ways,
    moved,
    outcome,
    started,
    still_pending,
    tcp_only,
)

import kvflow


async def test_each_end_knows_the_other_by_name(pair, transport):
    assert pair.engine.peers == {"far": pair.peer}
    assert (pair.peer.name, pair.peer.transport) == ("far", transport)
    assert await pair.far.run(lambda side: (side.peer.name, side.peer.transport)) == ("near", transport)


@any_transport
async def test_engines_on_one_host_choose_the_local_transport(pair):
    assert pair.peer.transport == "local"


@any_transport
async def test_either_end_can_narrow_the_transports(lab):
    near, far = await lab.near(), await lab.far(transports=["tcp"])
    assert (await near.engine.link(far.address)).transport == "tcp"


@any_transport
async def test_engines_with_no_transport_in_common_are_told_so(lab):
    near, far = await lab.near(transports=["local"]), await lab.far(transports=["tcp"])
    with pytest.raises(kvflow.InvalidArgumentError, match="transport"):
        await near.engine.link(far.address)
    assert not near.engine.peers


@any_transport
async def test_unnamed_engines_get_different_names(lab):
    near = await lab.near()
    for far in (await lab.far(None), await lab.far(None)):
        await near.engine.link(far.address)
    assert len(near.engine.peers) == 2


async def test_repeated_and_concurrent_links_share_one_link(lab):
    near, far = await lab.near(), await lab.far()
    peers = await asyncio.gather(*(near.engine.link(far.address) for _ in range(10)))
    assert all(peer is peers[0] for peer in peers)
    assert await near.engine.link(far.address) is peers[0]


@tcp_only
async def test_two_addresses_of_one_engine_share_one_link(lab, pair):
    relay = await lab.relay(pair.far.address)
    assert await pair.engine.link(relay.address) is pair.peer
    await pair.assert_unharmed()


async def test_crossed_links_share_one_link(lab):
    near, far = await lab.near(), await lab.far()
    near.add_cache()
    await far.add_cache()
    for _ in range(20):
        await asyncio.gather(far.connect(near.engine.address), near.connect(far.address))
        await near.engine.pull_blocks(near.remote, near.cache, [0], [1])
        await far.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, [2], [3]))

        # One unlink ends both ends' peers only if they are the same link.
        await far.do(lambda side: setattr(side, "old", side.peer))
        await near.engine.unlink(near.peer)
        await far.run(lambda side: side.old.closed(timeout=10))
        assert not near.engine.peers
    assert near.received() == moved(FAR, [0], [1])
    assert await far.received() == moved(NEAR, [2], [3])


async def test_link_retries_until_the_listener_is_up(lab):
    near, address = await lab.near(), lab.silent_address()
    linking = await started(near.engine.link(address))
    assert await still_pending(linking)
    await lab.far(listen=address)
    assert (await linking).name == "far"


@any_transport
async def test_link_to_nobody_ends_at_the_deadline_and_names_the_address(lab):
    near, address = await lab.near(timeout=0.1), lab.silent_address()
    with pytest.raises(kvflow.DeadlineError, match=address):
        await near.engine.link(address)


@any_transport
async def test_one_caller_giving_up_does_not_fail_a_shared_link(lab):
    near, address = await lab.near(), lab.silent_address()
    cancelled = await started(near.engine.link(address))
    hasty = await started(near.engine.link(address, timeout=0.05))
    patient = await started(near.engine.link(address))
    cancelled.cancel()
    assert isinstance(await outcome(hasty), kvflow.DeadlineError)
    await lab.far(listen=address)
    assert (await patient).name == "far"


async def test_a_link_cancelled_at_any_step_does_not_spoil_the_next(lab):
    near, far = await lab.near(), await lab.far()
    near.add_cache()
    await far.add_cache()
    for block, turns in enumerate([0, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144]):
        linking = await started(near.engine.link(far.address))
        for _ in range(turns):
            await asyncio.sleep(0)
        linking.cancel()
        await outcome(linking)
        await near.connect(far.address)
        await near.engine.pull_blocks(near.remote, near.cache, [block], [block])
        await near.engine.unlink(near.peer)
    assert near.received() == moved(FAR, range(12), range(12))


@any_transport
async def test_an_engine_cannot_link_to_itself(lab):
    near = await lab.near()
    with pytest.raises(kvflow.InvalidArgumentError, match=r"self|own"):
        await near.engine.link(near.engine.address)
    assert not near.engine.peers


async def test_two_engines_in_one_process_can_link(lab):
    first, second = await lab.near("first", seed=FAR), await lab.near("second")
    first.add_cache(block_nbytes=LARGE)
    second.add_cache(block_nbytes=LARGE)
    await second.connect(first.engine.address)
    await second.engine.pull_blocks(second.remote, second.cache, [0, 1], [2, 3])
    assert second.received() == moved(FAR, [0, 1], [2, 3])


@any_transport
async def test_the_newest_peer_wins_a_name(lab, pair):
    twin = await lab.far("far")
    newest = await pair.engine.link(twin.address)
    assert newest is not pair.peer
    await pair.assert_unharmed()
    await pair.engine.unlink(pair.peer)
    assert pair.engine.peers == {"far": newest}


@both_ways
@both_sizes
async def test_unlink_drains_transfers_in_flight(pair, way):
    await pair.far.freeze()
    transfers = [await started(pair.move(way, [block], [block + 8])) for block in range(8)]
    unlinking = await started(pair.engine.unlink(pair.peer))
    pair.far.thaw()
    await asyncio.gather(unlinking, *transfers)
    await pair.assert_moved(way, range(8), range(8, 16))
    assert not pair.engine.peers


@tcp_only
async def test_unlink_drains_the_other_ends_transfers_too(lab):
    pair = await lab.pair(relayed=True, block_nbytes=LARGE)
    await pair.far.connect(pair.engine.address)
    pair.relay.outbound.pause(after=LARGE)
    pulling = pair.far.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, range(8), range(8)))
    await pair.relay.outbound.holding()
    unlinking = await started(pair.engine.unlink(pair.peer))
    assert await still_pending(unlinking, pulling)
    pair.relay.outbound.resume()
    await asyncio.gather(unlinking, pulling)
    assert await pair.far.received() == moved(NEAR, range(8), range(8))


@both_sizes
async def test_forced_unlink_aborts_transfers_without_the_peers_help(pair):
    await pair.far.freeze()
    pushing = await started(pair.push([0, 1], [0, 1]))
    await pair.engine.unlink(pair.peer, force=True)
    with pytest.raises(kvflow.PeerLostError):
        await pushing
    assert not pair.engine.peers


async def test_unlink_from_a_frozen_peer_ends_at_its_deadline(pair):
    await pair.far.freeze()
    pushing = await started(pair.push([0], [0]))
    result = await outcome(pair.engine.unlink(pair.peer, timeout=0.1))
    assert result is None or isinstance(result, kvflow.DeadlineError)
    assert isinstance(await outcome(pushing), kvflow.PeerLostError)
    assert not pair.engine.peers


async def test_the_other_end_sees_an_unlink(pair):
    closed = await started(pair.peer.closed())
    await pair.far.run(lambda side: side.engine.unlink(side.peer))
    await closed
    assert not pair.engine.peers


async def test_an_unlinked_peer_fails_its_calls_and_can_be_linked_again(pair):
    old = pair.peer
    await pair.engine.unlink(old)
    await pair.engine.unlink(old)
    await old.closed()
    for call in (
        lambda: pair.pull([0], [0]),
        lambda: pair.push([0], [0]),
        lambda: old.cache("kv"),
        lambda: old.regions(),
        lambda: pair.engine.send(old, "hello"),
    ):
        with pytest.raises(kvflow.PeerLostError, match="far"):
            await call()
    await pair.link()
    assert pair.peer is not old
    await pair.assert_unharmed()


async def test_later_calls_say_why_the_link_ended(pair):
    await pair.far.run(lambda side: side.engine.unlink(side.peer, force=True))
    await pair.peer.closed()
    for call in (lambda: pair.pull([0], [0]), lambda: pair.push([0], [0]), pair.peer.regions):
        with pytest.raises(kvflow.PeerLostError, match="the link has ended: the peer was unlinked by force"):
            await call()


@any_transport
async def test_closed_and_receive_ignore_the_default_timeout_but_take_their_own(lab):
    near, far = await lab.near(timeout=0.01), await lab.far()
    peer = await near.engine.link(far.address, timeout=20)
    waits = [await started(peer.closed()), await started(near.engine.receive())]
    with pytest.raises(kvflow.DeadlineError):
        await peer.closed(timeout=0.05)
    with pytest.raises(kvflow.DeadlineError):
        await near.engine.receive(timeout=0.05)
    assert await still_pending(*waits)
    await far.run(lambda side: side.engine.send(side.peer, "bye"))
    await far.run(lambda side: side.engine.unlink(side.peer))
    assert (await asyncio.gather(*waits))[1] == (peer, "bye")


async def test_roles_switch_at_run_time(lab):
    near, far = await lab.near(listen=None), await lab.far()
    near.add_cache()
    await far.add_cache()
    assert near.engine.address is None
    await near.connect(far.address)
    await near.engine.pull_blocks(near.remote, near.cache, [0], [1])
    await near.engine.unlink(near.peer)

    await far.run(lambda side: side.engine.stop_listening())
    await near.engine.listen("127.0.0.1:0")
    await far.connect(near.engine.address)
    await far.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, [2], [3]))
    assert near.received() == moved(FAR, [0], [1])
    assert await far.received() == moved(NEAR, [2], [3])


@both_sizes
async def test_stop_listening_keeps_links_and_refuses_new_ones(lab, pair):
    address = pair.far.address
    await pair.far.run(lambda side: side.engine.stop_listening())
    await pair.assert_unharmed()
    late = await lab.near("late")
    linking = await started(late.engine.link(address))
    assert await still_pending(linking)
    await pair.far.do(lambda side: side.engine.listen(address))
    assert (await linking).name == "far"


@both_sizes
async def test_close_ends_every_call_in_flight(lab, pair):
    await pair.far.freeze()
    pushing = await started(pair.push([0], [0]))
    others = [
        await started(pair.peer.cache("later", wait=60)),
        await started(pair.engine.receive()),
        await started(pair.engine.link(lab.silent_address())),
    ]
    await pair.engine.close()
    assert isinstance(await outcome(pushing), kvflow.PeerLostError)
    for call in others:
        assert isinstance(await outcome(call), kvflow.ClosedError | kvflow.PeerLostError)


@any_transport
async def test_a_closed_engine_refuses_calls_and_frees_its_port(lab, pair):
    address = pair.engine.address
    await asyncio.gather(pair.engine.close(), pair.engine.close())
    with pytest.raises(kvflow.ClosedError):
        await pair.pull([0], [0])
    with pytest.raises(kvflow.ClosedError):
        await pair.engine.link(pair.far.address)
    with pytest.raises(kvflow.ClosedError):
        pair.near.add_cache("more")
    assert (await lab.near("next", listen=address)).engine.address == address


@any_transport
async def test_an_engine_that_was_not_started_says_so(lab):
    with pytest.raises(kvflow.ClosedError, match="start"):
        await kvflow.Engine().link(lab.silent_address())


async def test_stats_count_transfers(pair):
    pulled = await pair.pull([0], [0])
    stats = pair.engine.stats()
    assert (stats["transfers_done"], stats["transferred_nbytes"]) == (1, pulled.nbytes)


@any_transport
async def test_stats_count_what_is_held_now(pair):
    def held():
        return [pair.engine.stats()[name] for name in ("caches", "links", "operations")]

    await pair.far.freeze()
    pushing = await started(pair.push([0], [0]))
    assert held() == [1, 1, 1]
    pair.far.thaw()
    await pushing
    assert held() == [1, 1, 0]


async def test_linking_to_an_address_finds_whoever_listens_there_now(lab):
    dialer, one, other = await lab.near("dialer"), await lab.near("one"), await lab.near("other", listen=None)
    address = one.engine.address
    for _ in range(20):
        assert (await dialer.engine.link(address)).name == one.engine.name
        await one.engine.stop_listening()
        await other.engine.listen(address)
        one, other = other, one


async def test_linking_never_gives_a_link_that_the_other_end_has_left(lab):
    dialer, listener = await lab.near("dialer"), await lab.near("listener")
    listener.add_cache()
    for _ in range(20):
        await (await dialer.engine.link(listener.engine.address)).cache("kv")
        await listener.engine.unlink(listener.peer)


async def test_linking_waits_out_the_other_ends_drain(lab):
    dialer, listener = await lab.near("dialer"), await lab.near("listener")
    old = await dialer.engine.link(listener.engine.address)
    looking = await started(old.cache("kv", wait=20))
    draining = await started(listener.engine.unlink(listener.peer))
    linking = await started(dialer.engine.link(listener.engine.address))
    listener.add_cache()
    await asyncio.gather(looking, draining)
    assert await linking is not old
    await linking.result().cache("kv")


@pytest.mark.parametrize("loop", LOOPS)
def test_an_engine_whose_loop_has_gone_says_so_and_can_be_closed(loop, transport):
    def run(work):
        with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
            return runner.run(work)

    async def start():
        await asyncio.gather(*(engine.start() for engine in engines))
        return await engines[0].link(engines[1].address)

    engines = [kvflow.Engine(listen="127.0.0.1:0", transports=[transport]) for _ in range(2)]
    peer = run(start())
    with pytest.raises(kvflow.ClosedError, match="loop that started it"):
        run(peer.cache("kv"))
    for engine in engines:
        run(engine.close())
    run(peer.closed(timeout=0))
