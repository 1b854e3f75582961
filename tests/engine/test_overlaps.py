"""No call writes a byte twice, or writes one that it reads. It is refused before any byte moves."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import any_transport, noise

import kvflow
from kvflow import InvalidArgumentError

pytestmark = any_transport


@pytest.fixture
async def engines(lab):
    return (await lab.near("prefill")).engine, (await lab.near("decode")).engine


def refused():
    return pytest.raises(InvalidArgumentError, match="overlap")


def rows(seed, count=2):
    return list(noise(seed, count * 4 * 8).reshape(count, 4, 8))


# Two layers of four blocks of eight bytes, in one buffer.
TANGLED = {
    "blocks": lambda raw: [as_strided(raw, (4, 8), (4, 1)), raw[32:].reshape(4, 8)],
    "layers, a block apart": lambda raw: [raw[:32].reshape(4, 8), raw[24:56].reshape(4, 8)],
    "layers, by one byte": lambda raw: [raw.reshape(4, 16)[:, :8], raw.reshape(4, 16)[:, 7:15]],
    "a layer and its reverse": lambda raw: [raw[:32].reshape(4, 8), raw[:32].reshape(4, 8)[::-1]],
    "a layer and its transpose": lambda raw: [raw[:32].reshape(4, 8), raw[:32].reshape(8, 4).T],
    "one tensor twice": lambda raw: [raw[:32].reshape(4, 8)] * 2,
}
APART = {
    "layers within each block": lambda raw: [raw.reshape(4, 16)[:, :8], raw.reshape(4, 16)[:, 8:]],
    "alternate bytes": lambda raw: [raw[::2].reshape(4, 8), raw[::-2].reshape(4, 8)],
    "blocks innermost": lambda raw: list(raw.reshape(8, 2, 4).transpose(1, 2, 0)),
}


async def fill(call, prefill, decode, layers, dst):
    """Have `call` write all of `layers` to `dst`, which is decode's."""
    blocks = range(dst.num_blocks)
    src = (decode if call == "copy" else prefill).register_cache("src", layers, access="r")
    if call == "copy":
        await decode.copy_blocks(src, dst, blocks, blocks)
    elif call == "pull":
        await decode.pull_blocks(await (await decode.link(prefill.address)).cache("src"), dst, blocks, blocks)
    elif call == "push":
        await prefill.push_blocks(
            src, await (await prefill.link(decode.address)).cache("dst"), blocks, blocks
        )
    elif call == "fetch":
        await decode.fetch(prefill.offer(src.select(blocks)).ticket, dst.select(blocks))
    elif call == "deliver":
        slot = decode.reserve(dst.select(blocks))
        for key in src.layers:
            await prefill.deliver(src.select(blocks, layers=[key]), slot.ticket)
    else:
        keys = list(map(str, blocks))
        async with (
            kvflow.Store(prefill, namespace="model", capacity="1MiB") as theirs,
            kvflow.Store(decode, namespace="model") as ours,
        ):
            await theirs.put_blocks(keys, src, blocks)
            assert all(await ours.get_blocks(keys, dst, blocks))


every_call = pytest.mark.parametrize("call", ["copy", "pull", "push", "fetch", "deliver", "get"])


@every_call
@pytest.mark.parametrize("case", TANGLED)
async def test_a_cache_that_overlaps_itself_is_no_destination(engines, call, case):
    raw = np.zeros(64, np.uint8)
    with refused():
        await fill(call, *engines, rows(1), engines[1].register_cache("dst", TANGLED[case](raw), access="rw"))
    assert not raw.any()


@every_call
@pytest.mark.parametrize("case", APART)
async def test_layers_may_interleave(engines, call, case):
    layers = APART[case](np.zeros(64, np.uint8))
    await fill(call, *engines, rows(1), engines[1].register_cache("dst", layers, access="rw"))
    assert np.array_equal(layers, rows(1))


@every_call
async def test_layers_may_share_a_tensor_if_their_sources_do(engines, call):
    layers = [np.zeros((4, 8), np.uint8)] * 2
    await fill(call, *engines, rows(1, 1) * 2, engines[1].register_cache("dst", layers, access="rw"))
    assert np.array_equal(layers, rows(1, 1) * 2)


async def test_a_cache_that_overlaps_itself_may_be_a_source(engines):
    tangled, layers = TANGLED["blocks"](noise(1, 64).copy()), np.zeros((2, 4, 8), np.uint8)
    await fill("fetch", *engines, tangled, engines[1].register_cache("dst", list(layers)))
    assert np.array_equal(layers, tangled)


async def test_one_tensor_cannot_take_two_stages_layers_or_both_k_and_v(engines):
    (prefill, decode), shared = engines, np.zeros((4, 8), np.uint8)
    stages = [prefill.register_cache(f"stage {key}", {key: layer}) for key, layer in enumerate(rows(1))]
    with refused():
        tickets = [prefill.offer(stage.select([0])).ticket for stage in stages]
        await decode.fetch(tickets, decode.register_cache("layers", [shared] * 2).select([0]))
    stacked = decode.register_cache("stacked", [np.stack(rows(1))], axes="kv block dim")
    with refused():
        await decode.copy_blocks(stacked, decode.register_cache("kv", [(shared, shared)]), [0], [0])
    assert not shared.any()


