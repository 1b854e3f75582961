"""Requests that a decode worker preempts and gives back."""

import asyncio
import json
import secrets
from typing import NamedTuple

import pytest
from support import eventually

from .fakes import answers, event, hangs, streams
from .preempting import HALVES, Model, spell
from .rig import COMPLETIONS, Reply, streaming_or_not, vllms_flows

chat_or_not = pytest.mark.parametrize("chat", [False, True], ids=["completion", "chat"])

CUT = {"index": 0, "text": "", "finish_reason": "stop", "stop_reason": "recomputed"}
DONE = b"data: [DONE]\n\n"
SAMPLED = {"temperature": 1}


class Said(NamedTuple):
    """All that a client makes of an answer."""

    text: list
    fields: dict
    finishes: list
    usage: dict


async def start(rig, decodes=1):
    await rig.start(1, decodes)
    rig.model = Model(rig)
    return rig.model


async def ask(rig, cuts=(), *, chat=False, stream=True, **fields):
    rig.model.cuts.extend(cuts)
    rig.model.begun.clear()
    rig.model.runs.clear()
    prompt = {"messages": [{"role": "user", "content": "Rivers?"}]} if chat else {"prompt": "Rivers:"}
    route = "/v1/chat/completions" if chat else COMPLETIONS
    async with rig.client.post(rig.url + route, json=prompt | {"stream": stream} | fields) as got:
        rig.model.begun.set()
        return Reply(got.status, got.headers, await got.read())


def said(reply):
    assert b"recomputed" not in reply.raw and b'"error"' not in reply.raw, reply.raw
    assert len({part["id"] for part in reply.parts}) == 1
    texts, fields, finishes = {}, {}, []
    for part in reply.parts:
        for choice in part["choices"]:
            delta = dict(choice.get("delta") or choice.get("message") or {})
            text = choice.get("text", delta.pop("content", ""))
            texts[choice["index"]] = texts.get(choice["index"], "") + text
            for call in delta.pop("tool_calls", ()):
                delta |= call["function"] | {"calls": [True] * ("id" in call)}
            delta["logprobs"] = [entry["token"] for entry in choice.get("logprobs", {}).get("content", ())]
            delta["prompt_ids"] = part.get("prompt_token_ids") or choice.get("prompt_token_ids")
            for name, value in (delta | {"ids": choice.get("token_ids")}).items():
                fields.setdefault((choice["index"], name), []).extend(value or ())
            finishes += filter(None, [choice.get("finish_reason")])
    return Said([texts[index] for index in sorted(texts)], fields, finishes, reply.parts[-1].get("usage"))


async def resumes(rig):
    counts = {name: await rig.metric("resumes_total", method=name) for name in ("continue", "replay")}
    return {name: count for name, count in counts.items() if count}


async def check_refused(rig, reply):
    *before, last = reply.events
    assert last["error"]["code"] == "preempted" and b'"recomputed"' not in reply.raw
    assert not any(choice.get("finish_reason") for part in before for choice in part["choices"])
    assert await rig.metric("failures_total", cause="preempted") == 1
    await rig.settled()


@vllms_flows
@streaming_or_not
@chat_or_not
async def test_the_client_gets_what_it_would_have_got_with_no_preemption(rig, stream, chat):
    await start(rig)
    whole = said(await ask(rig, chat=chat, stream=stream))
    reply = await ask(rig, [4, 0, 2, 7], chat=chat, stream=stream)
    assert said(reply) == whole
    assert len({part["created"] for part in reply.parts}) == 1
    assert await resumes(rig) == ({"continue": 4} if stream else {})
    await rig.settled()


@chat_or_not
async def test_a_sampled_stream_goes_on_from_its_own_tokens_within_its_limits(rig, chat):
    model = await start(rig)
    limit = {"max_completion_tokens" if chat else "max_tokens": 12, "min_tokens": 11}
    got = said(await ask(rig, [5, 3], chat=chat, stop=["never"], presence_penalty=0.0, **SAMPLED, **limit))
    (prompt, first), (second_prompt, second), (third_prompt, third) = model.runs
    assert (second_prompt, third_prompt) == (prompt + first, prompt + first + second)
    assert got.text == [spell(first + second + third)]
    assert (got.usage["completion_tokens"], got.usage["total_tokens"]) == (12, len(prompt) + 12)
    assert rig.decodes[0].seen[-1].body["min_tokens"] == 3
    assert got.fields[0, "ids"] == got.fields[0, "prompt_ids"] == []


@chat_or_not
async def test_a_client_that_asks_for_token_ids_gets_each_once(rig, chat):
    model = await start(rig)
    got = said(await ask(rig, [5], chat=chat, return_token_ids=True, **SAMPLED))
    (prompt, first), (_, second) = model.runs
    assert (got.fields[0, "prompt_ids"], got.fields[0, "ids"]) == (prompt, first + second)


