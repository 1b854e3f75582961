"""Which worker gets a request: by its load in tokens, and by what it has cached."""

import asyncio
import collections
import functools
import itertools
import random

import pytest
from support import eventually

from kvflow import InvalidArgumentError
from kvflow._native import PREFIX_BLOCK_NBYTES, Prefixes
from kvflow.proxy import Proxy
from kvflow.proxy.processes.shared import Shared

from .fakes import hangs, text_for
from .rig import every_flow, vllms_flows


def counts(fakes):
    return [len(fake.seen) for fake in fakes]


async def hang(rig, prompt):
    count = sum(fake.active for fake in rig.prefills) + 1
    await rig.dial(prompt=prompt)
    await eventually(lambda: sum(fake.active for fake in rig.prefills) == count)


async def test_a_busy_worker_is_passed_over(rig):
    _, busy = await rig.start(1, 2)
    busy.always = hangs
    await rig.dial()
    await eventually(lambda: busy.active)
    for _ in range(5):
        await rig.complete()
    assert counts(rig.decodes) == [1, 5]


async def test_a_load_is_the_tokens_that_are_not_cached(rig):
    await rig.start(2, 1)
    first, second = rig.prefills
    await rig.post("/v1/completions", {"prompt": "x" * 200_000})
    first.always = second.always = hangs
    await hang(rig, "x" * 200_000 + " and more")
    assert 0 < await rig.metric("worker_load", worker=first.name) < 400
    for prompt in "y" * 200_000, *"abcd":
        await hang(rig, prompt)
    assert (first.active, second.active) == (5, 1)
    assert await rig.metric("worker_load", worker=second.name) == pytest.approx(50_000, rel=0.01)


async def test_a_shared_prefix_keeps_to_its_worker_until_that_is_overloaded(rig):
    await rig.start(3, 1)
    for turn in range(4):
        for topic in "ab":
            await rig.complete(topic * 2000 + f" question {turn}")
    assert [{seen.body["prompt"][0] for seen in fake.seen} for fake in rig.prefills] == [{"a"}, {"b"}, set()]
    for prefill in rig.prefills:
        prefill.always = hangs
    for _ in range(60):
        await hang(rig, "c" * 2000)
    assert all(15 <= prefill.active <= 25 for prefill in rig.prefills)


@pytest.mark.parametrize("at_once", [1, 32])
async def test_chats_behind_a_long_system_prompt_stay_with_their_prefill_and_are_spread(rig, at_once):
    await rig.start(4, 1)
    rng, all_there = random.Random(0), asyncio.Barrier(at_once)
    system = {"role": "system", "content": rng.randbytes(50_000).hex()}
    chats = [[system] for _ in range(32)]

    async def together(request, body, prefill):
        await all_there.wait()
        return await prefill.work(request, body)

    async def ask(number, turn):
        chats[number].append({"role": "user", "content": f"Question {turn} of chat {number}"})
        await rig.post("/v1/chat/completions", {"messages": chats[number], "user": str(number)})
        chats[number].append({"role": "assistant", "content": "word " * (number * turn % 100)})

    for prefill in rig.prefills:
        prefill.always = functools.partial(together, prefill=prefill)
    for turn in range(4):
        numbers = rng.sample(range(32), 32)
        for first in range(0, 32, at_once):
            await asyncio.gather(*(ask(number, turn) for number in numbers[first : first + at_once]))
    turns = {
        (seen.body["user"], len(seen.body["messages"])): fake for fake in rig.prefills for seen in fake.seen
    }
    stayed = [fake is turns[user, length - 2] for (user, length), fake in turns.items() if length > 2]
    assert len(stayed) == 96 and sum(stayed) >= 0.9 * 96
    assert all(20 <= count <= 44 for count in counts(rig.prefills)), counts(rig.prefills)


