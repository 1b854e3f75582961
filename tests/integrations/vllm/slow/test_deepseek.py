"""Real vLLM as DeepSeek is served: MLA, data parallelism, asynchronous scheduling and MTP, all at once."""

import asyncio
import json
import random
import shlex
from types import SimpleNamespace

import aiohttp
import openai
import pytest

from ..clients import check_handoff, counting, fresh, idle, lost, receipt, tokens, until
from . import deepseek
from .gpu_runner import PROBE, in_workers, interpreted_stack
from .ranks import TWO_RANKS, counting_by_rank, on_rank, receipt_from

pytestmark = pytest.mark.timeout(1800)

ARGUMENTS = [
    *PROBE,
    *TWO_RANKS,
    *shlex.split("--async-scheduling --max-model-len 256"),
    *("--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 2})),
]
BLOCK_SIZE = 32
PREFILL = shlex.split("--tensor-parallel-size 2 --max-num-batched-tokens 48 --num-gpu-blocks-override 64")
DECODE = shlex.split("--distributed-executor-backend uni --num-gpu-blocks-override 20")
OUTPUT_TOKENS = 20
ACCEPTED = "spec_decode_num_accepted_tokens_total"


def prompt_of(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(2, deepseek.VOCABULARY_SIZE), k=length)


PROMPT = prompt_of(70)


async def measured(server, prompt, salt=None, **fields):
    """Its tokens, and the growth of the server's metrics."""
    async with counting(server) as grown:
        found = await tokens(server, prompt, salt, max_tokens=OUTPUT_TOKENS, **fields)
    return found, grown


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    model = deepseek.DeepSeek(folder / "model")
    with interpreted_stack(folder) as stack:
        options = {"store": True, "registry": stack.store("256MiB"), "ttl": 600}
        prefill = stack.vllm("prefill", "kv_both", model.path, *ARGUMENTS, *PREFILL, **options)
        decode = stack.vllm("decode", "kv_both", model.path, *ARGUMENTS, *DECODE, **options)
        proxy = stack.proxy(prefill, decode)
        yield SimpleNamespace(stack=stack, model=model, proxy=proxy, prefill=prefill, decode=decode)


@pytest.fixture(autouse=True)
async def no_block_is_held_afterwards(served):
    yield
    await idle(served.prefill, served.decode)


async def test_every_feature_is_in_force(served):
    for server, tensor_parallel_size in [(served.prefill, 2), (served.decode, 1)]:
        assert await in_workers(server, "features") == {
            "steps_in_flight": 2,
            "block_shapes": [[BLOCK_SIZE, deepseek.LATENT_SIZE + deepseek.ROPE_SIZE]] * 3,
            "tensor_parallel_size": tensor_parallel_size,
            "ranks_in_lockstep": 2,
        }


@pytest.mark.parametrize("swapped", [False, True], ids=["tp-2-to-1", "tp-1-to-2"])
async def test_a_handoff_gives_the_tokens_of_one_server_and_of_transformers(served, swapped):
    pair = (served.decode, served.prefill) if swapped else (served.prefill, served.decode)
    proxy = served.stack.proxy(*pair) if swapped else served.proxy
    prompts = [prompt_of(length) for length in (2, 31, 32, 33, 34, 65, 100)]
    found = await check_handoff(proxy, *pair, prompts, stream=True)
    assert found == [served.model.answer(prompt, len(found[0])) for prompt in prompts]


@pytest.mark.parametrize("rank", [0, 1])
async def test_a_rank_that_the_client_names_serves_on_both_sides(served, rank):
    async with (
        counting_by_rank(served.prefill, "local_compute") as computed,
        counting_by_rank(served.decode, "external_kv_transfer") as loaded,
    ):
        found = await tokens(served.proxy, PROMPT, **on_rank(rank))
    assert found == served.model.answer(PROMPT, len(found))
    assert (computed[rank], loaded[rank]) == (len(PROMPT), len(PROMPT) - 1)
    assert computed[1 - rank] == loaded[1 - rank] == 0


@pytest.mark.parametrize("rank", [0, 1])
async def test_a_rank_loads_from_the_other_rank_of_prefill(served, rank):
    params = await receipt_from(served.prefill, 1 - rank, PROMPT, salt := fresh())
    await until(served.prefill, lambda found: found["kv_cache_usage_perc"])  # So `idle` can see a held block.
    async with counting_by_rank(served.decode, "external_kv_transfer") as loaded:
        found = await tokens(served.decode, PROMPT, salt, params=params, **on_rank(rank))
    assert found == served.model.answer(PROMPT, len(found))
    assert loaded[rank] == len(PROMPT) - 1


async def test_the_proxy_spreads_prompts_over_the_ranks_and_sends_each_back_to_its_own(served):
    # It knows a prompt by 256 bytes of JSON or more.
    prompts = [(prompt_of(100, seed), fresh()) for seed in range(4)]
    proxy, ranks = served.stack.proxy(served.prefill, served.decode), []
    for prompt, salt in prompts:
        async with counting_by_rank(served.prefill, "local_compute") as computed:
            await tokens(proxy, prompt, salt)
        ranks.append(computed.index(len(prompt)))
    assert set(ranks) == {0, 1}

    # In this order, taking turns would miss.
    for (prompt, salt), rank in sorted(zip(prompts, ranks, strict=True), key=lambda each: each[1]):
        async with counting_by_rank(served.prefill, "local_cache_hit") as cached:
            await tokens(proxy, prompt, salt)
        assert cached[rank] == 3 * BLOCK_SIZE

    with pytest.raises(openai.BadRequestError, match="rank"):
        await tokens(proxy, PROMPT, **on_rank(2))


async def test_drafts_are_accepted_as_often_as_on_one_server(served):
    alone, usual = await measured(served.decode, PROMPT)
    async with counting(served.decode) as grown:
        assert await tokens(served.proxy, PROMPT, max_tokens=OUTPUT_TOKENS) == alone
    assert grown["local_compute"] == 1
    assert grown[ACCEPTED] == usual[ACCEPTED] > 0


@pytest.mark.parametrize("layer", [deepseek.DENSE_LAYER, deepseek.EXPERT_LAYER, deepseek.MTP_LAYER])
async def test_a_layer_whose_kv_is_erased_on_the_way_would_be_noticed(served, layer):
    """The control for the other tests."""
    alone, usual = await measured(served.decode, PROMPT)
    params = await receipt(served.prefill, PROMPT, salt := fresh())
    await in_workers(served.prefill, "erase_kv", layer)
    found, grown = await measured(served.decode, PROMPT, salt, params=params)
    if layer == deepseek.MTP_LAYER:
        assert found == alone and grown[ACCEPTED] < usual[ACCEPTED] / 2
    else:
        assert found != alone


async def test_a_store_hit_brings_the_drafts_kv_too(served):
    alone, usual = await measured(served.decode, PROMPT)
    await measured(served.prefill, PROMPT, salt := fresh())
    for rank in (0, 1):
        found, grown = await measured(served.decode, PROMPT, salt, **on_rank(rank))
        assert grown["external_kv_transfer"] == 2 * BLOCK_SIZE
        assert found == alone and grown[ACCEPTED] == usual[ACCEPTED]


async def test_a_stored_block_is_not_loaded_before_another_token_than_its_draft_has_read(served):
    await measured(served.prefill, PROMPT, salt := fresh())
    prompt = [*PROMPT[: 2 * BLOCK_SIZE], 0, *PROMPT[2 * BLOCK_SIZE + 1 :]]
    found, grown = await measured(served.decode, prompt, salt)
    assert grown["external_kv_transfer"] == BLOCK_SIZE
    assert found == served.model.answer(prompt, OUTPUT_TOKENS)


@pytest.mark.parametrize(("length", "saved_blocks"), [(2 * BLOCK_SIZE, 1), (2 * BLOCK_SIZE + 1, 2)])
async def test_a_request_that_stops_with_a_step_in_flight_saves_only_finished_blocks(
    served, length, saved_blocks
):
    prompt = prompt_of(2 * BLOCK_SIZE - 4)
    whole = prompt + served.model.answer(prompt, OUTPUT_TOKENS)
    # Unlike `max_tokens`, a stop token is seen only after the next step has been scheduled.
    body = {"model": "model", "prompt": prompt, "temperature": 0, "stop_token_ids": [whole[length - 1]]}
    async with (
        aiohttp.ClientSession(raise_for_status=True) as session,
        session.post(
            f"{served.proxy.url}/v1/completions", json=body | {"cache_salt": (salt := fresh())}
        ) as reply,
    ):
        assert (await reply.json())["usage"]["total_tokens"] == length
    await idle(served.decode)

    alone, usual = await measured(served.prefill, whole)
    found, grown = await measured(served.prefill, whole, salt)
    assert grown["local_cache_hit"] + grown["external_kv_transfer"] == saved_blocks * BLOCK_SIZE
    assert found == alone and grown[ACCEPTED] == usual[ACCEPTED]


async def test_a_load_that_fails_is_recomputed(served):
    params = await receipt(served.decode, PROMPT, salt := fresh())
    found, _ = await measured(served.prefill, PROMPT, salt, params=lost(params))
    assert found == served.model.answer(PROMPT, OUTPUT_TOKENS)
    assert "could not be loaded" in served.prefill.log.read_text()
    await tokens(served.prefill, PROMPT, salt, params=params)  # Or its blocks are held until they expire.


async def test_requests_that_are_preempted_get_their_own_tokens(served):
    # One rank of decode has room for five requests of three blocks, and not once they have grown to four.
    prompts, salt, count = [prompt_of(70, seed) for seed in range(5)], fresh(), 60
    receipts = [await receipt(served.prefill, prompt, salt) for prompt in prompts]
    async with counting(served.decode) as grown:
        found = await asyncio.gather(
            *(
                tokens(served.decode, prompt, salt, max_tokens=count, params=params, **on_rank(0))
                for prompt, params in zip(prompts, receipts, strict=True)
            )
        )
    assert grown["num_preemptions_total"] and grown["local_compute"] == len(prompts)
    assert found == [served.model.answer(prompt, count) for prompt in prompts]