async def test_a_copy_within_a_cache_sees_through_layers_that_share_a_tensor(engines):
    [engine, _], [shared, other] = engines, [layer.copy() for layer in rows(1)]
    cache = engine.register_cache("kv", [shared, shared, other])
    with refused():
        await engine.copy_blocks(cache, cache, [0, 1], [1, 2], src_layers=[0], dst_layers=[1])
    await engine.copy_blocks(cache, cache, range(4), range(4), src_layers=[1], dst_layers=[2])
    assert np.array_equal([shared, other], rows(1)[:1] * 2)


class Hybrid:
    """Two caches in one pool. The second's block 0 is the first's block `shift`."""

    def __init__(self, engine, pool, shift=0):
        self.attention = engine.register_cache("attention", [pool], axes="block token")
        self.state = engine.register_cache("state", [pool[shift:, 2:6]])

    def select(self, attention, state, tokens=None):
        return [self.attention.select([attention], tokens=tokens), self.state.select([state])]


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("call", ["fetch", "deliver"])
async def test_caches_in_one_pool_need_different_bytes(engines, call, shift):
    (prefill, decode), [computed], pool = engines, rows(1, 1), np.zeros((4, 8), np.uint8)
    theirs, ours = Hybrid(prefill, computed), Hybrid(decode, pool, shift)

    async def hand_off(into):
        if call == "fetch":
            return await decode.fetch(prefill.offer(theirs.select(0, 1)).ticket, into)
        await prefill.deliver(theirs.select(0, 1), decode.reserve(into).ticket)

    with refused():
        await hand_off(ours.select(2, 2 - shift))
    assert not pool.any()
    await hand_off(ours.select(0, 1 - shift))
    await hand_off(ours.select(2, 2 - shift, tokens=range(2)))
    expected = np.zeros_like(pool)
    expected[0], expected[1:3, 2:6], expected[2, :2] = computed[0], computed[1, 2:6], computed[0, :2]
    assert np.array_equal(pool, expected)


async def test_an_own_ticket_cannot_write_through_one_cache_what_it_reads_through_another(engines):
    [engine, _], pool = engines, rows(1, 1)[0].copy()
    hybrid = Hybrid(engine, pool)
    with refused():
        await engine.fetch(engine.offer(hybrid.select(0, 1)).ticket, hybrid.select(1, 2))
    with refused():
        await engine.deliver(hybrid.select(0, 1), engine.reserve(hybrid.select(1, 2)).ticket)
    assert np.array_equal(pool, rows(1, 1)[0])


@pytest.mark.parametrize("call", ["pull", "push", "fetch", "deliver"])
async def test_two_engines_of_one_process_cannot_copy_blocks_over_themselves(engines, call):
    pool = noise(1, 40).reshape(5, 8).copy()
    with refused():
        await fill(call, *engines, [pool[:4]], engines[1].register_cache("dst", [pool[1:]], access="rw"))
    assert np.array_equal(pool.ravel(), noise(1, 40))


async def test_two_engines_of_one_process_cannot_copy_spans_over_themselves(engines):
    raw = bytearray(b"abcdef")
    _, ours = (engine.register_region("raw", raw, access="rw") for engine in engines)
    theirs = await (await engines[1].link(engines[0].address)).region("raw")
    with refused():
        await engines[1].read(theirs, ours, [(0, 1, 3)])
    await engines[1].write(ours, theirs, [(0, 3, 3)])
    assert raw == b"abcabc"


async def test_one_delivery_cannot_fill_two_reservations_of_one_block(engines):
    (prefill, decode), pool = engines, np.zeros((4, 8), np.uint8)
    src = prefill.register_cache("kv", rows(1, 1), axes="block token").select([0, 1])
    dst = decode.register_cache("kv", [pool], axes="block token")

    def deliver(*blocks):
        halves = (dst.select([block], tokens=range(8 * at, 8 * at + 8)) for at, block in enumerate(blocks))
        return prefill.deliver(src, [decode.reserve(half).ticket for half in halves])

    with refused():
        await deliver(3, 3)
    assert not pool.any()
    await deliver(0, 1)
    assert np.array_equal(pool[:2], rows(1, 1)[0][:2])


async def test_a_batch_cannot_load_into_buffers_that_overlap(engines):
    raw, keys = np.zeros(8, np.uint8), ["a", "b"]
    async with kvflow.Store(engines[0], capacity="1MiB") as store:
        await store.batch_put(keys, [b"abcd", b"efgh"])
        for into in (
            [raw[:4]] * 2,
            [raw[3:7], raw[:4]],
            [raw[::2], raw[4:]],
            [raw[:4], raw[6:2:-1]],
            [[raw[:2], raw[1:3]], raw[4:]],
            [as_strided(raw, (2, 2), (1, 1)), raw[4:]],
        ):
            with refused():
                await store.batch_get(keys, into)
        assert not raw.any()
        assert await store.batch_get(keys, [raw[::2], raw[1::2]]) == [True, True]
    assert raw.tobytes() == b"aebfcgdh"
