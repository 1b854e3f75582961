"""Offers: blocks are held for their readers, and freed exactly once."""

import asyncio
import gc
import os
import time
import weakref

import pytest
from support import (
    FAR,
    LARGE,
    NEAR,
    REUSED,
    any_transport,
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

ALL = range(16)
BIG = {"blocks": 16, "block_nbytes": 4 * LARGE}


async def held(pair):
    """Offers and reservations on both sides, and grants beyond each side's one cache."""
    sides = pair.engine.stats(), await pair.far.run(lambda side: side.engine.stats())
    return sum(stats["offers"] + stats["reservations"] + stats["grants"] - 1 for stats in sides)


async def far_ticket(pair, key):
    return kvflow.ticket(await pair.far.run(lambda side: side.engine.endpoint), key)


@every_path
@both_sizes
async def test_a_fetch_links_pulls_and_releases(lab, transport, block_nbytes):
    prefill, decode = await lab.near("prefill"), await lab.far("decode", listen=None)
    prefill.add_cache(access="private")
    await decode.add_cache(access="private")
    offer = prefill.engine.offer(prefill.cache.select([3, 9, 4]))
    ticket = offer.ticket
    assert offer.outcome is None
    done = await decode.run(lambda side: side.engine.fetch(ticket, side.cache.select([0, 15, 7])))
    assert (done.nbytes, done.transport) == (2 * 3 * block_nbytes, transport)
    assert await decode.received() == moved(NEAR, [3, 9, 4], [0, 15, 7])
    assert await offer == await offer == await offer.revoke() == offer.outcome == "done"
    assert (prefill.engine.stats()["offers"], prefill.engine.stats()["grants"]) == (0, 1)


async def test_a_ticket_works_once(pair):
    ticket = await pair.offer([1])
    await pair.fetch(ticket, [2])
    for use in (pair.fetch(ticket, [3]), pair.engine.renew(ticket, 5)):
        with pytest.raises(kvflow.ExpiredError, match=r"ended \(done\)"):
            await use
    await pair.engine.decline(ticket)
    assert pair.pool.received() == moved(FAR, [1], [2])
    assert await pair.ending() == "done"


@every_path
async def test_a_late_fetch_fails_and_writes_nothing(pair):
    ticket = await pair.offer([1], ttl=0.05)
    assert await pair.ending() == "expired"
    await pair.far.do(lambda side: side.pool.fill(REUSED))
    with pytest.raises(kvflow.ExpiredError, match="expired"):
        await pair.fetch(ticket, [2])
    assert pair.pool.received() == {}
    assert await held(pair) == 0


@tcp_only
@pytest.mark.parametrize("ending", ["expired", "revoked"])
async def test_an_offer_that_ends_in_mid_fetch_fails_its_reader(lab, ending):
    pair = await lab.pair(relayed=True, **BIG)
    ticket = await pair.offer(ALL)
    pair.relay.inbound.pause(after=1 << 20)
    fetching = await started(pair.fetch(ticket, ALL))
    await pair.relay.inbound.holding()
    await eventually(pair.pool.touched)
    await pair.far.do(
        lambda side: side.issued["job"].renew(0.01) if ending == "expired" else side.issued["job"].revoke()
    )
    assert await pair.ending() == ending
    await pair.far.do(lambda side: side.pool.fill(REUSED))
    pair.relay.inbound.resume()
    with pytest.raises(kvflow.ExpiredError):
        await fetching


@every_path
async def test_a_reader_frozen_in_mid_fetch_never_succeeds_with_reused_blocks(lab):
    pair = await lab.pair(blocks=128, block_nbytes=4 * LARGE)
    blocks = pair.pool.blocks
    offer = pair.engine.offer(pair.cache.select(blocks))
    ticket = offer.ticket
    await pair.far.freeze_when_touched()
    fetching = pair.far.run(lambda side: side.engine.fetch(ticket, side.cache.select(blocks)))
    await pair.far.frozen()
    await offer.revoke()
    pair.pool.fill(REUSED)
    pair.far.thaw()
    result = await outcome(fetching)
    assert isinstance(result, kvflow.ExpiredError) or await pair.far.received() == moved(NEAR, blocks, blocks)


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ("fetch fetch", "done"),
        ("decline fetch", "done"),
        ("decline decline", "declined"),
        ("fail fetch", "failed"),
    ],
)
async def test_an_offer_waits_for_each_reader(pair, verdicts, expected):
    ticket = await pair.offer([1])
    ending = pair.ending()
    for index, verdict in enumerate(verdicts.split()):
        assert await still_pending(ending, seconds=0.02)
        if verdict == "decline":
            for _ in range(2):
                await pair.engine.decline(ticket, reader=(index, 2))
        elif verdict == "fetch":
            await pair.fetch(ticket, [index], reader=(index, 2))
        else:
            with pytest.raises(kvflow.InvalidArgumentError, match="no source has token 1"):
                await pair.fetch(ticket, [8, 9], reader=(index, 2))
        with pytest.raises(kvflow.ExpiredError):
            await pair.fetch(ticket, [7], reader=(index, 2))
    assert await ending == expected
    assert await held(pair) == 0


