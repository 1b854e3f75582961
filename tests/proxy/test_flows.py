"""What each flow sends, and what the client gets, when nothing goes wrong."""

import asyncio
import gzip
import io
import json

import pytest
from aiohttp import web
from support import eventually
from support.ports import require_ipv6

from .fakes import TOKENS, event, hangs, streams, text_for
from .rig import COMPLETIONS, every_flow, only, streaming_or_not

CHAT = [{"role": "user", "content": "héllo"}]


@every_flow
@streaming_or_not
async def test_concurrent_requests_each_get_the_answer_from_their_own_prefill(rig, stream):
    await rig.start(2, 2)
    prompts = [f"prompt {number}" for number in range(24)]
    replies = await asyncio.gather(*(rig.complete(prompt, stream=stream) for prompt in prompts))
    assert [reply.texts for reply in replies] == [[text_for(prompt)] for prompt in prompts]
    chat = await rig.post("/v1/chat/completions", {"messages": CHAT, "stream": stream})
    assert chat.texts == [text_for(CHAT)]
    await rig.settled()
    assert all(fake.seen for fake in rig.prefills + rig.decodes)


@every_flow
async def test_it_works_over_ipv6(rig):
    require_ipv6()
    rig.host = "::1"
    await rig.start()
    assert rig.url.startswith("http://[::1]:")
    assert (await rig.complete()).texts == [text_for("hello")]


@pytest.mark.parametrize("flow", ["pull", "transfer-id", "layerwise"])
@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
async def test_prefill_gets_a_consistent_request_and_decode_the_original(rig, limit):
    prefill, decode = await rig.start()
    fields = {"min_tokens": 100, limit: 200, "stream": True, "stream_options": {"include_usage": True}}
    assert (await rig.complete(**fields)).texts == [text_for("hello")]
    [to_prefill], [to_decode] = prefill.seen, decode.seen
    assert (to_prefill.body["min_tokens"], to_prefill.body[limit]) == (1, 1)
    del to_decode.body["kv_transfer_params"]
    assert to_decode.body == {"model": "m", "prompt": "hello", "return_token_ids": True, **fields}
    assert to_prefill.headers["X-Request-Id"] == to_decode.headers["X-Request-Id"]


@every_flow
async def test_unknown_fields_headers_and_the_query_pass_unchanged(rig):
    workers = await rig.start()
    odd = '"odd":{"big": 123456789012345678901234567890, "exact": 0.10, "text": "\\u00e9 é"}'.encode()
    headers = {"traceparent": "00-ab-cd-01", "Authorization": "Bearer theirs", "Content-Encoding": "gzip"}
    body = gzip.compress(b'{"prompt": "hello", %b}' % odd)
    reply = await rig.request("POST", f"{COMPLETIONS}?a=b%26c", data=body, headers=headers)
    assert reply.texts == [text_for("hello")]
    for [seen] in (worker.seen for worker in workers):
        assert odd in seen.raw
        assert seen.target == f"{COMPLETIONS}?a=b%26c"
        assert (seen.headers["traceparent"], seen.headers["Authorization"]) == (
            "00-ab-cd-01",
            "Bearer theirs",
        )


async def test_a_clients_request_id_reaches_both_workers(rig):
    workers = await rig.start()
    await rig.complete(headers={"X-Request-Id": "mine-1"})
    assert [worker.seen[0].headers["X-Request-Id"] for worker in workers] == ["mine-1"] * 2


@every_flow
async def test_hand_off_fields_from_a_client_are_dropped(rig):
    workers = await rig.start()
    forged = {"remote_host": "forged", "kvflow_tickets": ["forged"]}
    extra = {"kv_transfer_params": "forged", "kept": 1}
    reply = await rig.complete(
        kv_transfer_params=forged,
        bootstrap_host="forged",
        bootstrap_room="forged",
        vllm_xargs=extra,
        headers={"X-Override-Bootstrap-Host": "forged"},
    )
    assert reply.texts == [text_for("hello")]
    for [seen] in (worker.seen for worker in workers):
        assert b"forged" not in seen.raw and "forged" not in seen.headers.values()
        assert seen.body["vllm_xargs"] == {"kept": 1}


