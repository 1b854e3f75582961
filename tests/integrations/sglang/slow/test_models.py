"""Real SGLang servers on small random models whose caches are more than plain K and V."""

import asyncio
import contextlib
import functools
import itertools
import random
import socket

import aiohttp
import pytest

from ...differences import post
from ..clients import (
    OUTPUT_TOKENS,
    check_handoff,
    check_same,
    counting,
    generate,
    metrics,
    new_stack,
    request,
    sglang,
    until,
)
from .models import GATED_DELTA, LATENT_PAGE_NBYTES, MLA, PAGE_NBYTES, PLAIN, STATE_NBYTES, WINDOW, Model
from .pairs import CHUNKED, PROMPTS, pair

pytestmark = pytest.mark.timeout(1800)

PROMPT = PROMPTS[-1]  # It has 11 pages, and a window of 40 tokens lies in the last 3.
PREFIX_TOKENS, SALT = 10 * sglang.PAGE_SIZE, "shared"
TWO_RANKS = "--tp-size 2"
FEW_STATES = "--max-mamba-cache-size 32"  # Or they would take half of the free memory.
# With pages, a prefix cache needs states from within a chunk, which the shim does not keep.
NO_PREFIX_CACHE = f"{FEW_STATES} --disable-radix-cache"


@pytest.fixture(autouse=True)
def exact_convolution_state(monkeypatch):
    """In bfloat16, an answer would depend on where the prompt's chunks end."""
    monkeypatch.setenv("SGLANG_MAMBA_CONV_DTYPE", "float32")


async def check_model(served, model, nbytes):
    """Decode's ranks load `nbytes` of cache for PROMPT, and Transformers shows that they use all of it."""
    await check_handoff(*served.all, PROMPTS)
    async with counting(served.decode) as grown:
        check_same(await generate(served.proxy, PROMPT), model.answer(PROMPT, OUTPUT_TOKENS))
    # Each rank also loads the first token's row, of less than 2 KiB.
    assert 0 < grown["kvflow_transfer_bytes handoff_load"] - nbytes < 2 * 2048


@pytest.mark.parametrize(("prefill", "decode"), [(2, 1), (1, 2)])
async def test_each_rank_loads_one_copy_of_a_latent_cache(tmp_path, prefill, decode):
    model = Model(tmp_path / "model", MLA)
    with pair(tmp_path, f"--tp-size {prefill}", f"--tp-size {decode}", model=model.path) as served:
        await check_model(served, model, decode * 4 * 11 * LATENT_PAGE_NBYTES)


async def test_every_data_parallel_attention_rank_hands_over_to_every_other(tmp_path):
    model = Model(tmp_path / "model", MLA)
    sides = [
        f"{TWO_RANKS} --attn-dp-size 2 --enable-dp-lm-head --dist-init-addr 127.0.0.1:{port}"
        for port in itertools.islice(free_runs_of_ports(), 2)
    ]
    with pair(tmp_path, *sides, model=model.path) as served:
        await check_model(served, model, 4 * 11 * LATENT_PAGE_NBYTES)
        for ranks in itertools.product(range(2), repeat=2):
            answers = await hand_over(served, *ranks)
            assert tuple(answer["meta_info"]["dp_rank"] for answer in answers) == ranks
            check_same(answers[1], await generate(served.alone, PROMPT))


def free_runs_of_ports(length=16):
    """Such a server listens on the ports after a given one. These are below those that the kernel gives."""
    for first in range(random.randrange(20000, 30000), 32000, length):
        with contextlib.suppress(OSError):
            for port in range(first, first + length):
                socket.create_server(("127.0.0.1", port)).close()
            yield first


async def hand_over(served, prefill_rank, decode_rank):
    """Both sides' answers, from the chosen ranks."""
    async with aiohttp.request("GET", f"{served.prefill.url}/server_info") as response:
        port = (await response.json())["disaggregation_bootstrap_port"]
    meeting = {
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": port,
        "bootstrap_room": random.getrandbits(62),
        "disagg_prefill_dp_rank": prefill_rank,
    }
    return await asyncio.gather(
        generate(served.prefill, PROMPT, routed_dp_rank=prefill_rank, **meeting),
        generate(served.decode, PROMPT, routed_dp_rank=decode_rank, **meeting),
    )


