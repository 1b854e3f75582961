"""Talking to real SGLang servers, and checking them against one that serves alone."""

import asyncio
import functools
from collections import Counter

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from ..differences import post
from ..vllm import clients
from ..vllm.clients import WAIT_TIMEOUT, fresh, scrape, stack

from common import sglang  # isort: skip

OUTPUT_TOKENS = 6
# Less than the 30 s for which SGLang's own back ends hold the pages of a failed hand-off.
FREE_TIMEOUT = 20


def new_stack(logs):
    sglang.install()
    return stack.Stack(logs)


def request(prompt, salt=None, max_tokens=OUTPUT_TOKENS, **fields):
    sampling = {"temperature": 0, "max_new_tokens": max_tokens, "ignore_eos": True}
    given = "text" if isinstance(prompt, str) else "input_ids"
    return {given: prompt, "sampling_params": sampling, "cache_salt": salt or fresh(), **fields}


async def generate(server, prompt, salt=None, **fields):
    status, [answer] = await post(server, "/generate", request(prompt, salt, return_logprob=True, **fields))
    assert status == 200, answer
    return answer


async def metrics(server):
    """SGLang's own, summed over its ranks, by name and by "name kind" or "name mode"."""
    found, families = Counter(), text_string_to_metric_families(await scrape(server))
    for sample in (sample for family in families for sample in family.samples):
        name = sample.name.removeprefix("sglang:").removesuffix("_total")
        found[f"{name} {sample.labels.get('kind') or sample.labels.get('mode', '')}".strip()] += sample.value
    return found


async def used_tokens(server):
    async with aiohttp.request("GET", f"{server.url}/v1/loads", raise_for_status=True) as response:
        return sum(load["num_used_tokens"] for load in (await response.json())["loads"])


async def until(condition, timeout=WAIT_TIMEOUT):
    async with asyncio.timeout(timeout):
        while not await condition():
            await asyncio.sleep(0.05)


async def idle(*servers):
    """Wait until they hold no page."""

    async def all_free():
        return not any([await used_tokens(server) for server in servers])

    await until(all_free, FREE_TIMEOUT)


counting = functools.partial(clients.counting, metrics=metrics, idle=idle)


def check_same(served, expected):
    """Log-probabilities show a few wrong bytes that the tokens would not."""
    assert served["output_ids"] == expected["output_ids"]
    pairs = zip(*(each["meta_info"]["output_token_logprobs"] for each in (served, expected)), strict=True)
    assert all(abs(ours[0] - theirs[0]) < 1e-3 for ours, theirs in pairs)


async def check_handoff(proxy, prefill, decode, alone, prompts, **fields):
    """All at once give one server's answers, and decode prefills nothing. Gives decode's new counts."""
    async with counting(decode) as grown:
        served = await asyncio.gather(*(generate(proxy, prompt, **fields) for prompt in prompts))
    assert grown["realtime_tokens decode"] > 0 == grown["realtime_tokens prefill_compute"]
    await idle(prefill)
    for answer, prompt in zip(served, prompts, strict=True):
        check_same(answer, await generate(alone, prompt))
    return grown
