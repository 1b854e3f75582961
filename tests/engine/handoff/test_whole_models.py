"""A list of layers is a whole model, and a pipeline stage or a draft says which layers and heads it has."""

import asyncio

import numpy as np
import pytest
from support import Rank, Spec, any_transport

import kvflow

pytestmark = any_transport
both_calls = pytest.mark.parametrize("call", ["fetch", "deliver"])


@pytest.fixture
async def engines(lab):
    return (await lab.near("prefill")).engine, (await lab.near("decode")).engine


def register(engine, name, layers, filled):
    """A number of layers makes a list, and a range of them a dict."""
    keys = range(layers) if isinstance(layers, int) else layers
    tensors = {key: np.full((2, 8), filled * (1 + key), np.uint8) for key in keys}
    cache = engine.register_cache(name, tensors if keys is layers else list(tensors.values()))
    return cache.select([0, 1]), tensors


async def hand_off(call, prefill, decode, sources, into):
    if call == "fetch":
        return await decode.fetch([prefill.offer(source).ticket for source in sources], into)
    slot = decode.reserve(into)
    for source in sources:
        await prefill.deliver(source, slot.ticket)
    await slot


@both_calls
@pytest.mark.parametrize(
    ("stages", "wanted"),
    [
        ([8], 4),
        ([4], 8),
        ([range(8)], 4),
        ([4], range(8)),
        ([range(4, 8), range(4)], 4),
        ([4, range(4, 8)], 8),
    ],
    ids=str,
)
async def test_a_list_meets_no_other_number_of_layers(engines, call, stages, wanted):
    sources = [register(engines[0], str(stage), stage, True)[0] for stage in stages]
    into, tensors = register(engines[1], "kv", wanted, False)
    with pytest.raises(kvflow.InvalidArgumentError, match=r"its model has 4 layers.*stage names its layers"):
        await hand_off(call, *engines, sources, into)
    assert not np.any(list(tensors.values()))


@both_calls
@pytest.mark.parametrize(
    ("stages", "wanted"),
    [([8], 8), ([8], range(4, 8)), ([range(4), range(4, 8)], 8), ([range(8)], range(4))],
    ids=str,
)
async def test_a_stage_that_names_its_layers_meets_a_whole_model(engines, call, stages, wanted):
    sources = [register(engines[0], str(stage), stage, True)[0] for stage in stages]
    into, tensors = register(engines[1], "kv", wanted, False)
    await hand_off(call, *engines, sources, into)
    assert all((tensor == 1 + key).all() for key, tensor in tensors.items())


async def test_only_a_stage_may_lack_one_of_the_caches(engines):
    prefill, decode = engines
    ticket = prefill.offer(
        [register(prefill, "kv", 2, True)[0], register(prefill, "draft", range(2, 3), True)[0]]
    ).ticket
    whole, _ = register(decode, "kv", 2, False)
    with pytest.raises(kvflow.InvalidArgumentError, match="'draft' is left out"):
        await decode.fetch(ticket, whole, reader=(0, 2))
    await decode.unregister(whole.cache)
    stage, tensors = register(decode, "kv", range(1), False)
    await decode.fetch(ticket, stage, reader=(1, 2))
    assert tensors[0].all()


@both_calls
@pytest.mark.parametrize(("src_size", "dst_size"), [(2, 2), (4, 4), (2, 1), (2, 8), (8, 2)])
async def test_a_draft_has_heads_of_its_own(lab, call, src_size, dst_size):
    async def workers(size):
        """Each has the model's one head, and its share of the draft's four."""
        made = []
        for rank in range(size):
            engine = (await lab.near(f"rank {rank}")).engine
            model = Rank(engine, "model", Spec(tp=size, heads=1), (0, 1), rank)
            made.append((engine, [model, Rank(engine, "draft", Spec(tp=size, heads=4), (2,), rank)]))
        return made

    def selections(caches):
        return [cache.select() for cache in caches]

    prefill, decode = await workers(src_size), await workers(dst_size)
    for _, caches in prefill:
        for cache in caches:
            cache.compute()
    issue, issuers, callers = ("offer", prefill, decode) if call == "fetch" else ("reserve", decode, prefill)
    handles = [getattr(engine, issue)(selections(caches)) for engine, caches in issuers]
    tickets = [handle.ticket for handle in handles]
    for engine, caches in callers:
        ours = selections(caches)
        await (engine.fetch(tickets, ours) if call == "fetch" else engine.deliver(ours, tickets))
    assert set(await asyncio.gather(*handles)) == {"done"}
    assert all(cache.holds() for _, caches in decode for cache in caches)
