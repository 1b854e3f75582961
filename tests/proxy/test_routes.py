"""The routes beside completions and chats, through the clients that people use."""

import asyncio

import anthropic
import openai
import pytest
from support import eventually

from kvflow.proxy.protocols import PASSING

from .fakes import MESSAGES, RESPONSES, answers, dies, event, hangs, named, streams, text_for
from .rig import COMPLETIONS, every_flow, only, streaming_or_not, vllms_flows

CHAT = [{"role": "user", "content": "hello"}]


async def openai_client(rig):
    return await rig.stack.enter_async_context(
        openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key="k", max_retries=0)
    )


async def anthropic_client(rig, key="k"):
    return await rig.stack.enter_async_context(
        anthropic.AsyncAnthropic(base_url=rig.url, api_key=key, max_retries=0)
    )


async def message(client, stream=False):
    asked = {"model": "m", "messages": CHAT, "max_tokens": 9}
    if not stream:
        return await client.messages.create(**asked)
    async with client.messages.stream(**asked) as events:
        return await events.get_final_message()


@every_flow
@streaming_or_not
async def test_a_response_is_handed_over_and_has_prefills_cached_tokens(rig, stream):
    prefill, _ = await rig.start()
    prefill.cached = 2
    got = await (await openai_client(rig)).responses.create(model="m", input="hello", stream=stream)
    response = [each async for each in got][-1].response if stream else got
    assert (response.output_text, response.usage.input_tokens_details.cached_tokens) == (text_for("hello"), 2)
    await rig.settled()


@every_flow
@streaming_or_not
async def test_a_message_is_handed_over_and_has_prefills_cached_tokens(rig, stream):
    prefill, _ = await rig.start()
    prefill.cached = 2
    got = await message(await anthropic_client(rig), stream)
    assert got.content[0].text == text_for(CHAT)
    assert (got.usage.input_tokens, got.usage.cache_read_input_tokens) == (5, 2)
    await rig.settled()


async def test_anthropics_key_is_checked_and_stays_in_the_proxy(rig):
    workers = await rig.start(api_key="outer", worker_api_key="inner")
    with pytest.raises(anthropic.AuthenticationError) as refused:
        await message(await anthropic_client(rig, "wrong"))
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )
    await message(await anthropic_client(rig, "outer"))
    for [seen] in (worker.seen for worker in workers):
        assert seen.headers["Authorization"] == "Bearer inner" and "outer" not in str(seen.headers)


async def test_anthropics_key_reaches_workers_in_the_header_that_they_read(rig):
    prefill, _ = await rig.start()
    await message(await anthropic_client(rig, "theirs"))
    assert prefill.seen[0].headers["Authorization"] == "Bearer theirs"


@pytest.mark.parametrize("end", [dies, None], ids=["dies", "ends"])
async def test_a_stream_that_breaks_off_raises_in_each_protocols_client(rig, end):
    _, decode = await rig.start()
    start = named("message_start", message={"content": [], "usage": {}})
    decode.script.append(
        streams(start, named("content_block_start", index=0, content_block={"type": "text"}), then=end)
    )
    with pytest.raises(anthropic.APIStatusError, match="stopped before the end"):
        await message(await anthropic_client(rig), stream=True)
    decode.always = streams(named("response.output_text.delta", delta="a", sequence_number=7), then=end)
    with pytest.raises(openai.APIError, match="stopped before the end"):
        async for _ in await (await openai_client(rig)).responses.create(model="m", input="a", stream=True):
            pass
    raw = (await rig.post(RESPONSES, {"input": "a", "stream": True})).raw
    assert b"event: error\n" in raw and b'"sequence_number":8' in raw and b"[DONE]" not in raw


@vllms_flows
@streaming_or_not
async def test_a_stored_response_is_found_again_also_by_another_proxy(rig, stream):
    prefill, _ = await rig.start(1, 3)
    client, ids = await openai_client(rig), []
    for decode in rig.decodes:
        decode.prefills_alone = True
        got = await client.responses.create(model="m", input=decode.name, stream=stream)
        ids.append([each async for each in got][-1].response.id if stream else got.id)
    for asks in 1, 3:
        for decode, id in reversed(list(zip(rig.decodes, ids, strict=True))):
            assert (await client.responses.retrieve(id)).output_text == text_for(decode.name)
            assert sum(bool(each.asked[f"{RESPONSES}/{id}"]) for each in rig.decodes) == asks
            await client.responses.create(model="m", input="more", previous_response_id=id)
            assert decode.seen[-1].body["previous_response_id"] == id
            decode.info[f"{RESPONSES}/{id}/cancel"] = {"id": id, "status": "cancelled"}
            assert (await client.responses.cancel(id)).status == "cancelled"
        await rig.serve()
        client = await openai_client(rig)
    assert len(prefill.seen) == 3


async def test_a_response_that_no_worker_has_is_a_404_unless_one_could_not_be_asked(rig):
    _, decode = await rig.start(1, 2)
    assert (await rig.get(f"{RESPONSES}/resp_1")).status == 404
    for previous in "resp_1", "../../server_info", 5:
        assert (await rig.post(RESPONSES, {"input": "a", "previous_response_id": previous})).status == 404
    await decode.stop()
    assert (await rig.get(f"{RESPONSES}/resp_1")).error == (502, "worker_unreachable")


