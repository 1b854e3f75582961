"""`kvflow proxy` and two real SGLang servers, as examples/sglang_stack.py starts them, beside one alone."""

import asyncio
import json
import os
import re
import secrets
import shlex
import signal
import subprocess
import sys
from types import SimpleNamespace

import aiohttp
import pytest

from ...differences import REQUESTS, check_same_answers, post, salted
from ...vllm.clients import EXAMPLES, fresh, shelves, stack
from ..clients import (
    check_handoff,
    check_same,
    counting,
    generate,
    idle,
    metrics,
    new_stack,
    request,
    sglang,
    until,
    used_tokens,
)

pytestmark = pytest.mark.timeout(1200)  # The first may install SGLang, and download the model.

PAGE_NBYTES = sglang.PAGE_SIZE * 30 * 2 * 3 * 64 * 4  # SmolLM2's layers, K and V, heads, and their floats.


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    logs, found = tmp_path_factory.mktemp("logs"), {}
    command = [sys.executable, EXAMPLES / "sglang_stack.py", "--logs", logs]
    with (
        new_stack(logs) as more,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as example,
    ):
        try:
            while not (line := example.stdout.readline()).startswith("Try:"):
                assert line, "the example ended"
                if listed := re.fullmatch(r"(\w+): (\S+) \(pid (\d+)\)\n", line):
                    found[listed[1]] = stack.Server(listed[2], int(listed[3]), logs)
                elif line.startswith("registry: "):
                    found["alone"] = sglang.serve(more, "alone", *sglang.hicache(line.split()[1]))
            more.wait(found["alone"], "/health")
            chain = [found[name] for name in ("proxy", "prefill", "decode", "alone")]
            yield SimpleNamespace(**found, all=chain, suggestion=line)
        finally:
            example.terminate()
    assert example.returncode == 0


@pytest.fixture(autouse=True)
async def no_page_is_held_afterwards(served):
    yield
    await idle(served.decode)
    if not hasattr(served, "killed"):
        await idle(served.prefill)


async def in_a_room(served, prompt):
    """A request as the proxy makes it, for a test that sends it to one side only."""
    async with aiohttp.request("GET", f"{served.prefill.url}/server_info") as response:
        port = (await response.json())["disaggregation_bootstrap_port"]
    meeting = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": secrets.randbits(62)}
    return request(prompt, rid=fresh(), **meeting)


async def waiting_on_decode(served, body):
    waiting = asyncio.create_task(post(served.decode, "/generate", body))
    await until(lambda: used_tokens(served.decode))
    return waiting


async def test_chunked_prompts_give_the_tokens_of_one_server(served):
    prompts = ["Hi", list(range(100, 164)), shelves(16)]
    async with counting(served.prefill) as sent:
        loaded = await check_handoff(*served.all, prompts)
    assert loaded["kvflow_transfers handoff_load"] == sent["kvflow_transfers handoff_send"] == 3
    nbytes = loaded["kvflow_transfer_bytes handoff_load"]
    assert nbytes == sent["kvflow_transfer_bytes handoff_send"] and nbytes // PAGE_NBYTES == 1 + 4 + 11
    assert not loaded["kvflow_transfer_failures handoff_load"]


@pytest.mark.parametrize(("name", "stream"), [("chat", True), ("echo", False)])
async def test_the_proxy_gives_the_answer_of_one_server(served, name, stream):
    await check_same_answers(served.proxy, served.alone, *REQUESTS[name], stream, salted)


def test_the_examples_suggestion_is_answered(served):
    answer = subprocess.run(shlex.split(served.suggestion.removeprefix("Try: ")), capture_output=True).stdout
    assert json.loads(answer)["choices"][0]["text"]


async def test_a_second_server_loads_a_prefix_from_the_store(served):
    prompt, salt, before = list(range(200, 300)), fresh(), await metrics(served.alone)
    expected = await generate(served.alone, prompt, salt)

    async def saved():
        grown = await metrics(served.alone) - before
        return grown["kvflow_transfer_bytes store_save"] >= 6 * PAGE_NBYTES

    await until(saved)
    async with counting(served.prefill) as grown:
        check_same(await generate(served.proxy, prompt, salt), expected)
    assert grown["kvflow_store_hit_tokens"] == grown["realtime_tokens prefill_cache"] == 96
    assert grown["kvflow_transfer_bytes store_load"] == 6 * PAGE_NBYTES
    async with counting(served.prefill) as grown:
        await generate(served.proxy, prompt)
    assert grown["kvflow_store_queried_tokens"] > 0 == grown["kvflow_store_hit_tokens"]  # Another salt.


async def test_an_abort_on_decode_frees_its_pages_and_ends_prefills_half(served):
    body = await in_a_room(served, shelves(16))
    waiting = await waiting_on_decode(served, body)
    await post_abort(served.decode, body["rid"])
    await waiting
    await idle(served.decode)
    _, [answer] = await post(served.prefill, "/generate", body)
    assert "decode gave up: the request was aborted" in json.dumps(answer)


async def post_abort(server, rid):
    async with aiohttp.request("POST", f"{server.url}/abort_request", json={"rid": rid}) as response:
        assert response.status == 200


async def test_a_client_that_leaves_between_chunks_frees_both_pools(served):
    before = await metrics(served.prefill)
    asking = asyncio.create_task(generate(served.proxy, list(range(100, 1000))))

    async def begun():
        return (await metrics(served.prefill) - before)["realtime_tokens prefill_compute"] >= 128

    await until(begun)
    asking.cancel()
    await idle(served.decode, served.prefill)
    await check_handoff(*served.all, [shelves(2)])


async def test_prefill_killed_fails_the_request_and_frees_its_pages(served):
    """It is the last, since the others need prefill."""
    async with counting(served.decode) as grown:
        waiting = await waiting_on_decode(served, await in_a_room(served, shelves(16)))
        served.killed = True
        os.killpg(served.prefill.pid, signal.SIGKILL)
        status, [answer] = await waiting
    assert status == 500 and "the link to prefill has ended" in json.dumps(answer)
    assert grown["kvflow_transfer_failures handoff_load"] == 1
