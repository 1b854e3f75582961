"""The `openai` client, `kvflow proxy` and two real vLLM servers, as examples/vllm_stack.py starts them."""

import asyncio
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvflow.proxy import Proxy

from ...differences import CHAT, REQUESTS, TEXT, cached_tokens, check_same_answers, post, salted
from .. import queries
from ..clients import (
    EXAMPLES,
    WAIT_TIMEOUT,
    answer,
    check_handoff,
    counting,
    fresh,
    idle,
    lost,
    metrics,
    new_stack,
    receipt,
    scrape,
    shelves,
    stack,
    tokens,
    until,
)

pytestmark = pytest.mark.timeout(1200)  # The first may install vLLM, and download the model.


BLOCK_NBYTES = 30 * 49_152  # Of SmolLM2-135M's layers.
LOST, BACK = "The store is out of reach", "The store is in use again"


def wait_for_line(log, pattern):
    deadline = time.monotonic() + WAIT_TIMEOUT
    while not (found := log.exists() and re.search(pattern, log.read_text())):
        assert time.monotonic() < deadline, f"{log.name} has no {pattern!r}"
        time.sleep(0.05)
    return found


def child_of(process, command):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    [pid] = (pid for pid in children if f"\0kvflow\0{command}\0" in Path(f"/proc/{pid}/cmdline").read_text())
    return int(pid)


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    """A subscriber's log, and its endpoint."""
    with new_stack(tmp_path_factory.mktemp("events")) as own:
        command = [stack.VLLM.with_name("python"), Path(__file__).with_name("subscriber.py")]
        log = own.start("subscriber", "", command).log
        yield SimpleNamespace(log=log, endpoint=wait_for_line(log, r"(tcp:.*)\n")[1])


@pytest.fixture(scope="module")
def served(tmp_path_factory, events):
    """The registry is frozen from before the servers start until they have served a request."""
    logs, servers = tmp_path_factory.mktemp("logs"), {}
    command = [sys.executable, EXAMPLES / "vllm_stack.py", "--logs", logs, "--kv-events", events.endpoint]
    routes = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | routes) as example:
        try:
            wait_for_line(logs / "store.log", r"127\.0\.0\.1:\d+\n")
            os.kill(registry := child_of(example, "registry"), signal.SIGSTOP)
            while not (line := example.stdout.readline()).startswith("Try:"):
                assert line, "the example ended"
                if found := re.fullmatch(r"(\w+): (\S+) \(pid (\d+)\)\n", line):
                    servers[found[1]] = stack.Server(found[2], int(found[3]), logs / f"{found[1]}.log")
            chain = servers["proxy"], servers["prefill"], servers["decode"]
            asyncio.run(check_handoff(*chain, [shelves(4)]))
            os.kill(registry, signal.SIGCONT)
            for server in chain[1:]:
                wait_for_line(server.log, BACK)
            yield SimpleNamespace(**servers, all=chain, suggestion=line)
        finally:
            example.terminate()
    assert example.returncode == 0
    assert not any(os.path.exists(f"/proc/{server.pid}") for server in servers.values())


@pytest.fixture(autouse=True)
async def no_block_is_held_afterwards(served):
    yield
    await idle(served.decode)
    if not hasattr(served, "killed"):
        await idle(served.prefill)


async def test_the_registrys_absence_at_the_start_was_counted_and_logged_once_in_vllms_format(served):
    for server in served.prefill, served.decode:
        assert (await metrics(server))["kvflow_transfer_failures_total", "store_save"] > 0
        pattern = rf"(\w+) \d\d-\d\d [\d:]+ \[\w+\.py:\d+\] ({LOST}|{BACK})"
        assert re.findall(pattern, server.log.read_text()) == [("WARNING", LOST), ("INFO", BACK)]
    assert (await metrics(served.prefill))["kvflow_store_lookup_failures_total"] == 1


