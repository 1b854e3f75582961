"""No request is lost to a worker or a proxy that is stopping."""

import asyncio
import json

import pytest
from aiohttp import web
from support import eventually, still_pending
from support.ports import require_ipv6
from yarl import URL

from .fakes import MESSAGES, RESPONSES, streams, text_for
from .rig import COMPLETIONS, streaming_or_not
from .test_command import draining

CHAT = "/v1/chat/completions"
REQUESTS = {
    COMPLETIONS: {"prompt": [1, 2, 3]},
    CHAT: {"messages": [{"role": "user", "content": "hello"}]},
    RESPONSES: {"input": "hello"},
    MESSAGES: {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 4},
}


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def data(value):
    return f"data: {compact(value)}\n\n".encode()


def named(kind, **fields):
    return f"event: {kind}\n".encode() + data({"type": kind} | fields)


def aborts(tokens=0):
    """Answer as vLLM 0.36 does when its engine aborts a request. A stream has had no token."""
    choice = {"index": 0, "text": "", "finish_reason": "abort"}
    role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
    completion = {"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": tokens}}
    usage = {"input_tokens": 3, "output_tokens": tokens}
    tools = [{"parameters": {"default": {"usage": {"output_tokens": 0, "output_tokens_details": {}}}}}]
    response = {"id": "resp_1", "tools": tools, "usage": usage | {"output_tokens_details": {}}}
    message = {"type": "message", "content": [], "usage": usage}
    ending = data({"choices": [choice]}), b"data: [DONE]\n\n"
    whole = {COMPLETIONS: completion, CHAT: completion, RESPONSES: response, MESSAGES: message}
    events = {
        COMPLETIONS: ending,
        CHAT: (data({"choices": [role]}), *ending),
        RESPONSES: (named("response.created", response={}), named("response.completed", response=response)),
        MESSAGES: (
            named("message_start", message=message),
            named("message_delta", delta={"stop_reason": None}, usage=usage),
            named("message_stop"),
        ),
    }

    async def act(request, body):
        if body.get("stream"):
            return await streams(*events[request.path])(request, body)
        return web.json_response(whole[request.path], dumps=compact)

    return act


@streaming_or_not
@pytest.mark.parametrize("route", REQUESTS)
@pytest.mark.parametrize("role", ["prefills", "decodes"])
async def test_a_request_that_a_draining_vllm_aborts_goes_to_another_worker(rig, role, route, stream):
    await rig.start(2, 2)
    stopping, other = getattr(rig, role)
    stopping.always = aborts()
    reply = await rig.post(route, REQUESTS[route] | {"model": "m", "stream": stream})
    assert (len(stopping.seen), len(other.seen)) == (1, 1)
    assert reply.status == 200 and text_for(next(iter(REQUESTS[route].values())))[:3].encode() in reply.raw
    assert b"abort" not in reply.raw and await rig.metric("retries_total") == 1
    await rig.settled()


@pytest.mark.parametrize("flow", ["transfer-id", "layerwise"])
async def test_so_does_one_whose_decode_worker_is_already_waiting_for_that_prefill(rig, flow):
    await rig.start(2, 1, flow=flow)
    stopping, other = rig.prefills
    stopping.always = aborts()
    assert (await rig.complete()).texts == [text_for("hello")]
    assert (len(stopping.seen), len(other.seen)) == (1, 1)


@streaming_or_not
async def test_with_no_other_worker_the_client_gets_an_error_and_not_an_empty_answer(rig, stream):
    _, decode = await rig.start()
    decode.always = aborts()
    assert (await rig.complete(stream=stream)).error == (502, "worker_lost")
    assert await rig.outcomes() == ["declined"] * 4


@pytest.mark.parametrize("route", REQUESTS)
async def test_an_answer_that_was_aborted_after_some_tokens_is_passed_on(rig, route):
    _, decode = await rig.start()
    decode.always = aborts(tokens=2)
    assert (await rig.post(route, REQUESTS[route])).status == 200
    assert len(decode.seen) == 1


@pytest.mark.parametrize("processes", [1, 2])
async def test_a_drain_with_a_quiet_time_serves_whoever_still_comes_and_closes_their_connections(
    rig, processes
):
    prefill, decode = await rig.workers()
    workers = "--prefill", prefill.url, "--decode", decode.url
    process = await rig.command(*workers, "--drain-quiet", 1.5, "--workers", processes)
    assert "Connection" not in (await rig.complete()).headers

    async def held_stream():
        go, seen = asyncio.Event(), len(decode.seen)

        async def late(request, body):
            await go.wait()
            return await decode.work(request, body)

        decode.script.append(late)
        running = asyncio.create_task(rig.complete(stream=True))
        await eventually(lambda: len(decode.seen) > seen)
        return go, running

    # The second keeps the proxy from being idle, however slow the test is.
    (go, running), (last_go, last) = await held_stream(), await held_stream()
    process.terminate()
    await draining(rig)
    assert (await rig.get("/health")).status == 503
    assert await still_pending(running, seconds=1.6)
    go.set()
    assert (await running).texts == [text_for("hello")]
    # The stream began before the drain, so its client has kept the connection, and uses it again.
    for _ in range(2):
        reply = await rig.complete()
        assert (reply.texts, reply.headers["Connection"]) == ([text_for("hello")], "close")
    last_go.set()
    assert (await last).texts == [text_for("hello")]
    assert (await process.communicate(), process.returncode) == ((b"", b""), 0)


async def test_the_ipv6_wildcard_serves_both_families(rig):
    require_ipv6()
    await rig.start(listen="[::]:0")
    for host in ("127.0.0.1", "[::1]"):
        assert (await rig.get(f"http://{host}:{URL(rig.url).port}/health")).status == 200