async def test_a_scheduler_declines_for_all_its_workers(pair):
    ticket = await pair.offer([1])
    await pair.fetch(ticket, [2], reader=(0, 4))
    await pair.engine.decline(ticket)
    assert await pair.ending() == "done"


@tcp_only
@pytest.mark.parametrize("reader", [(0, 1), (0, 2)])
async def test_declining_never_cuts_a_running_read(lab, reader):
    pair = await lab.pair(relayed=True, **BIG)
    ticket, scheduler = await pair.offer(ALL), await lab.near("scheduler")
    pair.relay.inbound.pause(after=1 << 20)
    fetching = await started(pair.fetch(ticket, ALL, reader=reader))
    await pair.relay.inbound.holding()
    await eventually(pair.pool.touched)
    await scheduler.engine.decline(ticket)
    assert await pair.far.run(lambda side: side.issued["job"].outcome) is None
    pair.relay.inbound.resume()
    await fetching
    assert pair.pool.received() == moved(FAR, ALL, ALL)
    assert await pair.ending() == "done"


@tcp_only
@pytest.mark.parametrize("end", ["cancel", "close", "cut"])
async def test_a_reader_that_gives_up_frees_the_blocks_at_once(lab, end):
    pair = await lab.pair(relayed=True, **BIG)
    ticket = await pair.offer(ALL, ttl=1000)
    pair.relay.inbound.pause(after=1 << 20)
    fetching = await started(pair.fetch(ticket, ALL))
    await pair.relay.inbound.holding()
    await eventually(pair.pool.touched)
    if end == "cancel":
        fetching.cancel()
    else:
        await (pair.engine.close() if end == "close" else pair.relay.cut())
    assert isinstance(await outcome(fetching), asyncio.CancelledError | kvflow.PeerLostError)
    pair.pool.fill(REUSED)
    pair.relay.inbound.resume()
    assert await pair.ending() == "failed"
    assert pair.pool.received() == {}


async def test_a_fetch_cancelled_before_any_answer_frees_the_blocks(pair):
    ticket = await pair.offer([1], ttl=1000)
    await pair.far.freeze()
    fetching = await started(pair.fetch(ticket, [2]))
    fetching.cancel()
    assert isinstance(await outcome(fetching), asyncio.CancelledError)
    pair.far.thaw()
    assert await pair.ending() == "failed"
    assert pair.pool.received() == {}


@any_transport
@pytest.mark.parametrize("call", ["fetch", "deliver"])
async def test_a_cancelled_ticket_call_frees_its_callers_locals_with_no_collection(lab, call):
    async def caller(local):
        await (engine.fetch(ticket, selection) if call == "fetch" else engine.deliver(selection, ticket))

    engine = (await lab.near()).engine
    selection = engine.register_cache("own", [bytearray(8)]).select([0])
    await engine.decline(engine.offer(selection).ticket)  # Links the engine to itself.
    ticket = kvflow.ticket(engine.endpoint, "never")
    alive = weakref.ref(local := set())
    gc.disable()
    try:
        task = await started(caller(local))
        task.cancel()
        await asyncio.wait([task])
        del task, local
        await asyncio.sleep(0)  # The callback that woke this task still holds the other.
        assert alive() is None
    finally:
        gc.enable()


