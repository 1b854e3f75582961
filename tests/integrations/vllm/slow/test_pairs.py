"""Pairs of real vLLM servers whose caches differ, or have several groups."""

import asyncio
import os

import pytest

from .. import older
from ..clients import (
    GPT2,
    check_handoff,
    counting,
    fresh,
    idle,
    lost,
    new_stack,
    random_model,
    receipt,
    shelves,
    tokens,
)

pytestmark = pytest.mark.timeout(1800)

TEXTS = [shelves(count, first) for count, first in [(1, 2), (5, 3), (9, 7), (16, 11)]]
# With a window of 40, the last token of 71 or 103 moves it by a block of 32.
TOKENS = [list(range(length, 2 * length)) for length in (2, 32, 33, 34, 65, 71, 103, 150)]


@pytest.fixture
def stack(tmp_path):
    with new_stack(tmp_path) as made:
        yield made


@pytest.mark.parametrize(
    ("ones", "others"),
    [
        pytest.param("", "--tensor-parallel-size 2 --block-size 64", id="tp-and-block-size"),
        pytest.param(
            "--attention-backend CPU_ATTN",
            "--attention-backend CPU_ATTN --tensor-parallel-size 2",
            id="tp-packed",
        ),
        pytest.param("", "--pipeline-parallel-size 2", id="pp"),
    ],
)
async def test_unequal_servers_hand_over_both_ways(stack, ones, others):
    one, other = (
        stack.vllm("one", "kv_both", GPT2, *ones.split()),
        stack.vllm("other", "kv_both", GPT2, *others.split()),
    )
    for prefill, decode in [(one, other), (other, one)]:
        await check_handoff(stack.proxy(prefill, decode), prefill, decode, TEXTS)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("llama", {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 40}),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2, "conv_dim": 128, "block_dim": 128}),
    ],
    ids=["window", "state"],
)
async def test_a_hybrid_model_hands_over_every_group(stack, tmp_path, kind, fields):
    model = random_model(tmp_path / "model", kind, **fields)
    prefill, decode = stack.vllm("prefill", "kv_producer", model), stack.vllm("decode", "kv_consumer", model)
    proxy = stack.proxy(prefill, decode)
    alone = await check_handoff(proxy, prefill, decode, TOKENS)

    # What was loaded serves later requests from the prefix cache, and a local hit shortens a load.
    salt = fresh()
    for server, prompt in [(proxy, TOKENS[-1][:97]), (decode, TOKENS[-1][:110]), (proxy, TOKENS[-1])]:
        async with counting(decode) as grown:
            found = await tokens(server, prompt, salt)
        assert found == await tokens(decode, prompt)
    assert grown["local_cache_hit"] and grown["external_kv_transfer"]

    params = await receipt(prefill, TOKENS[-1], salt := fresh())
    assert len(params["kvflow_block_sizes"]) == 2
    assert await tokens(decode, TOKENS[-1], salt, params=lost(params)) == alone[-1]


async def test_requests_that_queue_and_are_preempted_get_their_own_tokens(stack):
    prefill = stack.vllm("prefill", "kv_producer", GPT2, "--max-num-batched-tokens", "48")
    decode = stack.vllm(
        "decode", "kv_consumer", GPT2, "--max-model-len", "256", "--num-gpu-blocks-override", "10"
    )
    proxy, prompts = stack.proxy(prefill, decode), [shelves(6, first) for first in range(1, 7)]
    async with counting(decode) as grown:
        served = await asyncio.gather(*(tokens(proxy, prompt, max_tokens=90) for prompt in prompts))
    assert grown["num_preemptions_total"] and "could not be loaded" not in decode.log.read_text()
    await idle(prefill)
    assert served == await asyncio.gather(*(tokens(prefill, prompt, max_tokens=90) for prompt in prompts))


@pytest.mark.parametrize("version", older.VERSIONS)
async def test_an_older_vllm_hands_over_recomputes_and_shares_a_store(stack, monkeypatch, version):
    monkeypatch.setenv("PYTHONPATH", older.python_path(version), prepend=os.pathsep)
    options = {"store": True, "registry": stack.store("256MiB")}
    prefill = stack.vllm("prefill", "kv_producer", GPT2, **options)
    decode = stack.vllm("decode", "kv_consumer", GPT2, **options)
    alone = await check_handoff(stack.proxy(prefill, decode), prefill, decode, TEXTS)
    assert f"version {version}" in decode.log.read_text()

    await tokens(prefill, TEXTS[-1], salt := fresh())
    await idle(prefill)
    async with counting(decode) as grown:
        assert await tokens(decode, TEXTS[-1], salt) == alone[-1]
    assert grown["local_compute"] <= 32

    params = await receipt(prefill, TEXTS[-1], salt := fresh())
    async with counting(decode) as grown:
        assert await tokens(decode, TEXTS[-1], salt, params=lost(params)) == alone[-1]
    assert grown["local_compute"] > 32 and "could not be loaded" in decode.log.read_text()