async def test_hand_offs_that_work_and_fail_show_in_vllms_metrics_and_log(served):
    proxy, prefill, decode = served.all
    before = await scrape(decode)
    async with counting(prefill) as there, counting(decode) as here:
        await tokens(proxy, shelves(4))
        params = await receipt(prefill, shelves(2), salt := fresh())
        await tokens(decode, shelves(2), salt, params=lost(params))
        await tokens(decode, shelves(2), salt, params=params)  # It frees prefill's blocks.
    names = "transfers_total", "transfer_failures_total", "transfer_seconds_count"
    assert [here[f"kvflow_{name}", "handoff_load"] for name in names] == [3, 1, 2]
    query = queries.documented("vllm:kvflow_transfer_failures_total")
    assert queries.evaluate(query, before, await scrape(decode)) == 1 / 3
    moved = here["kvflow_transfer_bytes_total", "handoff_load"]
    assert moved == there["kvflow_transfer_bytes_total", "handoff_send"] == 3 * BLOCK_NBYTES
    assert (
        here["prompt_tokens_cached_by_source_total", "p2p"] == here["external_prefix_cache_hits_total"] > 32
    )
    wait_for_line(decode.log, r"INFO .* KV Transfer metrics: handoff_loads=\d+, handoff_load_failures=1, ")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("route", ["completions", "chat"])
async def test_the_proxy_gives_the_tokens_of_one_server(served, route, stream):
    prompt = (
        shelves(4) if route == "completions" else [{"role": "user", "content": shelves(2) + " how many?"}]
    )
    await check_handoff(*served.all, [prompt], stream=stream)


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
async def test_a_preempted_stream_goes_on_from_its_tokens_and_shows_no_trace_of_it(served, route):
    bodies, begun = [], asyncio.Event()

    async def preempting(request):
        """The real decode server, but its first stream is cut as vllm-ascend would cut it."""
        body = await request.json() if request.can_read_body else None
        async with session.request(request.method, served.decode.url + request.path, json=body) as real:
            if not request.path.endswith(route):
                return web.Response(body=await real.read(), status=real.status)
            bodies.append(body)
            response = web.StreamResponse(headers={"Content-Type": real.content_type})
            await response.prepare(request)
            if len(bodies) == 1:
                for _ in range(3):
                    await response.write(await real.content.readuntil(b"\n\n"))
                await begun.wait()
                await response.write(b'data: {"choices":[{"stop_reason":"recomputed"}]}\n\n')
            else:
                await response.write(await real.read())
            return response

    async def said(url):
        prompt = {"messages": [{"role": "user", "content": "Name rivers."}]}
        body = {"model": "model", "temperature": 0, "max_tokens": 8, "stream": True, "cache_salt": fresh()}
        body |= {"stream_options": {"include_usage": True}} | (
            prompt if "chat" in route else {"prompt": "1, 2,"}
        )
        async with session.post(f"{url}/v1/{route}", json=body) as reply:
            begun.set()
            *events, usage = map(json.loads, re.findall(r"data: (\{.*)", await reply.text()))
        choices = [event["choices"][0] for event in events]
        text = "".join(choice.get("text") or choice.get("delta", {}).get("content", "") for choice in choices)
        ids = [value for each in events + choices for key, value in each.items() if "token_ids" in key]
        return text, choices[-1]["finish_reason"], usage["usage"], any(ids)

    app = web.Application()
    app.router.add_route("*", "/{route:.*}", preempting)
    async with (
        aiohttp.ClientSession() as session,
        TestServer(app) as decode,
        Proxy(served.prefill.url, f"127.0.0.1:{decode.port}").serve("127.0.0.1:0") as url,
    ):
        assert await said(url) == await said(served.decode.url)
    assert [body["max_tokens"] for body in bodies] in ([8, rest] for rest in range(1, 7))


async def test_concurrent_requests_each_get_their_own_tokens(served):
    lengths = [list(range(1000 + length, 1000 + 2 * length)) for length in (2, 32, 33, 34)]
    answers = await check_handoff(*served.all, lengths + [shelves(3, first) for first in (2, 5, 11, 17)])
    assert len(set(map(tuple, answers))) >= 6


