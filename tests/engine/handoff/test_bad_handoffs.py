"""Each mistake in a hand-off is named, writes nothing, and leaves nothing held."""

import asyncio

import numpy as np
import pytest
from support import Spec, any_transport

import kvflow
from kvflow import InvalidArgumentError

FOREVER = 1000


@pytest.fixture
async def engines(lab):
    return (await lab.near("prefill")).engine, (await lab.near("decode")).engine


REFUSALS = {
    "missing rank": ([Spec(tp=4)], [0, 1, 3], "gap: no source has heads 4 to 5, tokens 0 to 63"),
    "doubled rank": ([Spec(tp=2)], [0, 1, 1], "overlap: two sources have heads 4 to 7"),
    "doubled replica": ([Spec(tp=16)], [*range(16), 3], "overlap: two sources have head 1,"),
    "two splits": ([Spec(tp=2), Spec()], [0, 2], "overlap"),
    "missing layer": ([Spec(stages=((0, 2),))], [0], "no source has layer 1"),
    "doubled layer": ([Spec(stages=((0, 1), (1,)))], [0, 1], "overlap.* of layer 1"),
    "short prompt": ([Spec(tokens=range(60))], [0], "no source has heads 0 to 7, tokens 60 to 63"),
    "missing start": ([Spec(tokens=range(1, 64))], [0], "no source has heads 0 to 7, token 0 "),
    "tags": ([Spec(tag="other")], [0], "tags differ: 'other' and ''"),
    "head count": ([Spec(heads=4)], [0], "number of KV heads"),
    "head size": ([Spec(dim=4)], [0], "shapes differ"),
}


@pytest.mark.parametrize("case", REFUSALS)
async def test_sources_that_do_not_add_up_are_refused(engines, case):
    (prefill, decode), (specs, chosen, cause) = engines, REFUSALS[case]
    sources = [rank.compute() for i, spec in enumerate(specs) for rank in spec.ranks(prefill, name=str(i))]
    offers = [prefill.offer(sources[i].select(), ttl=FOREVER) for i in chosen]
    [into] = Spec().ranks(decode)
    with pytest.raises(InvalidArgumentError, match=cause) as refusal:
        await decode.fetch([offer.ticket for offer in offers], into.select())
    assert str(into.cache.layout) in str(refusal.value) and str(sources[0].cache.layout) in str(refusal.value)
    assert into.untouched()
    assert set(await asyncio.gather(*offers)) == {"failed"}
    assert prefill.stats()["grants"] == len(sources)


@pytest.mark.parametrize("case", ["tags", "head count", "head size"])
async def test_a_sender_that_does_not_fit_fails_the_reservation(engines, case):
    (prefill, decode), ([spec], _, cause) = engines, REFUSALS[case]
    [source], [into] = spec.ranks(prefill), Spec().ranks(decode)
    slot = decode.reserve(into.select(), ttl=FOREVER)
    with pytest.raises(InvalidArgumentError, match=cause):
        await prefill.deliver(source.compute().select(), slot.ticket)
    with pytest.raises(kvflow.PeerLostError, match=cause):
        await slot
    assert into.untouched()


async def test_one_bad_ticket_releases_the_good_ones(lab, engines):
    prefill, decode = engines
    sources, [into] = Spec(tp=2).ranks(prefill), Spec().ranks(decode)
    ended = prefill.offer(sources[1].select())
    await ended.revoke()
    gone = kvflow.ticket(f"{'0' * 16}@{lab.silent_address()}", "job")
    stranger = ended.ticket.replace(prefill.endpoint, decode.endpoint)
    for bad, error, cause in [
        ("nonsense", InvalidArgumentError, "malformed"),
        (ended.ticket[:-1], InvalidArgumentError, "malformed"),
        (None, InvalidArgumentError, "malformed"),
        ("twice", InvalidArgumentError, "named twice"),
        (ended.ticket, kvflow.ExpiredError, "ticket 1 of peer 'prefill'.*revoked"),
        (stranger, kvflow.ExpiredError, "never issued"),
        (gone, kvflow.PeerLostError, "ticket 1: linking to its issuer"),
    ]:
        good = prefill.offer(sources[0].compute().select(), ttl=FOREVER)
        with pytest.raises(error, match=cause):
            await decode.fetch([good.ticket, good.ticket if bad == "twice" else bad], into.select())
        assert await good == "failed"
    assert into.untouched()


async def test_a_ticket_of_the_other_kind_is_refused_and_survives(engines):
    prefill, decode = engines
    [source], [into] = Spec().ranks(prefill), Spec().ranks(decode)
    offer, slot = prefill.offer(source.compute().select()), decode.reserve(into.select())
    with pytest.raises(InvalidArgumentError, match="use fetch"):
        await decode.deliver(into.select(), offer.ticket)
    with pytest.raises(InvalidArgumentError, match="use deliver"):
        await prefill.fetch(slot.ticket, source.select())
    await prefill.deliver(source.select(), slot.ticket)
    await decode.fetch(offer.ticket, into.select())
    assert await offer == await slot == "done" and into.holds()