@vllms_flows
async def test_a_background_response_is_handed_over_only_where_that_outlasts_its_answer(rig, flow):
    prefill, decode = await rig.start()
    decode.prefills_alone = True
    assert (await rig.post(RESPONSES, {"input": "a", "background": True})).status == 200
    assert len(prefill.seen) == (flow == "pull")


async def test_routes_that_generate_nothing_pass_to_one_worker(rig):
    prefill, decode = await rig.start()
    for method, route in PASSING:
        prefill.info[route] = decode.info[route] = {"from": route}
        body = {"model": "m", "kv_transfer_params": "forged"} if method == "POST" else None
        assert (await rig.request(method, route, json=body)).json == {"from": route}
    assert {seen.raw for seen in prefill.seen} == {b'{"model":"m"}'} and decode.seen == []
    await prefill.stop()
    assert (await rig.post("/tokenize", {})).json == {"from": "/tokenize"}


@every_flow
async def test_a_workers_administrative_routes_are_not_opened(rig):
    workers = await rig.start()
    before = [worker.asked.copy() for worker in workers]
    for route in (
        *("/server_info", "/get_server_info", "/update_weights_from_disk", "/collective_rpc", "/sleep"),
        *(
            "/v1/load_lora_adapter",
            "/start_profile",
            "/v1/responses/%2e%2e%2f%2e%2e%2fserver_info",
            "/tokenize/../sleep",
        ),
    ):
        for method in "GET", "POST":
            assert (await rig.request(method, route)).error == (404, "not_found"), route
    assert [worker.asked for worker in workers] == before


@pytest.mark.parametrize("flow", ["pull", "bootstrap"])
async def test_a_flush_by_either_name_works_on_either_engine(rig):
    workers = await rig.start()
    for route in "/reset_prefix_cache", "/flush_cache":
        assert (await rig.post(route, None)).json == {"status": "ok"}
    assert [len(worker.resets) for worker in workers] == [2, 2]
    workers[0].reset_works = False
    assert (await rig.post("/flush_cache", None)).json["failed"] == [workers[0].name]


async def test_a_vllm_that_cannot_flush_is_told_how(rig):
    prefill, _ = await rig.start()
    prefill.reset_works = None
    assert "VLLM_SERVER_DEV_MODE=1" in (await rig.post("/flush_cache", None)).json["error"]["message"]


@vllms_flows
async def test_an_abort_ends_just_the_requests_that_it_names(rig):
    _, decode = await rig.start()
    decode.script += [streams(event({"id": "its-own"}), then=hangs), hangs, hangs, hangs]
    reader, _ = await rig.dial(stream=True)
    await reader.readuntil(b"its-own")
    waiting = [asyncio.create_task(rig.complete(headers={"X-Request-Id": name})) for name in "abc"]
    await eventually(lambda: decode.active == 4)
    assert (await rig.post("/abort_requests", {"request_ids": ["its-own", "a", "z"]})).json["aborted"] == 2
    await reader.readuntil(b'"aborted"')
    assert (await waiting[0]).error == (499, "aborted")
    assert (await rig.post("/abort_request", {"rid": "cmpl-b"})).json["aborted"] == 1
    assert (await rig.post("/abort_request", {})).error == (400, "invalid_request")
    for body in {"rid": ""}, {"rid": 5}, {"request_ids": "c"}, {"request_id": "c"}, {"abort_all": False}:
        for route in "/abort_request", "/abort_requests":
            assert (await rig.post(route, body)).error == (400, "invalid_request")
    assert (await rig.post("/abort_request", {"abort_all": True})).json["aborted"] == 1
    assert [reply.status for reply in await asyncio.gather(*waiting)] == [499] * 3
    await rig.settled()


@only("bootstrap")
@pytest.mark.parametrize("rid", ["mine", '我的 "own"'])
async def test_sglang_is_told_of_an_abort_and_its_error_is_not_retried(rig, rid):
    await rig.start(1, 2)

    async def until_aborted(request, body):
        await eventually(lambda: all(fake.aborts for fake in rig.prefills + rig.decodes))
        return await answers(500)(request, body)

    rig.decodes[0].always = until_aborted
    waiting = asyncio.create_task(rig.complete(rid=rid))
    await eventually(lambda: rig.decodes[0].active)
    assert (await rig.post("/abort_request", {"rid": rid})).json["aborted"] == 1
    assert (await waiting).error == (499, "aborted")
    assert rig.prefills[0].aborts == [{"rid": rid}] and rig.decodes[1].seen == []
    assert await rig.metric("worker_errors_total") == 0


async def test_an_error_on_anthropics_routes_is_in_its_format(rig):
    await rig.start()
    for route in MESSAGES, f"{MESSAGES}/count_tokens":
        error = (await rig.request("POST", route, data=b"{")).json
        assert (error["type"], error["error"]["type"]) == ("error", "invalid_request_error")
    assert "type" not in (await rig.request("POST", COMPLETIONS, data=b"{")).json
