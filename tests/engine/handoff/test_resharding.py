"""The two sides of a hand-off need not look alike. Each rank is compared with the unsharded request."""

import asyncio
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support import Rank, Spec, every_path
from support.model import CANONICAL, HEAD_MAJOR

import kvflow

both_calls = pytest.mark.parametrize("call", ["fetch", "deliver"])


def compute(side, spec, name):
    side.ranks = [rank.compute() for rank in spec.ranks(side.engine, side.shape["memory"], name)]


def offer_all(side):
    side.offers = [side.engine.offer(rank.select()) for rank in side.ranks]
    return [offer.ticket for offer in side.offers]


async def deliver_all(side, tickets):
    """Layer by layer and in two chunks, each rank at its own pace."""

    async def deliver(rank):
        tokens, total = rank.spec.tokens, 0
        for chunk in (tokens[: len(tokens) // 3], tokens[len(tokens) // 3 :]):
            for key in rank.layers:
                total += (await side.engine.deliver(rank.select(chunk, [key]), tickets)).nbytes
        return total

    return sum(await asyncio.gather(*map(deliver, side.ranks)))


async def hand_off(prefill, decode, call, src, dst, name="kv"):
    await prefill.run(compute, src, f"from-{name}")
    engine, ranks = decode.engine, dst.ranks(decode.engine, decode.shape["memory"], name)
    if call == "fetch":
        tickets = await prefill.run(offer_all)
        # The shard's rank and size name a reader, unless a pipeline has several of each.
        seats = [(i, len(ranks)) if len(dst.stages) > 1 else None for i in range(len(ranks))]
        fetches = (
            engine.fetch(tickets, rank.select(), reader=seat) for rank, seat in zip(ranks, seats, strict=True)
        )
        nbytes = sum(transfer.nbytes for transfer in await asyncio.gather(*fetches))
        endings = await prefill.run(lambda side: asyncio.gather(*side.offers))
    else:
        slots = [engine.reserve(rank.select()) for rank in ranks]
        nbytes = await prefill.run(deliver_all, [slot.ticket for slot in slots])
        endings = await asyncio.gather(*slots)
    assert set(endings) == {"done"}
    assert all(rank.holds() for rank in ranks), (src, dst)
    assert nbytes == sum(len(rank.layers) * len(rank.heads) for rank in ranks) * len(dst.tokens) * dst.dim * 8


PROMPT = Spec(tokens=range(200), dim=64)
SHUFFLED = ((6, "draft", 0, 3, 7, 1, 5, 2, 4),)
CASES = {
    "8 ranks over 4 heads to 1": ({"tp": 8, "heads": 4}, {"heads": 4}),
    "4 to 2": ({"tp": 4}, {"tp": 2}),
    "2 to 4": ({"tp": 2}, {"tp": 4}),
    "2 to 3 over 6 heads": ({"tp": 2, "heads": 6}, {"tp": 3, "heads": 6}),
    "1 to 4 over 2 heads": ({"heads": 2}, {"tp": 4, "heads": 2}),
    "8 to 16": ({"tp": 8}, {"tp": 16}),
    "blocks of 16 to 128": ({}, {"block_size": 128}),
    "blocks of 128 to 16": ({"block_size": 128}, {}),
    "head-major blocks of 16 to 128": ({"axes": HEAD_MAJOR}, {"axes": HEAD_MAJOR, "block_size": 128}),
    "head-major blocks of 128 to 16": ({"axes": HEAD_MAJOR, "block_size": 128}, {"axes": HEAD_MAJOR}),
    "token-major to head-major": ({"tp": 2}, {"axes": HEAD_MAJOR}),
    "a cached prefix": ({}, {"tokens": range(37, 200), "block_size": 24}),
    "two stages to one": ({"stages": ((0, 1, 2, 3, 4), (5, 6, 7, "draft"))}, {"stages": SHUFFLED}),
    "one stage to two": ({"stages": SHUFFLED, "tp": 2}, {"stages": ((0, 1, 2), (3, 4, 5, 6, 7))}),
}


@every_path
@both_calls
async def test_layouts_that_differ_are_reconciled(lab, call):
    prefill, decode = await lab.far(), await lab.near()
    for name, (src, dst) in CASES.items():
        await hand_off(prefill, decode, call, replace(PROMPT, **src), replace(PROMPT, **dst), name)


def random_spec(draw, heads, dim, layers, tokens):
    layers = draw.sample(layers, len(layers))
    cut = draw.randrange(len(layers))
    return Spec(
        tp=draw.choice([tp for tp in range(1, 9) if heads % tp == 0 or tp % heads == 0]),
        heads=heads,
        block_size=draw.choice([1, 2, 3, 8, 16, 24, 64]),
        axes=" ".join(draw.sample(CANONICAL, 5)),
        stages=tuple(tuple(stage) for stage in (layers[:cut], layers[cut:]) if stage),
        dim=dim,
        tokens=tokens,
    )


@every_path
@both_calls
async def test_random_layouts_match_the_unsharded_request(lab, call, transport, memory):
    draw = random.Random(f"{call} {transport} {memory} {type(asyncio.get_running_loop())}")
    prefill, decode = await lab.far(), await lab.near()
    for case in range(25):
        model = (
            draw.choice([1, 2, 4, 6, 8]),
            draw.choice([1, 3, 16, 128]),
            [0, 1, "last"][: draw.randint(1, 3)],
        )
        first, start, stop, last = sorted(draw.sample(range(150), 4))
        src, dst = (
            random_spec(draw, *model, range(first, last)),
            random_spec(draw, *model, range(start, stop)),
        )
        await hand_off(prefill, decode, call, src, dst, f"case{case}")


async def test_mla_needs_no_head_axis_and_its_readers_spread_over_the_replicas(lab):
    def latent(engine, rank, fill):
        layers = [(np.full((4, 16, 512), fill, np.uint8), np.full((4, 16, 64), fill, np.uint8))]
        cache = engine.register_cache(
            f"mla{rank}", layers, axes="block token dim", shard=kvflow.Shard(rank, 4, 1)
        )
        return cache.select([0, 1]), layers[0]

    prefill, decode = (await lab.near("prefill")).engine, (await lab.near("decode")).engine
    sources = [latent(prefill, rank, 1 + rank)[0] for rank in range(4)]
    readers = [latent(decode, rank, 0) for rank in range(4)]
    sources_of_rank_0 = Counter()
    for request in range(24):
        offers = [prefill.offer(source, key=f"{request}-{rank}") for rank, source in enumerate(sources)]
        for into, _ in readers:
            await decode.fetch([offer.ticket for offer in offers], into)
        assert await asyncio.gather(*offers) == ["done"] * 4
        came_from = [{*np.unique(nope[:2]), *np.unique(rope[:2])} for _, (nope, rope) in readers]
        assert sorted(map(tuple, came_from)) == [(1,), (2,), (3,), (4,)]
        sources_of_rank_0.update(came_from[0])
    assert len(sources_of_rank_0) == 4


async def test_a_request_may_come_from_several_offers_by_position(lab):
    prefill, decode = (await lab.near("prefill")).engine, (await lab.near("decode")).engine
    [src], [dst] = Spec().ranks(prefill), Spec(block_size=32).ranks(decode)
    offers = [prefill.offer(src.compute().select(chunk)) for chunk in (range(21, 64), range(21))]
    await decode.fetch([offer.ticket for offer in offers], dst.select())
    assert dst.holds()


async def test_an_unsharded_cache_is_the_whole_model(lab):
    prefill, decode = (await lab.near("prefill")).engine, (await lab.near("decode")).engine
    halves = [np.full((2, 4, 3, 8), 1 + rank, np.uint8) for rank in range(2)]
    whole, axes = np.zeros((2, 4, 6, 8), np.uint8), "block token head dim"
    sources = [
        prefill.register_cache(f"kv{i}", [halves[i]], axes=axes, shard=kvflow.Shard(i, 2, 6)) for i in (0, 1)
    ]
    cache = decode.register_cache("kv", [whole], axes=axes)
    await decode.fetch([prefill.offer(source.select([0])).ticket for source in sources], cache.select([0]))
    slot = decode.reserve(cache.select([1]))
    for source in sources:
        await prefill.deliver(source.select([1]), slot.ticket)
    await slot
    assert np.array_equal(whole, np.concatenate(halves, axis=2))


def conv_state(engine, rank, size, *, flat):
    """Channels in parts of 8, 8 and 16, each of which is split among the ranks by itself."""
    parts = [np.arange(width, dtype=np.uint8) + 50 * (1 + i) for i, width in enumerate((8, 8, 16))]
    expected = np.concatenate([np.split(part, size)[rank] for part in parts])
    state = np.zeros((2, len(expected)), np.uint8)
    views = tuple(part.reshape(2, 2 // size, -1) for part in np.split(state, [8 // size, 16 // size], axis=1))
    layers, axes = ([state], "block ...") if flat else ([views], "block head dim")
    cache = engine.register_cache(f"conv{rank}/{size}", layers, axes=axes, shard=kvflow.Shard(rank, size, 2))
    return cache.select([1]), state[1], expected


@pytest.mark.parametrize("flat", [False, True], ids=["by part", "flat"])
@pytest.mark.parametrize(("src_size", "dst_size"), [(1, 2), (2, 1)])
async def test_convolution_state_is_cut_part_by_part_or_refused(lab, src_size, dst_size, flat):
    prefill, decode = (await lab.near("prefill")).engine, (await lab.near("decode")).engine
    tickets = []
    for rank in range(src_size):
        selection, state, expected = conv_state(prefill, rank, src_size, flat=flat)
        state[:] = expected
        tickets.append(prefill.offer(selection).ticket)
    for rank in range(dst_size):
        into, state, expected = conv_state(decode, rank, dst_size, flat=flat)
        if flat:
            with pytest.raises(kvflow.InvalidArgumentError, match="no 'head' axis"):
                await decode.fetch(tickets, into)
        else:
            await decode.fetch(tickets, into)
        assert np.array_equal(state, 0 * expected if flat else expected)


def hybrid(engine):
    attention = Rank(engine, "attention", Spec(), (0, 2))
    return attention, Rank(engine, "state", Spec(block_size=1, dim=100, tokens=range(1)), (1, 2))


@both_calls
async def test_one_ticket_covers_every_group_of_a_hybrid_model(lab, call):
    prefill, decode = (await lab.near("prefill")).engine, (await lab.near("decode")).engine
    src, dst = [rank.compute() for rank in hybrid(prefill)], hybrid(decode)

    async def attempt(issued, brought):
        if call == "fetch":
            handle = prefill.offer([rank.select() for rank in src[:issued]])
            work = decode.fetch(handle.ticket, [rank.select() for rank in reversed(dst[:brought])])
        else:
            handle = decode.reserve([rank.select() for rank in dst[:issued]])
            work = prefill.deliver([rank.select() for rank in reversed(src[:brought])], handle.ticket)
        error, _ = await asyncio.gather(work, handle, return_exceptions=True)
        return error, handle.outcome

    for counts in ((2, 1), (1, 2)):
        error, ending = await attempt(*counts)
        assert isinstance(error, kvflow.InvalidArgumentError) and "'state' is left out" in str(error)
        assert ending == "failed" and all(rank.untouched() for rank in dst)
    with pytest.raises(kvflow.InvalidArgumentError, match="block -1"):
        dst[1].cache.select([-1])
    assert (await attempt(2, 2))[1] == "done"
    assert all(rank.holds() for rank in dst)


async def test_a_layer_in_two_groups_waits_for_both(lab):
    prefill, decode = (await lab.near("prefill")).engine, (await lab.near("decode")).engine
    (attention, state), dst = [rank.compute() for rank in hybrid(prefill)], hybrid(decode)
    slot = decode.reserve([rank.select() for rank in dst])
    await prefill.deliver([attention.select(), state.cache.select([])], slot.ticket)
    await slot.layer(0)
    with pytest.raises(kvflow.DeadlineError):
        await slot.layer(2, timeout=0.02)
    await prefill.deliver([attention.select(layers=[]), state.select()], slot.ticket)
    await slot.layer(2)
    assert await slot == "done" and all(rank.holds() for rank in dst)


async def test_a_stage_need_not_deliver_a_group_that_it_has_no_layer_of(lab):
    decode = (await lab.near("decode")).engine
    dst = hybrid(decode)
    slot = decode.reserve([rank.select() for rank in dst])
    for rank in dst:
        stage = (await lab.near("stage")).engine
        await stage.deliver(
            Rank(stage, rank.cache.name, rank.spec, rank.layers).compute().select(), slot.ticket
        )
    assert await slot == "done" and all(rank.holds() for rank in dst)