@every_flow
async def test_a_prompt_goes_back_to_the_rank_that_has_seen_it(rig):
    prefill, _ = await rig.workers()
    rig.ranks = 3
    prefill.has(ranks=3)
    await rig.serve()
    ranks = collections.defaultdict(set)
    for topic in "abccbbaac":
        assert (await rig.complete(topic * 2000)).status == 200
        ranks[topic].add(prefill.seen[-1].headers["X-Data-Parallel-Rank"])
    assert ranks == {"a": {"0"}, "b": {"1"}, "c": {"2"}}


@pytest.mark.parametrize("loss", ["evicted", "flushed", "salted", None])
async def test_what_a_worker_cannot_still_have_does_not_draw_a_prompt(rig, loss):
    first, _ = await rig.workers(2, 1)
    for prefill in rig.prefills:
        prefill.has(cache_tokens=2000 if loss == "evicted" else 1 << 20)
    await rig.serve()
    for topic in "abcdefg":
        await rig.complete(topic * 4000)
    if loss == "flushed":
        await rig.post("/flush_cache", None)
    await rig.complete("a" * 4000, **{"cache_salt": "new"} if loss == "salted" else {})
    assert len(first.seen) == (4 if loss else 5)


def test_a_match_is_the_longest_remembered_prefix():
    rng, table = random.Random(1), Shared().prefixes
    caches = [(number, 0, 1) for number in range(1, 5)]
    seen = [[] for _ in caches]

    def expected(prompt):
        def common(other):
            return next(
                (at for at, pair in enumerate(zip(prompt, other, strict=False)) if pair[0] != pair[1]),
                min(len(prompt), len(other)),
            )

        blocks = [
            max(map(common, each), default=0) // PREFIX_BLOCK_NBYTES * PREFIX_BLOCK_NBYTES for each in seen
        ]
        ends = [max((len(other) for other in each if prompt.startswith(other)), default=0) for each in seen]
        return [
            max(block, end) if block == max(blocks) > 0 else block
            for block, end in zip(blocks, ends, strict=True)
        ]

    prompts = [b""]
    for _ in range(150):
        earlier = rng.choice(prompts)
        prompt = earlier[: rng.choice([None, rng.randint(0, len(earlier))])] + rng.randbytes(
            rng.randrange(600)
        )
        cuts = sorted(rng.randint(0, len(prompt)) for _ in range(3))
        parts = [prompt[start:end] for start, end in itertools.pairwise([0, *cuts, None])]
        assert Prefixes(table, parts).match(caches) == expected(prompt)
        Prefixes(table, [prompt]).remember(caches[at := rng.randrange(4)])
        seen[at].append(prompt)
        prompts.append(prompt)


@vllms_flows
async def test_short_prompts_can_go_straight_to_decode(rig):
    prefill, decode = await rig.start(min_prefill_tokens=100)
    decode.prefills_alone = True
    for prompt, prefills in ("x" * 300, 0), ("x" * 500, 1):
        assert (await rig.complete(prompt)).texts == [text_for(prompt)]
        assert len(prefill.seen) == prefills


@vllms_flows
async def test_while_no_prefill_is_up_all_can_go_straight_to_decode_and_that_is_seen(rig, caplog):
    prefill, decode = await rig.start(prefill_optional=True, health_interval=0.01)
    decode.prefills_alone = True
    await prefill.stop()
    for _ in range(2):  # Before it is ejected, and after.
        assert (await rig.complete()).texts == [text_for("hello")]
        await rig.until("worker_ready", 0, role="prefill")
    assert (await rig.get("/health")).status == 200
    assert await rig.metric("skipped_prefills_total", cause="no_prefill_worker") == 2
    assert "decode does without" in caplog.text
    await prefill.start()
    await rig.until("worker_ready", 1, role="prefill")
    assert (await rig.complete()).status == 200 and len(prefill.seen) == 1


def test_sglangs_decode_cannot_do_without_prefill():
    with pytest.raises(InvalidArgumentError, match="SGLang's decode"):
        Proxy(flow="bootstrap", prefill_optional=True)
