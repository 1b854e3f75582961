"""Talking to real vLLM servers, and checking them against themselves."""

import asyncio
import contextlib
import secrets
import sys
import tomllib
import warnings
from collections import Counter
from pathlib import Path

import aiohttp
import openai
from prometheus_client.parser import text_string_to_metric_families

EXAMPLES = Path(__file__).parents[3] / "examples"
sys.path.append(str(EXAMPLES))

from common import stack  # noqa: E402

GPT2 = "distilbert/distilgpt2"
WAIT_TIMEOUT = 120
OUTPUT_TOKENS = 6


def declared_plugins():
    """The plug-ins that vLLM finds once kvflow is installed."""
    project = tomllib.loads((EXAMPLES.parent / "pyproject.toml").read_text())["project"]
    return project["entry-points"]["vllm.general_plugins"]


def fresh():
    """A `cache_salt` that no prefix cache and no store has seen."""
    return secrets.token_hex(8)


def shelves(count, first=1):
    """About 10 tokens for each shelf. The answer lies early in the prompt."""
    facts = " ".join(f"Shelf {shelf} holds {shelf * 7 % 31} boxes." for shelf in range(first, first + count))
    return f"{facts} As we said, shelf {first} holds"


async def answer(server, prompt, salt=None, *, stream=False, max_tokens=OUTPUT_TOKENS, params=None, **fields):
    """The chunks of an answer to text or tokens, or to a list of chat messages."""
    extra = {"cache_salt": salt or fresh(), "return_token_ids": True, "ignore_eos": True}
    fields |= {"model": "model", "temperature": 0, "max_tokens": max_tokens, "stream": stream}
    fields["extra_body"] = extra | ({"kv_transfer_params": params} if params else {})
    url = f"{server.url}/v1"
    async with openai.AsyncOpenAI(
        base_url=url, api_key="none", max_retries=0, timeout=WAIT_TIMEOUT
    ) as client:
        if isinstance(prompt[0], dict):
            reply = await client.chat.completions.create(messages=prompt, **fields)
        else:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                asking = client.completions.create(prompt=prompt, **fields)
            reply = await asking
        return [chunk async for chunk in reply] if stream else [reply]


async def tokens(server, prompt, salt=None, **fields):
    chunks = await answer(server, prompt, salt, **fields)
    found = [token for chunk in chunks for token in getattr(chunk.choices[0], "token_ids", None) or ()]
    assert len(found) == fields.get("max_tokens", OUTPUT_TOKENS)
    return found


async def receipt(prefill, prompt, salt):
    """What the proxy would pass on to decode."""
    [reply] = await answer(prefill, prompt, salt, max_tokens=1, params={"do_remote_decode": True})
    return reply.kv_transfer_params


def lost(params):
    """The same receipt, as if prefill had restarted since. Its load fails, and may be recomputed."""
    ticket = params["kvflow_tickets"][0]
    incarnation = ticket.removeprefix("kvflow:").partition("@")[0]
    return params | {"kvflow_tickets": [ticket.replace(incarnation, "0" * len(incarnation), 1)]}


async def scrape(server):
    async with aiohttp.ClientSession() as session, session.get(f"{server.url}/metrics") as response:
        return await response.text()


async def metrics(server):
    """By name, and by name with a `source` or `kind`; and its prompt tokens, by where their KV came from."""
    found, families = Counter(), text_string_to_metric_families(await scrape(server))
    for sample in (sample for family in families for sample in family.samples):
        by_source = sample.name == "vllm:prompt_tokens_by_source_total"
        found[sample.labels["source"] if by_source else sample.name.removeprefix("vllm:")] += sample.value
        if label := sample.labels.get("source") or sample.labels.get("kind"):
            found[sample.name.removeprefix("vllm:"), label] += sample.value
    return found


async def until(server, condition):
    async with asyncio.timeout(WAIT_TIMEOUT):
        while not condition(found := await metrics(server)):
            await asyncio.sleep(0.05)
    return found


async def idle(*servers):
    """Wait until they hold no block. No offer may have been left to expire."""
    for server in servers:
        busy = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
        await until(server, lambda found, busy=busy: not any(found[name] for name in busy))
        assert "Nobody fetched" not in server.log.read_text()


@contextlib.asynccontextmanager
async def counting(server, metrics=metrics, idle=idle):
    """Gives a Counter that ends up with the growth of the server's metrics."""
    grown, before = Counter(), await metrics(server)
    yield grown
    await idle(server)
    grown.update(await metrics(server) - before)


async def check_handoff(proxy, prefill, decode, prompts, **fields):
    """All at once give one server's tokens, and decode computes only the last token of each prompt."""
    async with counting(decode) as grown:
        served = await asyncio.gather(*(tokens(proxy, prompt, **fields) for prompt in prompts))
    assert grown["local_compute"] == len(prompts)
    assert grown["external_kv_transfer"] == grown["prompt_tokens_total"] - len(prompts)
    await idle(prefill)
    assert served == await asyncio.gather(*(tokens(decode, prompt) for prompt in prompts))
    return served


def random_model(directory, kind, **fields):
    """Large weights, so that its tokens depend on the whole context."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), num_hidden_layers=4, initializer_range=0.2, **sizes, **fields
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def new_stack(logs):
    stack.install_vllm()
    return stack.Stack(logs)