@any_transport
async def test_bad_selections_are_refused(engines):
    [rank] = Spec().ranks(engines[0])
    for blocks, options, cause in [
        ([6], {}, "block 6 is out of range"),
        ([0.0], {}, "integers"),
        ([0], {"tokens": 5}, "must be a range"),
        ([0], {"tokens": range(0, 8, 2)}, "must be a range"),
        ([0], {"tokens": range(-1, 8)}, "must be a range"),
        ([0], {"tokens": range(15, 17)}, "lie in 2 blocks of 16, but there are only 1"),
        ([0], {"tokens": range(2**70, 2**70 + 1)}, r"below 2\*\*31"),
        ([0], {"layers": [2]}, "no layer 2"),
        ([0], {"layers": [1, 1]}, "named twice"),
        ([0], {"layers": 1}, "a list"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            rank.cache.select(blocks, **options)


async def test_bad_arguments_are_refused(pair):
    engine, good = pair.engine, pair.cache.select([1])
    frozen = engine.register_cache("frozen", [np.broadcast_to(np.zeros(1024, np.uint8), (16, 1024))] * 2)
    ticket = await pair.offer([1], ttl=FOREVER)
    for call, cause in [
        (lambda: engine.offer(pair.cache), r"cache\.select"),
        (lambda: engine.offer([]), "empty"),
        (lambda: engine.offer([good, good]), "selected twice"),
        (lambda: engine.offer(pair.remote.select([1])), "not this engine's own"),
        (lambda: engine.offer(good, ttl=0), "ttl"),
        (lambda: engine.offer(good, key=""), "key"),
        (lambda: engine.offer(good, key="k" * 256), "key"),
        (lambda: engine.reserve(pair.cache.select([1, 1])), "named twice"),
        (lambda: engine.reserve(frozen.select([1])), "read-only"),
        (lambda: kvflow.ticket(engine.address, "key"), "endpoint"),
        (lambda: kvflow.ticket(engine.endpoint, None), "key"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            call()
    for work, cause in [
        (engine.fetch([], good), "1 to 4,096 tickets"),
        (engine.fetch(ticket, good, reader=(2, 2)), "reader"),
        (engine.decline(ticket, reader=1), "reader"),
        (engine.renew(ticket, -1), "ttl"),
        (engine.deliver(ticket, good), r"cache\.select"),
        (engine.fetch(ticket, pair.cache.select([1, 1])), "named twice"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            await work
    assert await pair.ending() == "failed"
    await engine.unregister(frozen)
    with pytest.raises(kvflow.NotFoundError, match="unregistered"):
        engine.offer([good, frozen.select([1])])
    assert (engine.stats()["offers"], engine.stats()["grants"]) == (0, 1)
    await pair.assert_unharmed()


async def test_an_engines_own_ticket_cannot_copy_blocks_over_themselves(pair):
    engine, select = pair.engine, pair.cache.select
    with pytest.raises(InvalidArgumentError, match="overlap in memory"):
        await engine.fetch(engine.offer(select([0, 1])).ticket, select([1, 0]))
    with pytest.raises(InvalidArgumentError, match="overlap in memory"):
        await engine.deliver(select([0, 1]), engine.reserve(select([1, 2])).ticket)
    await pair.assert_unharmed()


async def test_a_senders_troubles_spare_the_reservations_that_it_has_nothing_for(engines):
    prefill, decode = engines
    sources, ranks = [rank.compute() for rank in Spec(tp=2).ranks(prefill)], Spec(tp=2).ranks(decode)
    slots = [decode.reserve(rank.select(), ttl=FOREVER) for rank in ranks]
    tickets = [slot.ticket for slot in slots]
    await prefill.deliver(sources[0].select(layers=[0]), tickets)
    with pytest.raises(InvalidArgumentError, match="overlap"):
        await prefill.deliver(sources[0].select(layers=[0]), tickets)
    await slots[0].revoke()
    await prefill.deliver(sources[1].select(), tickets)
    assert await slots[1] == "done" and ranks[1].holds()


async def test_a_sender_with_one_bad_ticket_fails_the_good_ones(engines):
    prefill, decode = engines
    [source], [into] = Spec().ranks(prefill), Spec().ranks(decode)
    slot = decode.reserve(into.select(), ttl=FOREVER)
    with pytest.raises(InvalidArgumentError, match="malformed"):
        await prefill.deliver(source.compute().select(), [slot.ticket, "nonsense"])
    with pytest.raises(kvflow.PeerLostError):
        await slot
    assert into.untouched()