@tcp_only
@pytest.mark.parametrize("who", ["reader", "issuer"])
async def test_unlinking_lets_a_fetch_that_has_begun_finish(lab, who):
    pair = await lab.pair(relayed=True, **BIG)
    fetching = await started(pair.fetch(await far_ticket(pair, "late"), ALL))
    if who == "reader":
        unlinking = await started(pair.engine.unlink(pair.peer))
    else:
        unlinking = pair.far.run(lambda side: side.engine.unlink(side.peer))
    assert await still_pending(unlinking)
    await pair.offer(ALL, key="late")
    await asyncio.gather(fetching, unlinking)
    assert pair.pool.received() == moved(FAR, ALL, ALL)
    assert await pair.ending() == "done"


@pytest.mark.parametrize("how", ["revoke", "cancel", "timeout", "unregister", "close"])
async def test_every_way_of_letting_go_revokes(pair, how):
    offer = pair.engine.offer(pair.cache.select([1]))
    ticket, bystander = offer.ticket, await started(offer)
    if how == "cancel":
        waiting = await started(offer)
        waiting.cancel()
        assert isinstance(await outcome(waiting), asyncio.CancelledError)
    elif how == "timeout":
        with pytest.raises(kvflow.DeadlineError):
            await offer.wait(timeout=0.01)
    else:
        await {
            "revoke": offer.revoke,
            "unregister": lambda: pair.engine.unregister(pair.cache),
            "close": pair.engine.close,
        }[how]()
    assert offer.outcome == await bystander == "revoked"
    with pytest.raises(kvflow.ExpiredError):
        offer.renew(1)
    with pytest.raises(kvflow.PeerLostError if how == "close" else kvflow.ExpiredError):
        await pair.far.run(lambda side: side.engine.fetch(ticket, side.cache.select([0])))


async def test_a_reader_can_extend_an_offer_but_not_shorten_it(pair):
    ticket = await far_ticket(pair, "queued")
    await pair.engine.renew(ticket, 1000)
    await pair.offer([1], key="queued", ttl=0.01)
    await pair.engine.renew([ticket], 0.01)
    assert await still_pending(ending := pair.ending())
    await pair.fetch(ticket, [2])
    assert await ending == "done"


@every_path
async def test_offers_are_served_and_expire_while_their_issuers_loop_is_blocked(pair):
    def block(side):
        os.read(side.gate[0], 1)

    good, short = await pair.offer([1]), await pair.offer([2], "short")
    gate = await pair.far.run(lambda side: vars(side).setdefault("gate", os.pipe()))
    blocked = pair.far.run(
        lambda side: (side.issued["short"].renew(0.05), block(side), list(map(os.close, side.gate)))
    )
    await pair.fetch(good, [5])
    deadline = time.monotonic() + 20
    while not isinstance(await outcome(pair.engine.renew(short, 1e-9)), kvflow.ExpiredError):
        assert time.monotonic() < deadline
    assert not blocked.done()
    with open(f"/proc/{pair.far.pid}/fd/{gate[1]}", "wb") as opener:
        opener.write(b"!")
    await blocked
    assert pair.pool.received() == moved(FAR, [1], [5])
    assert (await pair.ending(), await pair.ending("short")) == ("done", "expired")


@pytest.mark.parametrize("key", ["cmpl-17", "a/b c\n%41 ключ", "!" + "0" * 24])
async def test_an_early_fetch_waits_for_its_offer(pair, key):
    ticket = await far_ticket(pair, key)
    with pytest.raises(kvflow.DeadlineError, match="to be issued"):
        await pair.fetch(ticket, [2], timeout=0.01)
    fetching = await started(pair.fetch(ticket, [2]))
    await pair.assert_unharmed()
    assert await pair.offer([7], key=key) == ticket
    await fetching
    assert pair.pool.received() == moved(FAR, [0, 7], [1, 2])
    assert await pair.ending() == "done"


