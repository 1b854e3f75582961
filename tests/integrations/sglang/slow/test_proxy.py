"""`kvflow proxy` in front of real SGLang servers, by difference from one server."""

import asyncio

import aiohttp
import pytest

from ...differences import CHAT, GREEDY, REQUESTS, TEXT, cached_tokens, check_same_answers, post
from .pairs import pair

pytestmark = pytest.mark.timeout(1800)  # The first may install SGLang, and download the model.

SAMPLING = {"sampling_params": {"temperature": 0, "max_new_tokens": 4}}
LOGPROBS = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "token_ids_logprob": [5]}
OWN_REQUESTS = {
    "generate": ("/generate", {"text": TEXT, **SAMPLING, **LOGPROBS}),
    "batch": ("/generate", {"text": [TEXT, "1, 2, 3,"], **SAMPLING, **LOGPROBS}),
    "lists": (
        "/v1/completions",
        {"prompt": [TEXT, "1, 2,"], "rid": ["a", "b"], "extra_key": ["c", "d"], **GREEDY},
    ),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with pair(tmp_path_factory.mktemp("logs"), "--dp-size 2") as servers:
        yield servers


async def flushed(server):
    async with aiohttp.ClientSession() as session:
        await session.post(f"{server.url}/flush_cache?timeout=30", raise_for_status=True)
    return {"model": "model"}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", REQUESTS | OWN_REQUESTS)
async def test_the_proxy_gives_the_answer_of_one_server(served, name, stream):
    route, body = (REQUESTS | OWN_REQUESTS)[name]
    cold, warm = await check_same_answers(served.proxy, served.alone, route, body, stream, flushed)
    if name in ("completion", "chat", "responses", "messages"):
        assert cached_tokens(cold) == 0 < cached_tokens(warm)


async def test_choices_with_a_clients_rid_are_all_served(served):
    body = {"model": "model", "messages": CHAT, "n": 2, "rid": "mine", **GREEDY}
    replies = [await post(server, "/v1/chat/completions", body) for server in (served.proxy, served.alone)]
    proxied, alone = ((status, answer["choices"]) for status, [answer] in replies)
    assert proxied == alone and len(proxied[1]) == 2


async def test_a_chosen_rank_is_the_one_that_prefills(served):
    """Only the rank that has seen the prompt has it cached."""
    await flushed(served.proxy)
    found = []
    for rank in "1", "0", "1", "0":
        _, [answer] = await post(
            served.proxy, "/generate", {"text": TEXT, **SAMPLING}, **{"X-Data-Parallel-Rank": rank}
        )
        found.append(answer["meta_info"]["cached_tokens"] > 0)
    assert found == [False, False, True, True]


async def test_a_route_that_generates_nothing_passes(served):
    body = {"model": "model", "prompt": TEXT}
    assert await post(served.proxy, "/tokenize", body) == await post(served.alone, "/tokenize", body)


async def test_an_aborted_request_ends_with_what_it_has(served):
    body = {
        "text": "1, 2,",
        "rid": "long",
        "stream": True,
        "sampling_params": {"max_new_tokens": 900, "ignore_eos": True},
    }
    async with (
        aiohttp.ClientSession(served.proxy.url) as session,
        session.post("/generate", json=body) as reply,
    ):
        await reply.content.readline()
        aborting = asyncio.create_task(post(served.proxy, "/abort_request", {"rid": "long"}))
        assert b'"finish_reason":{"type":"abort"' in await reply.read()
        assert await aborting == (200, [{"status": "aborted", "aborted": 1}])


async def test_health_checks_cost_no_forward_pass(served):
    def count(words):
        return served.prefill.log.read_text().count(words)

    checks, passes = count("GET /ready"), count("Prefill batch")
    while count("GET /ready") < checks + 2:
        await asyncio.sleep(0.1)
    assert count("Prefill batch") == passes > 0