async def test_decode_loads_only_what_it_has_not_cached(served):
    salt = fresh()
    await tokens(served.decode, shelves(4), salt, max_tokens=1)
    async with counting(served.decode) as grown:
        found = await tokens(served.proxy, shelves(9), salt)
    assert (grown["local_cache_hit"], grown["local_compute"]) == (32, 1) and grown[
        "external_kv_transfer"
    ] > 32
    assert found == await tokens(served.decode, shelves(9))


async def test_one_server_reuses_what_another_put_in_the_store(served):
    salt, prompt = fresh(), shelves(7)
    alone = await tokens(served.prefill, prompt, salt)
    await idle(served.prefill)
    before = await scrape(served.decode)
    async with counting(served.decode) as grown:
        assert await tokens(served.decode, prompt, salt) == alone
    assert grown["external_kv_transfer"] == grown["prompt_tokens_cached_by_source_total", "host"] == 64
    assert grown["kvflow_transfer_bytes_total", "store_load"] == 2 * BLOCK_NBYTES
    assert grown["local_compute"] == grown["prompt_tokens_total"] - 64

    await tokens(served.decode, shelves(4), max_tokens=1)  # One block, which the store lacks.
    await idle(served.decode)
    query = queries.documented("vllm:kvflow_store_hit_tokens_total")
    assert queries.evaluate(query, before, await scrape(served.decode)) == 2 / 3


async def test_what_is_stored_is_published_under_the_hashes_of_vllms_own_events(served, events):
    prompt = list(range(2000, 2070))
    await tokens(served.prefill, prompt, max_tokens=1)
    wait_for_line(events.log, r'\[2000,2001,.*"STORAGE".*\n')
    own, stored = (json.loads(line) for line in events.log.read_text().splitlines() if "[2000,2001," in line)
    assert (stored["type"], stored["token_ids"], stored["locality"]) == ("BlockStored", prompt[:64], "REMOTE")
    for field in "block_hashes", "parent_block_hash", "extra_keys", "block_size", "group_idx":
        assert stored[field] == own[field], field


async def test_a_list_of_prompts_is_never_served_from_one_prompts_blocks(served):
    prompts, salt = [shelves(3, 2), shelves(3, 5)], fresh()
    params = await receipt(served.prefill, prompts[1], salt)
    [direct] = await answer(served.decode, prompts, salt, params=params)
    [proxied] = await answer(served.proxy, prompts)
    alone = await asyncio.gather(*(tokens(served.decode, prompt) for prompt in prompts))
    assert [choice.token_ids for choice in direct.choices] == alone
    assert [choice.token_ids for choice in proxied.choices] == alone


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", REQUESTS)
async def test_the_proxy_gives_the_answer_of_one_server(served, name, stream):
    route, body = REQUESTS[name]
    body = body | {"model": "model"}
    cold, warm = await check_same_answers(served.proxy, served.prefill, route, body, stream, salted)
    if name in ("completion", "chat", "responses", "messages"):
        assert cached_tokens(cold) == 0 < cached_tokens(warm)


@pytest.mark.parametrize("name", ["responses", "messages"])
async def test_decode_computes_only_the_last_token_on_the_other_routes_too(served, name):
    route, body = REQUESTS[name]
    async with counting(served.decode) as grown:
        await post(served.proxy, route, body | {"model": "model", "cache_salt": fresh()})
    assert grown["local_compute"] == 1 and grown["external_kv_transfer"] > 64


async def test_a_stored_response_is_found_again_and_gone_on_from(served):
    said = []
    for server in served.proxy, served.decode:
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            options = {"model": "model", "temperature": 0, "max_output_tokens": 4}
            first = await client.responses.create(input=CHAT, **options)
            assert (await client.responses.retrieve(first.id)).output_text == first.output_text
            second = await client.responses.create(input="Why?", previous_response_id=first.id, **options)
            said.append((first.output_text, second.output_text, second.usage.input_tokens))
    assert said[0] == said[1]


async def test_a_route_that_generates_nothing_passes(served):
    body = {"model": "model", "prompt": TEXT}
    assert await post(served.proxy, "/tokenize", body) == await post(served.decode, "/tokenize", body)