async def test_the_hand_off_reaches_decode_as_prefill_wrote_it(rig):
    prefill, decode = await rig.start()
    handoff = b'{"remote_block_ids": [[1, 2]], "expiry": 1.50}'

    async def hand_over(request, body):
        return web.Response(body=b'{"kv_transfer_params": %b}' % handoff)

    async def hand_nothing_over(request, body):
        return web.json_response({"kv_transfer_params": None})

    prefill.script += [hand_over, hand_nothing_over]
    decode.always = streams(event({}))
    await rig.complete()
    await rig.complete(kv_transfer_params={"forged": 1})
    assert handoff in decode.seen[0].raw
    assert "kv_transfer_params" not in decode.seen[1].body


async def test_a_stream_passes_byte_for_byte_and_as_it_comes(rig):
    _, decode = await rig.start()
    first, seen_first = b": ping\r\n\r\n", asyncio.Event()
    rest = [b"data: \xc3", b"\xa9\n", b"\ndata: \xff\n\nevent: x\n", b"data: no end"]

    async def act(request, body):
        response = await streams(first)(request, body)
        await seen_first.wait()
        for piece in rest:
            await response.write(piece)
            await asyncio.sleep(0)
        return response

    decode.script.append(act)
    async with rig.client.post(rig.url + COMPLETIONS, json={"prompt": "hello", "stream": True}) as got:
        assert got.headers["Content-Type"] == "text/event-stream; charset=utf-8"
        assert await got.content.readexactly(len(first)) == first
        seen_first.set()
        assert await got.read() == b"".join(rest)


async def test_an_answer_that_ends_with_its_connection_is_whole(rig):
    _, decode = await rig.start()

    async def act(request, body):
        request.transport.write(b'HTTP/1.0 200 OK\r\nX-Note: kept\r\n\r\n{"a": 1}')
        request.transport.close()
        await hangs(request, body)

    decode.script.append(act)
    reply = await rig.complete()
    assert (reply.status, reply.headers["X-Note"], reply.raw) == (200, "kept", b'{"a": 1}')


@pytest.mark.parametrize("n", [1, 2])
async def test_a_client_that_does_not_read_holds_up_its_worker(rig, n):
    _, decode = await rig.start()
    chunk, total, written = event({"choices": [{"text": "x" * 65_000}]}), 1000, 0

    async def flood(request, body):
        nonlocal written
        response = await streams()(request, body)
        while written < total:
            written += 1
            await response.write(chunk)
        await response.write(b"data: [DONE]\n\n")
        return response

    decode.always = flood
    reader, _ = await rig.dial(stream=True, n=n)
    await eventually(lambda: written)
    before = 0
    while before != written:
        before = written
        await asyncio.sleep(0.05)
    assert written < total / 2
    received, tail = 0, b""
    while not tail.endswith(b"\r\n0\r\n\r\n"):
        piece = await reader.read(1 << 20)
        received, tail = received + piece.count(b"xxxx"), (tail + piece[-8:])[-8:]
    assert written == total and received > 0.99 * total * 65_000 / 4


async def test_large_bodies_pass_both_ways(rig):
    _, decode = await rig.start()
    prompt, line = "p" * (20 << 20), event({"text": "t" * (1 << 20)})
    body = io.BytesIO(json.dumps({"prompt": prompt}).encode())
    assert (await rig.request("POST", COMPLETIONS, data=body)).texts == [text_for(prompt)]
    decode.script.append(streams(line))
    assert (await rig.complete(stream=True)).raw == line


@every_flow
@streaming_or_not
@pytest.mark.parametrize(
    ("given", "prompts", "n"),
    [
        (["a", "b", "c"], ["a", "b", "c"], 1),
        ([5, 6, 7], [[5, 6, 7]], 1),
        ([[1, 2], [3]], [[1, 2], [3]], 1),
        ("hello", ["hello"], 2),
        (["a", "b"], ["a", "b"], 2),
    ],
    ids=["strings", "tokens", "token-lists", "n", "strings-and-n"],
)
async def test_each_choice_has_a_hand_off_of_its_own(rig, stream, given, prompts, n):
    prefill, _ = await rig.start()
    options = {"stream_options": {"include_usage": True}} if stream else {}
    reply = await rig.complete(given, n=n, seed=10, stream=stream, **options)
    assert reply.texts == [text_for(prompt, 10 + choice) for prompt in prompts for choice in range(n)]
    assert len(prefill.seen) == len(prompts) * n
    assert len({part["id"] for part in reply.parts}) == 1
    [usage] = [part["usage"] for part in reply.parts if "usage" in part]
    assert usage == {
        "prompt_tokens": 7 * len(prompts),
        "completion_tokens": TOKENS * n * len(prompts),
        "total_tokens": (7 + TOKENS * n) * len(prompts),
        "prompt_tokens_details": {"cached_tokens": 6 * len(prompts)},
    }
    await rig.settled()