async def test_thousands_of_early_fetches_hold_nothing_else_up(pair):
    endpoint = await pair.far.run(lambda side: side.engine.endpoint)
    early = [await started(pair.fetch(kvflow.ticket(endpoint, str(key)), [2])) for key in range(5000)]
    await pair.assert_unharmed()
    await pair.far.kill()
    assert all(
        isinstance(result, kvflow.PeerLostError) for result in await asyncio.gather(*map(outcome, early))
    )


async def test_an_early_decline_is_remembered(pair):
    ticket = await far_ticket(pair, "rejected")
    fetching = await started(pair.fetch(ticket, [2]))
    await pair.engine.decline(ticket)
    await pair.offer([1], key="rejected")
    assert await pair.ending() == "declined"
    assert isinstance(await outcome(fetching), kvflow.ExpiredError)
    assert await held(pair) == 0


async def test_a_key_is_not_used_twice(pair):
    selection = pair.cache.select([1])
    offer = pair.engine.offer(selection, key="once")
    for issue in (pair.engine.offer, pair.engine.reserve):
        with pytest.raises(kvflow.InvalidArgumentError, match=r"'once'.*has been used"):
            issue(selection, key="once")
        await offer.revoke()


async def test_a_ticket_dies_with_its_issuer(lab, pair):
    ticket, address = await pair.offer([1], key="job"), pair.far.address
    await pair.far.kill()
    await pair.peer.closed()
    for call in (pair.fetch(ticket, [2]), pair.engine.decline(ticket), pair.engine.renew(ticket, 1)):
        with pytest.raises(kvflow.PeerLostError, match="cannot connect"):
            await call
    pair.far = await lab.far(listen=address)
    await pair.far.add_cache(seed=REUSED)
    await pair.offer([1], key="job")
    with pytest.raises(kvflow.PeerLostError, match="replaced"):
        await pair.fetch(ticket, [2])
    assert pair.pool.received() == {}


async def test_an_issuer_that_does_not_listen_is_reached_over_its_link(lab):
    near, far = await lab.near(listen=None), await lab.far()
    near.add_cache()
    await far.add_cache()
    ticket = near.engine.offer(near.cache.select([1])).ticket
    fetch = lambda side: side.engine.fetch(ticket, side.cache.select([2]))  # noqa: E731
    with pytest.raises(kvflow.PeerLostError, match="not listening"):
        await far.run(fetch)
    await near.engine.link(far.address)
    await far.run(fetch)
    assert await far.received() == moved(NEAR, [1], [2])


@both_sizes
async def test_an_engine_can_use_its_own_tickets(lab):
    near = await lab.near(listen=None)
    engine, other = near.engine, near.add_cache("other", seed=FAR)
    near.add_cache()
    offer, slot = engine.offer(other.select([1])), engine.reserve(near.cache.select([3]))
    await engine.fetch(offer.ticket, near.cache.select([2]))
    await engine.deliver(other.select([4]), slot.ticket)
    assert await offer == await slot == "done"
    assert near.received() == moved(FAR, [1, 4], [2, 3])
    assert engine.peers == {}


@any_transport
async def test_a_hundred_thousand_offers_live_and_end(lab):
    near = await lab.near()
    selection = near.add_cache().select([1, 2])
    offers = [near.engine.offer(selection, ttl=1000) for _ in range(100_000)]
    assert near.engine.stats()["offers"] == len({offer.ticket for offer in offers}) == 100_000
    await near.engine.unregister(near.cache)
    assert {offer.outcome for offer in offers} == {"revoked"}
    # Too many to remember, and still not taken for a ticket that has yet to be issued.
    for offer in offers[:: len(offers) // 20]:
        with pytest.raises(kvflow.ExpiredError):
            await near.engine.renew(offer.ticket, 1)


@pytest.mark.parametrize(("call", "count"), [("renew", 200), ("pull", 4000)])
async def test_a_loop_of_calls_that_end_on_the_spot_lets_other_tasks_run(pair, call, count):
    ticket, turns = await pair.offer([1]), 0

    async def other():
        nonlocal turns
        while True:
            await asyncio.sleep(0)
            turns += 1

    task = await started(other())
    for _ in range(count):
        if call == "renew":
            await pair.engine.renew(ticket, 1)
        else:
            await pair.engine.pull_blocks(pair.remote, pair.cache, [0], [0])
    task.cancel()
    assert turns >= 20
