"""The answer is the one that a single server would give. tests/integrations does so with real engines."""

import asyncio

import pytest
from aiohttp import web

from .fakes import answers, event, streams, text_for
from .rig import COMPLETIONS, every_flow, only, streaming_or_not, vllms_flows

RANK = "X-Data-Parallel-Rank"
DONE = b"data: [DONE]\n\n"


def with_usage(stream):
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {}


def cached_in(reply):
    return reply.parts[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]


@every_flow
@streaming_or_not
async def test_cached_tokens_are_prefills_even_if_it_answers_last(rig, flow, stream):
    prefill, _ = await rig.start()
    prefill.cached = 2

    async def late(request, body):
        response = await prefill.work(request, body)
        await asyncio.sleep(0.05)
        return response

    if not (flow == "bootstrap" and stream):
        prefill.always = late
    assert cached_in(await rig.complete(**with_usage(stream))) == 2
    assert cached_in(await rig.complete(["a", "b"], n=2, **with_usage(stream))) == 4


async def test_a_retry_does_not_count_its_own_first_prefill_as_cached(rig):
    prefill, broken = await rig.start(1, 2)
    prefill.cached = 0

    async def fail(request, body):
        prefill.cached = 6
        return await answers(500)(request, body)

    broken.always = fail
    assert cached_in(await rig.complete()) == 0 and len(prefill.seen) == 2


@vllms_flows
@pytest.mark.parametrize("fields", [{"prompt_logprobs": 0}, {"echo": True, "logprobs": 0}], ids=str)
async def test_for_the_prompts_logprobs_vllms_decode_computes_the_prompt(rig, fields):
    prefill, decode = await rig.start()
    decode.prefills_alone = True
    assert (await rig.complete(**fields)).texts == [text_for("hello")]
    assert prefill.seen == []


@only("bootstrap")
@streaming_or_not
async def test_an_echo_from_sglang_has_the_prompts_logprobs(rig, stream):
    def says(*parts):
        messages = [{"choices": [{"index": 0, "logprobs": {"tokens": list(part)}}]} for part in parts]
        whole = {"choices": [{"index": 0, "logprobs": {"tokens": list("".join(parts))}}]}

        async def act(request, body):
            return (
                await streams(*map(event, messages), DONE)(request, body)
                if stream
                else web.json_response(whole)
            )

        return act

    prefill, decode = await rig.start()
    prefill.always, decode.always = says("abcX"), says("X", "YZ")
    reply = await rig.complete(echo=True, logprobs=1, stream=stream)
    assert [token for part in reply.parts for token in part["choices"][0]["logprobs"]["tokens"]] == list(
        "abcXYZ"
    )


@only("bootstrap")
async def test_the_parts_of_a_split_request_are_valid_for_the_engine(rig):
    prefill, _ = await rig.start()

    async def parts(prompt, **fields):
        prefill.seen.clear()
        assert (await rig.complete(prompt, **fields)).status == 200
        return [seen.body for seen in sorted(prefill.seen, key=lambda seen: seen.headers["X-Request-Id"])]

    assert [(part["rid"], "best_of" in part) for part in await parts("a", n=2, rid="r", best_of=2)] == [
        ("r", False),
        ("r_1", False),
    ]
    lists = {name: [f"{name}-a", f"{name}-b"] for name in ("rid", "lora_path", "extra_key", "cache_salt")}
    for part in await parts(["a", "b"], **lists):
        assert [part[name] for name in lists] == [f"{name}-{part['prompt']}" for name in lists]
    assert len({part["rid"] for part in await parts(["a", "b"], n=2, **lists)}) == 4
    assert [part["seed"] for part in await parts("a", n=2, seed=-1)] == [-1, -1]
    for fields in {"rid": ["only one"]}, {"best_of": 3}:
        assert (await rig.complete(["a", "b"], **fields)).error == (400, "invalid_request")


@every_flow
async def test_a_chosen_rank_is_honoured_by_each_worker_that_has_it(rig, flow):
    prefill, decode = await rig.workers()
    rig.ranks = 4
    prefill.has(ranks=4)
    decode.has(ranks=2)
    await rig.serve()
    for rank, on_decode in ("1", "1"), ("3", None):
        assert (await rig.complete(headers={RANK: rank})).texts == [text_for("hello")]
        assert (prefill.seen[-1].headers[RANK], decode.seen[-1].headers.get(RANK)) == (rank, on_decode)
    if flow == "bootstrap":
        await rig.post("/generate", {"text": "a", "routed_dp_rank": 2})
        assert prefill.seen[-1].body["routed_dp_rank"] == decode.seen[-1].body["disagg_prefill_dp_rank"] == 2
        assert "routed_dp_rank" not in decode.seen[-1].body
    for rank in "4", "-1", "one", "1.5":
        assert (await rig.post(COMPLETIONS, {"prompt": "a"}, headers={RANK: rank})).error == (
            400,
            "invalid_request",
        )


async def test_a_chosen_rank_passes_to_workers_that_do_not_say_how_many_they_have(rig):
    workers = await rig.start()
    await rig.complete(headers={RANK: "2"})
    assert [worker.seen[0].headers[RANK] for worker in workers] == ["2", "2"]