@only("transfer-id")
async def test_ranks_are_asked_for_once_and_take_turns(rig):
    prefill, _ = await rig.start()
    for _ in range(4):
        assert (await rig.complete()).status == 200
    assert [seen.headers["X-data-parallel-rank"] for seen in prefill.seen] == ["0", "1", "0", "1"]
    assert rig.queries == 1


@only("transfer-id")
async def test_a_restarted_prefill_is_asked_for_its_ranks_again(rig):
    prefill, _ = await rig.start(health_interval=0.01)
    await rig.complete()
    await prefill.stop()
    await rig.until("worker_ready", 0, role="prefill")
    prefill.engine_id = "reborn"
    await prefill.start()
    await rig.until("worker_ready", 1, role="prefill")
    assert (await rig.complete()).texts == [text_for("hello")]


@only("layerwise")
async def test_a_repeated_callback_prefills_once(rig):
    prefill, _ = await rig.start()
    rig.callbacks_each = 3
    assert (await rig.complete()).texts == [text_for("hello")]
    replies = await asyncio.gather(*rig.callbacks)
    assert {"status": "ok"} in [reply.json for reply in replies]
    assert len(prefill.seen) == 1


@only("layerwise")
async def test_a_callback_counts_only_for_a_request_that_awaits_one(rig):
    prefill, decode = await rig.start()
    decode.script += [hangs, streams(event({}), then=hangs)]
    waiting = asyncio.create_task(rig.complete(headers={"X-Request-Id": "chosen"}))
    await eventually(lambda: decode.seen)
    reader, _ = await rig.dial(stream=True)
    await reader.readuntil(b"data:")
    begun = decode.seen[1].headers["X-Request-Id"]
    for name in ("cmpl-chosen-0", f"cmpl-{begun}-0", ["x"], None):
        assert (await rig.post("/v1/metaserver", {"request_id": name})).error == (404, "unknown_request")
    assert prefill.seen == []
    waiting.cancel()


@only("layerwise")
async def test_decode_is_told_the_advertised_address(rig):
    _, decode = await rig.start(advertise="proxy.invalid:80/v1")
    decode.script.append(streams(event({})))
    await rig.complete()
    assert decode.seen[0].body["kv_transfer_params"]["metaserver"] == "http://proxy.invalid:80/v1/metaserver"


@only("bootstrap")
@streaming_or_not
@pytest.mark.parametrize(
    ("name", "given", "batch"),
    [
        ("text", "ab", False),
        ("text", ["a", "b"], True),
        ("input_ids", [1, 2], False),
        ("input_ids", [[1], [2]], True),
    ],
)
async def test_generate_has_a_room_for_each_item_and_joins_logprobs(rig, stream, name, given, batch):
    prefill, decode = await rig.start()
    reply = await rig.post("/generate", {name: given, "return_logprob": True, "stream": stream})
    items = reply.events if stream else reply.json if batch else [reply.json]
    assert [(item["text"], item["meta_info"]["input_token_logprobs"]) for item in items] == [
        (text_for(prompt), [[-1.5, prompt], [-1.5, "D"]]) for prompt in (given if batch else [given])
    ]
    assert prefill.seen[0].raw == decode.seen[0].raw


@only("bootstrap")
@pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize("odd", [{"meta_info": {"input_token_logprobs": 5}}, {"index": [0]}], ids=str)
async def test_logprobs_that_cannot_be_joined_are_a_502(rig, side, odd):
    for index, worker in enumerate(await rig.start(max_retries=0)):
        item = {"meta_info": {"input_token_logprobs": [1]}} | (odd if index == side else {})
        worker.always = streams(event(item), b"data: [DONE]\n\n")
    reply = await rig.post("/generate", {"text": "a", "return_logprob": True, "stream": True})
    assert reply.error == (502, "bad_worker_answer")
    await rig.settled()


@only("bootstrap")
async def test_a_batch_whose_samples_would_share_rooms_is_a_400(rig):
    await rig.start()
    for sampling in {"n": 2}, [{"n": 1}, {"n": 2}]:
        reply = await rig.post("/generate", {"text": ["a", "b"], "sampling_params": sampling})
        assert reply.error == (400, "invalid_request")