async def test_only_the_window_of_a_sliding_layer_moves(tmp_path):
    model = Model(tmp_path / "model", WINDOW)
    with pair(tmp_path, "--pp-size 2", TWO_RANKS, model=model.path) as served:
        await check_model(served, model, (2 * 11 + 2 * 3) * PAGE_NBYTES)


@pytest.mark.parametrize(("prefill", "decode"), [(2, 1), (1, 2)])
async def test_recurrent_states_are_joined_and_split(tmp_path, prefill, decode):
    model = Model(tmp_path / "model", GATED_DELTA)
    sides = f"--tp-size {prefill}", f"--tp-size {decode}"
    with pair(tmp_path, *sides, NO_PREFIX_CACHE, model=model.path) as served:
        await check_model(served, model, 2 * 11 * PAGE_NBYTES + 2 * STATE_NBYTES)


async def test_states_of_another_dtype_are_refused(tmp_path):
    """They have the same size, so only the servers' identities tell them apart."""
    model, both = Model(tmp_path / "model", GATED_DELTA), NO_PREFIX_CACHE.split()
    with new_stack(tmp_path) as stack:
        prefill = sglang.prefill(stack, *both, model=model.path, SGLANG_MAMBA_CONV_DTYPE="bfloat16")
        decode = sglang.decode(stack, *both, model=model.path, SGLANG_MAMBA_CONV_DTYPE="float16")
        status, [answer] = await post(sglang.proxy(stack, prefill, decode), "/generate", request(PROMPT))
    assert status == 500 and "state dtypes torch.bfloat16" in answer["message"], answer


def drafting(model, folder):
    return (
        f"--speculative-algorithm EAGLE --speculative-draft-model-path {model.save_draft(folder)} "
        "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
    )


async def check_same_acceptance(server, reference, salt=None):
    """A draft with wrong KV changes no token of the answer. It is only accepted less often."""
    answers = [await generate(each, PROMPT, salt, max_tokens=32) for each in (server, reference)]
    check_same(*answers)
    # How many chains had 0, 1, 2 and all 3 of their tokens accepted.
    found, expected = (answer["meta_info"]["spec_correct_drafts_histogram"] for answer in answers)
    assert found == expected and expected[3] > 0


async def test_a_draft_is_accepted_as_often_as_on_one_server(tmp_path):
    model = Model(tmp_path / "model", PLAIN)
    both = f"{drafting(model, tmp_path / 'draft')} {CHUNKED}"
    with pair(tmp_path, TWO_RANKS, "", both, model=model.path) as served:
        await check_model(served, model, (4 + 4) * 11 * PAGE_NBYTES)
        await check_same_acceptance(served.proxy, served.alone)


async def has_saved(server, nbytes):
    return (await metrics(server))["kvflow_transfer_bytes store_save"] >= nbytes


@contextlib.asynccontextmanager
async def sharing(logs, model, saving, loading, prefix, nbytes):
    """Gives two servers with these arguments, once the first has saved `nbytes` for `prefix`."""
    with new_stack(logs) as stack:
        hicache = sglang.hicache(stack.store("256MiB"))
        saver = sglang.serve(stack, "saver", *hicache, *saving.split(), model=model.path)
        loader = sglang.serve(stack, "loader", *hicache, *loading.split(), model=model.path)
        stack.wait(saver, "/ready")
        stack.wait(loader, "/ready")
        await generate(saver, prefix, SALT, max_tokens=1)
        await until(functools.partial(has_saved, saver, nbytes))
        yield saver, loader


STATES_BY_TOKEN = f"{TWO_RANKS} {FEW_STATES} --page-size 1"
RECURRENT_NBYTES = 2 * 10 * PAGE_NBYTES + 2 * STATE_NBYTES
# A model, the two servers' arguments, and the bytes that one saves and the other loads for 10 pages.
PREFIXES = {
    "latent": (MLA, TWO_RANKS, "", 4 * 10 * LATENT_PAGE_NBYTES, 4 * 10 * LATENT_PAGE_NBYTES),
    "window": (WINDOW, "", TWO_RANKS, 4 * 10 * PAGE_NBYTES, (2 * 10 + 2 * 3) * PAGE_NBYTES),
    "recurrent": (GATED_DELTA, STATES_BY_TOKEN, STATES_BY_TOKEN, RECURRENT_NBYTES, RECURRENT_NBYTES),
}


