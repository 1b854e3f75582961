"""Real SGLang servers on small random models whose caches are more than plain K and V."""

import asyncio
import contextlib
import itertools
import random
import socket

import aiohttp
import pytest

from ...vllm.clients import fresh
from ..clients import (
    OUTPUT_TOKENS,
    check_handoff,
    check_same,
    counting,
    generate,
    metrics,
    new_stack,
    sglang,
    until,
)
from .models import GATED_DELTA, LATENT_PAGE_NBYTES, MLA, PAGE_NBYTES, PLAIN, STATE_NBYTES, WINDOW, Model
from .pairs import CHUNKED, PROMPTS, pair

pytestmark = pytest.mark.timeout(1800)

PROMPT = PROMPTS[-1]  # It has 11 pages, and a window of 40 tokens lies in the last 3.
TWO_RANKS = "--tp-size 2"
FEW_STATES = "--max-mamba-cache-size 32"  # Or they would take half of the free memory.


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


def free_runs_of_ports(length=8):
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
    # With pages, a prefix cache needs states from within a chunk, which the shim does not keep.
    both = f"{FEW_STATES} --disable-radix-cache"
    with pair(tmp_path, f"--tp-size {prefill}", f"--tp-size {decode}", both, model=model.path) as served:
        await check_model(served, model, 2 * 11 * PAGE_NBYTES + 2 * STATE_NBYTES)


async def test_a_draft_is_accepted_as_often_as_on_one_server(tmp_path):
    model = Model(tmp_path / "model", PLAIN)
    draft = model.save_draft(tmp_path / "draft")
    both = (
        f"--speculative-algorithm EAGLE --speculative-draft-model-path {draft} "
        f"--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4 {CHUNKED}"
    )
    with pair(tmp_path, TWO_RANKS, "", both, model=model.path) as served:
        await check_model(served, model, (4 + 4) * 11 * PAGE_NBYTES)
        answers = [await generate(server, PROMPT, max_tokens=32) for server in (served.proxy, served.alone)]
        check_same(*answers)
        # How many chains had 0, 1, 2 and all 3 of their tokens accepted.
        handed_over, alone = (answer["meta_info"]["spec_correct_drafts_histogram"] for answer in answers)
        assert handed_over == alone and alone[3] > 0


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
    model, prefix, salt = Model(tmp_path / "model", config), PROMPT[: 10 * sglang.PAGE_SIZE], fresh()
    with new_stack(tmp_path) as stack:
        hicache = sglang.hicache(stack.store("256MiB"))
        saver = sglang.serve(stack, "saver", *hicache, *saving.split(), model=model.path)
        loader = sglang.serve(stack, "loader", *hicache, *loading.split(), model=model.path)
        stack.wait(saver, "/ready")
        stack.wait(loader, "/ready")

        async def saved():
            return (await metrics(saver))["kvflow_transfer_bytes store_save"] >= saved_nbytes

        await generate(saver, prefix, salt, max_tokens=1)
        await until(saved)
        async with counting(loader) as grown:
            check_same(await generate(loader, PROMPT, salt), model.answer(PROMPT, OUTPUT_TOKENS))
        assert grown["realtime_tokens prefill_cache"] == len(prefix)
        assert grown["kvflow_transfer_bytes store_load"] == loaded_nbytes