STATEFUL = [
    {"presence_penalty": 0.5},
    {"frequency_penalty": 0.5},
    {"response_format": {"type": "json_object"}},
    {"tools": [{"type": "function"}]},
    {"bad_words": ["two words"]},
    {"echo": True, "logprobs": False},
    {"a_field_of_next_year": 0},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
]


@pytest.mark.parametrize("fields", STATEFUL, ids=lambda fields: next(iter(fields)))
async def test_what_a_longer_prompt_would_change_is_replayed_or_refused(rig, fields):
    model = await start(rig)
    fields = {"chat": True, "logprobs": True, "return_token_ids": True} | fields
    assert said(await ask(rig, [5], **fields)) == said(await ask(rig, **fields))
    await check_refused(rig, await ask(rig, [5], **fields, **SAMPLED))
    assert model.runs[0][0] == model.runs[1][0]
    assert await resumes(rig) == {"replay": 2}


async def test_a_seeded_stream_is_replayed(rig):
    await start(rig)
    assert said(await ask(rig, [5], seed=0, **SAMPLED)) == said(await ask(rig, seed=0, **SAMPLED))
    assert await resumes(rig) == {"replay": 1}


@pytest.mark.parametrize("trouble", ["stop", "character", "reasoning", "tool", "older", "no-detokenize"])
async def test_a_preemption_that_a_new_prompt_cannot_bridge_is_replayed(rig, trouble):
    model = await start(rig)
    fields = {"chat": True, "stop": [".zz"]} if trouble == "stop" else {"chat": True}
    if trouble == "character":
        model.forced = dict(enumerate(HALVES, 4))
    elif trouble == "reasoning":
        model.parser = lambda at, text, _: {
            "reasoning": text[: max(9 - at, 0)],
            "content": text[max(9 - at, 0) :],
        }
    elif trouble == "tool":
        model.parser = lambda at, text, run: {
            "tool_calls": [
                {"index": 0, "function": {"arguments": text} | ({} if at else {"name": "look"})}
                | ({} if at else {"id": f"call-{run}", "type": "function"})
            ]
        }
    elif trouble == "older":
        model.takes_chats_as_ids = False
    elif trouble == "no-detokenize":
        rig.decodes[0].detokenize = None
    assert said(await ask(rig, [5], **fields)) == said(await ask(rig, **fields))
    assert await resumes(rig) == {"replay": 1}


@vllms_flows
async def test_only_the_streams_of_a_vllm_decode_worker_are_asked_for_token_ids(rig):
    await start(rig)
    for stream in (False, True):
        await ask(rig, stream=stream)
    asked = [["return_token_ids" in seen.body for seen in fake.seen] for fake in rig.prefills + rig.decodes]
    assert asked == [[False, False], [False, True]]


@pytest.mark.parametrize("deltas", [["{}", '{"content":"a"}'], ['{"content":"a"}', "{}", "{}"]], ids=str)
async def test_a_client_sees_no_trace_of_token_ids_that_it_did_not_ask_for(rig, deltas):
    _, decode = await rig.start()
    form = 'data: {"choices":[{"delta":%s,"logprobs":null,"finish_reason":null,"token_ids":%s}]}\n\n'
    decode.script.append(streams(*[(form % (delta, "[7]")).encode() for delta in deltas], DONE))
    assert (await rig.complete(stream=True)).raw == (form % ('{"content":"a"}', "null")).encode() + DONE


@chat_or_not
@pytest.mark.parametrize("cuts", [[0], [4, 0], [0, 4, 0, 0, 2]], ids=str)
@pytest.mark.parametrize("usage", [False, True], ids=["bare", "usage"])
async def test_a_preemption_before_any_token_is_resumed_though_vllm_drops_its_event(rig, chat, cuts, usage):
    model = await start(rig)
    model.drops_early_cuts = True
    options = {"include_usage": usage}
    got = said(await ask(rig, cuts, chat=chat, max_tokens=12, stream_options=options, **SAMPLED))
    tokens = [token for _, answer in model.runs for token in answer]
    assert (got.text, got.finishes, len(tokens)) == ([spell(tokens)], ["length"], 12)
    await rig.settled()


@chat_or_not
async def test_a_stream_that_has_had_only_keep_alives_starts_again(rig, chat):
    model = await start(rig)
    model.keeps_alive = True
    whole = await ask(rig, chat=chat, return_token_ids=True)
    assert said(await ask(rig, [0, 3], chat=chat, return_token_ids=True)) == said(whole)


@vllms_flows
@streaming_or_not
async def test_each_of_several_choices_is_resumed_by_itself(rig, stream):
    await start(rig)
    fields = {"stream": stream, "prompt": ["a", "b"], "n": 2}
    assert said(await ask(rig, [3, None, 6, None, 1], **fields)) == said(await ask(rig, **fields))
    await rig.settled()