async def test_a_flush_empties_both_prefix_caches(served):
    salt = fresh()
    await tokens(served.proxy, shelves(4), salt)
    await idle(served.prefill, served.decode)
    assert await post(served.proxy, "/flush_cache", {}) == (200, [{"status": "ok"}])
    async with counting(served.prefill) as there, counting(served.decode) as here:
        await tokens(served.proxy, shelves(4), salt)
    assert there["prompt_tokens_total"] > 32 and there["local_cache_hit"] == here["local_cache_hit"] == 0


async def test_an_aborted_request_stops_in_the_engine(served):
    body = {"prompt": "1, 2,", "max_tokens": 900, "ignore_eos": True, "stream": True}
    async with aiohttp.ClientSession(served.proxy.url) as session, counting(served.decode) as grown:
        reply = await session.post("/v1/completions", json=body)
        first = json.loads((await reply.content.readline()).removeprefix(b"data:"))
        aborted = await post(served.proxy, "/abort_requests", {"request_ids": [first["id"]]})
        assert aborted == (200, [{"status": "aborted", "aborted": 1}])
        assert b'"code":"aborted"' in await reply.read()
    assert grown["generation_tokens_total"] < 450


async def test_the_command_that_the_example_suggests_works(served):
    *_, url, _, body = shlex.split(served.suggestion)
    async with aiohttp.ClientSession() as session, session.post(url, json=json.loads(body)) as response:
        assert "Paris" in (await response.json())["choices"][0]["text"]


async def test_a_request_that_decode_refuses_frees_its_blocks(served):
    params = await receipt(served.prefill, shelves(2), salt := fresh())
    await until(served.prefill, lambda found: found["kv_cache_usage_perc"] > 0)
    with pytest.raises(openai.BadRequestError):
        await answer(served.decode, shelves(2), salt, params=params, max_tokens=100_000)


async def test_a_request_that_is_aborted_while_it_loads_frees_both_sides(served):
    params = await receipt(served.prefill, shelves(2), salt := fresh())
    os.killpg(served.prefill.pid, signal.SIGSTOP)
    try:
        asking = asyncio.create_task(answer(served.decode, shelves(2), salt, params=params, stream=True))
        await until(served.decode, lambda found: found["kv_cache_usage_perc"] > 0)
        asking.cancel()
        await idle(served.decode)
    finally:
        os.killpg(served.prefill.pid, signal.SIGCONT)


async def test_the_answers_are_right_when_prefill_is_killed_in_mid_run(served):
    """This one comes last."""
    proxy, prefill, decode = served.all
    loading, queued, salt = shelves(7, 3), [shelves(3, first) for first in (4, 8, 12)], fresh()
    alone = await asyncio.gather(*(tokens(decode, prompt) for prompt in (loading, *queued)))
    params = await receipt(prefill, loading, salt)
    await idle(decode)

    async def hands_nothing_over(request):
        return web.json_response({"kv_transfer_params": None})

    app = web.Application()
    app.router.add_route("*", "/{route:.*}", hands_nothing_over)
    served.killed = True
    os.killpg(prefill.pid, signal.SIGSTOP)
    async with aiohttp.ClientSession() as session, TestServer(app) as other:
        asking = [asyncio.create_task(tokens(proxy, prompt)) for prompt in queued]
        asking.insert(0, asyncio.create_task(tokens(decode, loading, salt, params=params)))
        await until(decode, lambda found: found["kv_cache_usage_perc"] > 0)
        # The proxy needs another prefill worker to try.
        spare = {"type": "prefill", "instances": f"127.0.0.1:{other.port}"}
        await session.post(f"{proxy.url}/instances/add", json=spare, raise_for_status=True)
        os.killpg(prefill.pid, signal.SIGKILL)
        assert await asyncio.gather(*asking) == alone
    assert "could not be loaded" in decode.log.read_text()

    # The failed load has left nothing wrong in the prefix cache.
    async with counting(decode) as grown:
        assert await tokens(decode, loading, salt) == alone[0]
    assert grown["local_cache_hit"] == 64
