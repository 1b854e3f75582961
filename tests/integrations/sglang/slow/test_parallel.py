"""Real SGLang servers that split a model in different ways, and its own back ends on the drop-in layers."""

import asyncio

import aiohttp
import pytest

from ...vllm.clients import fresh, stack
from ..clients import check_handoff, generate, metrics, until
from .models import PLAIN, Model
from .pairs import PROMPTS, pair

pytestmark = pytest.mark.timeout(1800)

DROP_IN = {"SGLANG_PLUGINS": "drop_in,plain_cpu"}
KEY = "for-pausing"


async def test_three_ranks_hand_over_to_one_less_what_it_has_cached(tmp_path):
    with pair(tmp_path, "--tp-size 3", "--disaggregation-decode-enable-radix-cache") as served:
        await check_handoff(*served.all, PROMPTS)
        salt, moved = fresh(), []
        for prompt in PROMPTS[2][:100], PROMPTS[2]:
            grown = await check_handoff(*served.all, [prompt], salt=salt)
            moved.append(grown["kvflow_transfer_bytes handoff_load"])
        assert moved[1] / moved[0] == pytest.approx(5 / 7, abs=0.01)  # Of 11 pages, it had 6.


@pytest.mark.parametrize(
    ("prefill", "decode"), [("--pp-size 2", "--tp-size 2"), ("", "--pp-size 2")], ids=["2x1-to-1x2", "1-to-2"]
)
async def test_pipelines(tmp_path, prefill, decode):
    """SGLang's Llama cannot be split into stages if its embeddings are tied, as SmolLM2's are."""
    with pair(tmp_path, prefill, decode, model=Model(tmp_path / "model", PLAIN).path) as served:
        await check_handoff(*served.all, PROMPTS)


async def test_decode_finds_a_rank_that_the_request_does_not_name(tmp_path):
    """The proxy names no rank for a batch, and here the room does not decide it."""
    with pair(tmp_path, "--dp-size 2 --load-balance-method round_robin", f"--admin-api-key {KEY}") as served:
        await check_handoff(*served.all, PROMPTS)
        for answer, prompt in zip(await batch(served.proxy), PROMPTS, strict=True):
            assert answer["output_ids"] == (await generate(served.alone, prompt))["output_ids"]

        # A pause that retracts has prefill compute the request again, in the same room.
        before = await metrics(served.decode)
        running = asyncio.create_task(generate(served.proxy, PROMPTS[1], max_tokens=64))

        async def decoding():
            return (await metrics(served.decode) - before)["realtime_tokens decode"] > 2

        await until(decoding)
        await tell(served.decode, "/pause_generation", mode="retract")
        await tell(served.decode, "/continue_generation")
        answer = await running
        assert (await metrics(served.decode) - before)["kvflow_transfers handoff_load"] == 2
        expected = await generate(served.alone, PROMPTS[1], max_tokens=64)
        assert answer["output_ids"] == expected["output_ids"]


async def tell(server, route, **body):
    headers = {"Authorization": f"Bearer {KEY}"}
    async with aiohttp.request(
        "POST", server.url + route, json=body, headers=headers, raise_for_status=True
    ) as response:
        return await response.json()


async def batch(server):
    sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
    return await tell(server, "/generate", input_ids=PROMPTS, sampling_params=sampling)


async def test_the_mooncake_back_end_on_the_layer(tmp_path):
    with pair(tmp_path, "--tp-size 3", backend="mooncake", **DROP_IN) as served:
        await check_handoff(*served.all, PROMPTS)


async def test_the_ascend_back_end_on_the_layer(tmp_path):
    with stack.Stack(tmp_path) as ports:
        store = {"ASCEND_MF_STORE_URL": f"tcp://127.0.0.1:{ports.free_port()}"}
        with pair(tmp_path, backend="ascend", **DROP_IN, **store) as served:
            await check_handoff(*served.all, PROMPTS)