@streaming_or_not
async def test_resumes_are_bounded(rig, stream):
    model = await start(rig)
    assert said(await ask(rig, [1] * 8, stream=stream)).finishes == ["length"]
    reply = await ask(rig, [1] * 20, stream=stream)
    assert len(model.runs) == 9
    if stream:
        await check_refused(rig, reply)
    else:
        assert reply.error == (503, "preempted")


async def test_another_decode_worker_takes_over(rig):
    await start(rig, 2)
    assert said(await ask(rig, [3], prompt="a long prompt " * 100)).finishes == ["length"]
    assert [len(decode.seen) for decode in rig.decodes] == [1, 1]


async def cut_stream(rig, first, *afterwards):
    """A stream that is cut after `first`, with what the decode worker does next."""
    begun = asyncio.Event()

    async def cut(request, body):
        response = await streams(first)(request, body)
        await begun.wait()
        await response.write(event({"choices": [CUT]}) + DONE)
        return response

    rig.decodes[0].script += [cut, *afterwards]
    response = await rig.client.post(rig.url + COMPLETIONS, json={"prompt": "a", "stream": True})
    begun.set()
    return response


def text(words, **more):
    return event({"choices": [{"index": 0, "text": words, **more}]})


@pytest.mark.parametrize(
    ("again", "code"),
    [
        (streams(text("Ni", finish_reason="stop"), DONE), "preempted"),
        (streams(text("Ni"), DONE), "preempted"),
        (answers(400), "preempted"),
        (answers(200), "preempted"),
        (streams(text("Nile, ")), "worker_lost"),
        (streams(event({"choices": [{"delta": 1}]}), DONE), "bad_worker_answer"),
        (streams(event({"error": {"code": "its own"}}), DONE), "its own"),
    ],
)
async def test_a_resume_that_goes_wrong_ends_in_an_error_event(rig, again, code):
    await rig.start()
    got = await cut_stream(rig, text("Nile"), again)
    assert Reply(got.status, got.headers, await got.read()).events[-1]["error"]["code"] == code
    assert await rig.metric("failures_total") == 1
    await rig.until("worker_load", 0)


async def test_a_long_stream_is_kept_up_to_a_limit(rig):
    await rig.start()
    for nbytes, ending in (20_000, b'"more"'), (3 << 20, b'"preempted"'):
        first = b"".join(text(secrets.token_hex(500)) for _ in range(nbytes // 500))
        got = await cut_stream(rig, first, streams(first, text("more"), DONE))
        raw = await got.read()
        assert raw.startswith(first) and ending in raw[len(first) :].split(b"\n\n")[0]


async def test_a_client_that_leaves_during_a_resume_leaves_nothing_behind(rig):
    _, decode = await rig.start()
    got = await cut_stream(rig, text("Nile"), hangs)
    await eventually(lambda: len(decode.seen) == 2)
    got.close()
    await eventually(lambda: not decode.active and rig.caches.offers[1].outcome == "declined")
    await rig.until("in_flight", 0)


async def test_the_word_in_a_text_or_as_a_stop_string_is_no_preemption(rig):
    _, decode = await rig.start()
    quoting = text("recomputed") + text(json.dumps(CUT)) + DONE
    stopped = event({"choices": [CUT]}) + DONE
    decode.script += [streams(quoting), streams(stopped)]
    assert (await rig.complete(stream=True)).raw == quoting
    assert (await rig.complete(stream=True, stop="recomputed")).raw == stopped
    # In a fleet that is known to preempt, the two cannot be told apart.
    decode.script += [streams(stopped), decode.work, streams(stopped)]
    assert (await rig.complete(stream=True)).status == 200
    assert (await rig.complete(stream=True, stop=["recomputed"])).error == (503, "preempted")


BEGUN, COMMENT = text("Ni", finish_reason=None), b": keep-alive\n\n"


@pytest.mark.parametrize("sent", [BEGUN, BEGUN + COMMENT, BEGUN + BEGUN[:20], COMMENT])
async def test_a_stream_that_ends_in_good_order_but_mid_answer_is_an_error(rig, sent):
    _, decode = await rig.start(max_retries=0)
    decode.script.append(streams(sent))
    assert (await rig.complete(stream=True)).events[-1]["error"]["code"] == "worker_lost"


@pytest.mark.parametrize("tail", [text("le", finish_reason="stop"), DONE, DONE.strip()])
async def test_a_stream_that_has_any_kind_of_end_passes_unchanged(rig, tail):
    _, decode = await rig.start()
    decode.script.append(streams(BEGUN, tail))
    assert (await rig.complete(stream=True)).raw == BEGUN + tail
