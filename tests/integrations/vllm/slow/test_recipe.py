"""Real vLLM with the connector's settings from vllm-ascend's recipes, and a decode that dies on a prefill."""

import asyncio
import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvflow.proxy import Proxy

from ..clients import (
    answer,
    counting,
    declared_plugins,
    fresh,
    idle,
    new_stack,
    random_model,
    receipt,
    stack,
    tokens,
)

pytestmark = pytest.mark.timeout(1200)

PROMPT, OTHER = list(range(100, 160)), list(range(300, 360))
RECIPE = {
    "kv_connector": "KVFlowConnector",
    "kv_port": "30100",
    "engine_id": "1",
    "kv_connector_extra_config": {
        "prefill": {"dp_size": 1, "tp_size": 1},
        "decode": {"dp_size": 1, "tp_size": 1},
        "use_ascend_direct": True,
    },
}
# Two requests of 60 tokens fit, and not once they have grown past 96.
ARGUMENTS = shlex.split("--no-enable-prefix-caching --max-model-len 128 --num-gpu-blocks-override 7")

streaming_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def installed(folder, **plugins):
    """A folder for PYTHONPATH, with entry points as pip would write them."""
    (info := folder / "plugins-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: plugins\nVersion: 0\n")
    lines = [f"{name} = {target}" for name, target in plugins.items()]
    (info / "entry_points.txt").write_text("\n".join(["[vllm.general_plugins]", *lines]))
    return folder


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    model = random_model(folder / "model", "llama")

    def start(name, role, **plugins):
        path = installed(folder / name, **declared_plugins(), **plugins)
        port, transfer = servers.free_port(), json.dumps(RECIPE | {"kv_role": role})
        command = ["env", f"PYTHONPATH={path}:{Path(__file__).parent}", stack.VLLM, "serve", model]
        command += [*stack.VLLM_ARGUMENTS, *ARGUMENTS, "--port", str(port), "--kv-transfer-config", transfer]
        return servers.start(name, f"http://127.0.0.1:{port}", command)

    with new_stack(folder) as servers:
        prefill, decode = (
            start("prefill", "kv_producer"),
            start("decode", "kv_consumer", freed="freed_weights:register"),
        )
        yield SimpleNamespace(prefill=prefill, decode=decode, proxy=servers.proxy(prefill, decode))


@pytest.fixture(autouse=True)
async def decode_lives_and_no_block_is_held_afterwards(served):
    yield
    await idle(served.decode, served.prefill)
    assert "asked to prefill" not in served.decode.log.read_text()


async def test_lists_and_single_tokens_are_served_through_the_proxy(served):
    prompts = [PROMPT, OTHER, [7]]
    [reply] = await answer(served.proxy, prompts)
    assert [choice.token_ids for choice in reply.choices] == [
        await tokens(served.prefill, p) for p in prompts
    ]


@streaming_or_not
async def test_what_needs_a_local_prefill_is_an_error_that_names_the_setting(served, stream):
    for server, fields in (served.decode, {}), (served.proxy, {"echo": True, "logprobs": 1}):
        with pytest.raises(openai.APIError, match="mlapo_keep_prefill_weights") as raised:
            await answer(server, PROMPT, stream=stream, **fields)
        assert raised.value.body["code"] == 400


async def test_beam_search_is_an_error_that_names_the_setting(served):
    body = {"model": "model", "prompt": PROMPT, "use_beam_search": True, "n": 2, "max_tokens": 2}
    url = f"{served.proxy.url}/v1/completions"
    async with aiohttp.ClientSession() as session, session.post(url, json=body) as reply:
        text = await reply.text()
    assert reply.status == 400 and "mlapo_keep_prefill_weights" in text, text


async def test_servers_in_each_others_place_are_an_error_that_names_the_role(served):
    async with Proxy(served.decode.url, served.prefill.url).serve("127.0.0.1:0") as url:
        with pytest.raises(openai.InternalServerError, match="kv_role"):
            await answer(SimpleNamespace(url=url), PROMPT)


@streaming_or_not
async def test_a_failed_load_starts_again_from_another_prefill(served, stream):
    params, asked = await receipt(served.prefill, PROMPT, salt := fresh()), []
    alone = await tokens(served.decode, PROMPT, salt, params=params)

    async def with_spent_tickets(request):
        asked.append(request.method)
        return web.json_response({"kv_transfer_params": params})

    app = web.Application()
    app.router.add_route("*", "/{route:.*}", with_spent_tickets)
    async with (
        TestServer(app) as stale,
        Proxy([f"127.0.0.1:{stale.port}", served.prefill.url], served.decode.url).serve("127.0.0.1:0") as url,
    ):
        assert await tokens(SimpleNamespace(url=url), PROMPT, salt, stream=stream) == alone
    assert asked.count("POST") == 1


@streaming_or_not
async def test_a_preempted_request_goes_on_from_a_new_prefill(served, stream):
    def ask(server):
        return [tokens(server, prompt, stream=stream, max_tokens=60) for prompt in (PROMPT, OTHER)]

    async with counting(served.decode) as grown:
        found = await asyncio.gather(*ask(served.proxy))
    assert grown["num_preemptions_total"]
    assert found == [await each for each in ask(served.prefill)]
