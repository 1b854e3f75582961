"""Requests that kvflow's connector gives back, since its decode worker will not prefill them."""

import pytest
from aiohttp import web

from kvflow.integrations.vllm import refusals

from .fakes import event, streams, text_for
from .rig import streaming_or_not
from .test_resuming import DONE, ask, chat_or_not, resumes, said, start

RESTART = refusals.needs_new_prefill('the offer of "prefill" has ended (expired)')


def error_of(refusal):
    return {"error": {"message": refusal.message, "type": "Error", "param": None, "code": refusal.status}}


def refuses(refusal):
    async def act(request, body):
        if body.get("stream"):
            return await streams(event(error_of(refusal)), DONE)(request, body)
        return web.json_response(error_of(refusal), status=refusal.status)

    return act


@streaming_or_not
async def test_it_starts_again_from_another_prefill_even_with_one_decode_worker(rig, stream):
    _, decode = await rig.start(2, 1)
    decode.script.append(refuses(RESTART))
    prompt = "long enough to keep to its worker " * 10
    assert (await rig.complete(prompt, stream=stream)).texts == [text_for(prompt)]
    assert [len(prefill.seen) for prefill in rig.prefills] == [1, 1]
    assert await rig.outcomes() == ["declined", "done"]


@streaming_or_not
async def test_the_client_gets_the_cause_when_the_retries_are_spent(rig, stream):
    _, decode = await rig.start(max_retries=2)
    decode.always = refuses(RESTART)
    reply = await rig.complete(stream=stream)
    assert (reply.status, reply.json) == (503, error_of(RESTART))
    assert await rig.outcomes() == ["declined"] * 3


@streaming_or_not
@pytest.mark.parametrize(
    "refusal", [refusals.not_handed_over(), refusals.incompatible("int8")], ids=["400", "500"]
)
async def test_what_a_new_prefill_would_not_cure_reaches_the_client_at_once(rig, stream, refusal):
    _, decode = await rig.start()
    decode.always = refuses(refusal)
    reply = await rig.complete(stream=stream)
    assert (reply.events if stream else [reply.json]) == [error_of(refusal)]
    assert await rig.outcomes() == ["declined"]


@chat_or_not
@pytest.mark.parametrize(
    ("fields", "method"), [({}, "continue"), ({"seed": 1}, "replay")], ids=["ids", "seed"]
)
async def test_a_stream_that_has_begun_is_resumed(rig, chat, fields, method):
    model = await start(rig)
    model.error = event(error_of(RESTART))
    whole = said(await ask(rig, chat=chat, **fields))
    assert said(await ask(rig, [4], chat=chat, **fields))[:3] == whole[:3]
    assert await resumes(rig) == {method: 1}
    await rig.settled()


@streaming_or_not
async def test_a_model_that_says_the_error_is_not_taken_for_it(rig, stream):
    _, decode = await rig.start()
    answer = {"choices": [{"index": 0, "text": event(error_of(RESTART)).decode()}]}

    async def says(request, body):
        return await streams(event(answer), DONE)(request, body) if stream else web.json_response(answer)

    decode.always = says
    assert (await rig.complete(stream=stream)).parts == [answer]