@pytest.mark.parametrize("name", PREFIXES)
async def test_a_second_server_loads_a_prefix_from_the_store(tmp_path, name):
    config, saving, loading, saved_nbytes, loaded_nbytes = PREFIXES[name]
    model, prefix = Model(tmp_path / "model", config), PROMPT[:PREFIX_TOKENS]
    async with (
        sharing(tmp_path, model, saving, loading, prefix, saved_nbytes) as (_, loader),
        counting(loader) as grown,
    ):
        check_same(await generate(loader, PROMPT, SALT), model.answer(PROMPT, OUTPUT_TOKENS))
    assert grown["realtime_tokens prefill_cache"] == PREFIX_TOKENS
    assert grown["kvflow_transfer_bytes store_load"] == loaded_nbytes
    assert grown["kvflow_store_hit_tokens"] == PREFIX_TOKENS * (2 if TWO_RANKS in loading else 1)


async def test_a_second_server_loads_a_drafts_prefix_too(tmp_path):
    model, nbytes = Model(tmp_path / "model", PLAIN), (4 + 4) * 10 * PAGE_NBYTES
    both = drafting(model, tmp_path / "draft")
    prefix = PROMPT[: PREFIX_TOKENS + 1]  # A draft's KV at a position is that of the next token.
    async with (
        sharing(tmp_path, model, both, f"{both} {TWO_RANKS}", prefix, nbytes) as (saver, loader),
        counting(loader) as grown,
    ):
        await check_same_acceptance(loader, saver, SALT)
    assert grown["realtime_tokens prefill_cache"] == PREFIX_TOKENS
    assert grown["kvflow_transfer_bytes store_load"] == nbytes


async def test_an_adapter_that_is_trained_again_at_its_path_shares_no_prefix(tmp_path):
    model, found = Model(tmp_path / "model", PLAIN), []
    with new_stack(tmp_path) as stack:
        arguments = [*sglang.hicache(stack.store("256MiB")), "--lora-backend", "torch_native"]
        for number, seed in enumerate((1, 1, 2)):
            adapter = f"tuned={model.save_adapter(tmp_path / 'adapter', seed)}"
            server = sglang.serve(stack, f"{number}", *arguments, "--lora-paths", adapter, model=model.path)
            stack.wait(server, "/ready")
            async with counting(server) as grown:
                answer = await generate(server, PROMPT, SALT, lora_path="tuned")
            found.append((grown["realtime_tokens prefill_cache"], answer["output_ids"]))
            if not number:
                await until(functools.partial(has_saved, server, 4 * 10 * PAGE_NBYTES))
    assert [cached for cached, _ in found] == [0, PREFIX_TOKENS, 0]
    assert found[0][1] == found[1][1] != found[2][1]


async def test_a_server_with_head_major_pages_finds_none_of_anothers(tmp_path):
    """Its host pool has the same class, layout and sizes."""
    model = Model(tmp_path / "model", PLAIN)
    with new_stack(tmp_path) as stack:
        hicache = sglang.hicache(stack.store("256MiB"))
        saver = sglang.serve(stack, "saver", *hicache, model=model.path)
        loader = sglang.serve(stack, "loader", *hicache, model=model.path, SGLANG_USE_HND_KVCACHE="1")
        stack.wait(saver, "/ready")
        stack.wait(loader, "/ready")
        await generate(saver, PROMPT, SALT)
        await until(functools.partial(has_saved, saver, 4 * 10 * PAGE_NBYTES))
        async with counting(loader) as grown:
            check_same(await generate(loader, PROMPT, SALT), model.answer(PROMPT, OUTPUT_TOKENS))
    assert grown["kvflow_store_queried_tokens"] > 0 == grown["kvflow_store_hit_tokens"]
