"""An error inside a stream is an error: it is counted, logged, routed around and, if it can be, retried."""

import asyncio

import pytest
from support import eventually

from .fakes import MESSAGES, RESPONSES, event, hangs, named, streams, text_for
from .rig import COMPLETIONS, every_flow, only

CHAT = "/v1/chat/completions"
DONE = b"data: [DONE]\n\n"
WORD = event({"choices": [{"index": 0, "text": "a"}]})
ROLE = event(
    {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}]}
)
BROKEN = event({"error": {"message": "Internal server error", "code": 500}})
ASKED = {"prompt": "hello", "messages": "hello", "input": "hello", "max_tokens": 9, "stream": True}

# For each route: what comes before the first token, a token, and an error.
PARTS = {
    COMPLETIONS: (b"", WORD, BROKEN + DONE),
    CHAT: (ROLE, WORD, BROKEN + DONE),
    RESPONSES: (
        named("response.created", response={"error": None}),
        named("response.output_text.delta", delta="a"),
        named("response.failed", response={"error": {"code": "server_error"}}),
    ),
    MESSAGES: (
        named("message_start", message={}),
        named("content_block_delta", delta={"text": "a"}),
        named("error", error={"type": "api_error", "message": "broken"}),
    ),
}
every_route = pytest.mark.parametrize("route", PARTS)


def slowly(*chunks):
    """Each in a read of its own, mostly."""

    async def act(request, body):
        response = await streams()(request, body)
        for chunk in filter(None, chunks):
            await response.write(chunk)
            await asyncio.sleep(0.002)
        return response

    return act


@every_flow
@every_route
async def test_an_error_before_the_first_token_starts_the_request_again_elsewhere(rig, route, caplog):
    _, broken = await rig.start(1, 2)
    opening, _, error = PARTS[route]
    broken.always = slowly(b": keep-alive\n\n", opening, error)
    for _ in range(20):
        reply = await rig.post(route, ASKED)
        assert text_for("hello").split()[0].encode() in reply.raw and error not in reply.raw
        assert not opening or opening not in reply.raw
    assert len(broken.seen) == await rig.metric("worker_errors_total", worker=broken.name) == 1
    assert await rig.metric("requests_total", status="200") == 20
    assert f"{broken.name} answered 500 in a stream" in caplog.text
    await rig.settled()


@every_route
async def test_an_error_after_a_token_reaches_the_client_and_turns_traffic_away(rig, route, caplog):
    _, broken = await rig.start(1, 4)
    broken.always = slowly(*PARTS[route])
    replies = [await rig.post(route, ASKED) for _ in range(40)]
    assert replies[0].raw == b"".join(PARTS[route]) and len(broken.seen) == 1
    assert await rig.metric("requests_total", status="500") == await rig.metric("failures_total") == 1
    assert "a stream broke off" in caplog.text


async def test_a_broken_worker_that_looks_idle_does_not_draw_a_busy_fleets_traffic(rig):
    _, broken = await rig.start(1, 4)
    broken.always = streams(WORD, BROKEN, DONE)
    for decode in rig.decodes[1:]:
        decode.always = streams(WORD, then=hangs)
    for _ in range(200):
        reader, _ = await rig.dial(stream=True)
        await reader.readuntil(WORD)
    await eventually(lambda: not broken.active)
    assert len(broken.seen) == 2


@every_route
async def test_with_nowhere_else_to_go_the_client_gets_the_workers_own_stream(rig, route):
    _, decode = await rig.start()
    opening, _, error = PARTS[route]
    decode.always = streams(opening + error)
    reply = await rig.post(route, ASKED)
    assert (reply.status, reply.raw) == (200, opening + error)
    assert await rig.metric("requests_total", status="500") == 1
    assert await rig.outcomes() == ["declined"]


async def test_an_error_that_is_the_clients_fault_is_not_retried_or_held_against_the_worker(rig):
    await rig.start(1, 2)
    refusals = {
        COMPLETIONS: event({"error": {"message": "too long", "code": 400}}) + DONE,
        MESSAGES: named("error", error={"type": "invalid_request_error", "message": "too long"}),
        RESPONSES: named("response.failed", response={"error": {"code": "invalid_prompt"}}),
    }
    for route, refusal in refusals.items():
        for decode in rig.decodes:
            decode.always = streams(refusal)
        assert (await rig.post(route, ASKED)).raw == refusal
    assert await rig.metric("requests_total", status="400") == 3
    assert (await rig.post("/detokenize", {"model": "m"})).status == 404
    assert await rig.metric("retries_total") == await rig.metric("worker_errors_total") == 0


async def test_a_model_that_says_an_error_is_not_taken_for_one(rig):
    _, decode = await rig.start()
    quoting = event({"error": None, "choices": [{"index": 0, "text": f"\n{BROKEN.decode()}"}]}) + DONE
    decode.always = streams(quoting)
    assert (await rig.complete(stream=True)).raw == quoting
    assert await rig.metric("failures_total") == 0


@only("bootstrap")
async def test_an_error_in_prefills_stream_does_not_leave_decode_waiting(rig):
    broken, _ = await rig.start(2, 1)
    aborted = event(
        {"meta_info": {"finish_reason": {"type": "abort", "message": "lost", "status_code": 500}}}
    )
    broken.always = streams(aborted, DONE)
    reply = await rig.post("/generate", {"text": "a", "stream": True})
    assert reply.events[0]["text"] == text_for("a")
    assert await rig.metric("worker_errors_total", worker=broken.name) == 1
