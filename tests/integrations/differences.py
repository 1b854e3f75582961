"""The proxy, tested by difference: a request gets the same answer through it as from one real server."""

import json
import re
import secrets

import aiohttp
import pytest

FACTS = " ".join(f"Shelf {shelf} holds {shelf * 7 % 31} boxes." for shelf in range(1, 12))
TEXT = f"{FACTS} As we said, shelf 1 holds"
CHAT = [{"role": "user", "content": f"{FACTS} How many does shelf 1 hold?"}]
GREEDY = {"temperature": 0, "seed": 7, "max_tokens": 4}
WITH_USAGE = {"stream_options": {"include_usage": True}}

# What both engines serve. Each is a route and a body.
REQUESTS = {
    "completion": ("/v1/completions", {"prompt": TEXT, "logprobs": 2, **GREEDY}),
    # Shorter than a block, since one vLLM counts the cached tokens of only one prompt in a list.
    "prompts": ("/v1/completions", {"prompt": ["A, B, C,", "1, 2, 3,"], **GREEDY}),
    "echo": ("/v1/completions", {"prompt": TEXT, "echo": True, "logprobs": 1, **GREEDY}),
    "chat": ("/v1/chat/completions", {"messages": CHAT, "logprobs": True, "top_logprobs": 1, **GREEDY}),
    "responses": ("/v1/responses", {"input": CHAT, "temperature": 0, "max_output_tokens": 4}),
    "messages": ("/v1/messages", {"messages": CHAT, "temperature": 0, "max_tokens": 4}),
    "too-long": ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 100_000}),
    "bad-message": ("/v1/messages", {"messages": 1, "max_tokens": 4}),
}

# Ids and times, and what names the server or its part in the hand-off.
_VARYING = re.compile(
    r"id|item_id|sequence_number|created|.*_(at|ts|time|latency)|system_fingerprint|kv_transfer_params"
    r"|(before|other)_queue|after_prefill|storage_.*_wait|decode_throughput"  # SGLang's, with its metrics on.
)
_FRAGMENTS = ("text", "content", "delta")


async def post(server, route, body, **headers):
    async with aiohttp.request("POST", server.url + route, json=body, headers=headers) as reply:
        text = await reply.text()
    if reply.content_type == "text/event-stream":
        return reply.status, [json.loads(data) for data in re.findall(r"(?m)^data: (\{.*)", text)]
    return reply.status, [json.loads(text)]


def gist(messages, route):
    """Each value of an answer, by its path. It makes no difference how a stream was cut into events."""
    values = {}

    def add(path, value):
        if isinstance(value, dict):
            for name, each in value.items():
                if not _VARYING.fullmatch(name):
                    add((*path, name), each)
        elif isinstance(value, list) and path[-1:] == ("choices",):
            for choice in value:
                add((*path, choice["index"]), choice)
        elif isinstance(value, list):
            first = values.get(path, 0) if "choices" in path else 0
            values[path] = first + len(value)
            for position, each in enumerate(value, first):
                add((*path, position), each)
        elif isinstance(value, str) and path[-1] in _FRAGMENTS and route != "/generate":
            values[path] = values.get(path, "") + value
        elif value is not None:
            values[path] = value

    for message in messages:
        add((message.get("type"), message.get("index")) if isinstance(message, dict) else (), message)
    return values


async def check_same_answers(proxy, alone, route, body, stream, prepare):
    """Twice: with a cold cache, and with the one that the first request left.

    `prepare(server)` makes its cache cold, and gives what must be added to the body for that.
    """
    if stream:
        body = body | {"stream": True} | (WITH_USAGE if "completions" in route else {})
    answers = []
    for server in proxy, alone:
        whole = body | await prepare(server)
        replies = [await post(server, route, whole) for _ in range(2)]
        answers.append([(status, gist(messages, route)) for status, messages in replies])
    for (status, values), (expected_status, expected) in zip(*answers, strict=True):
        differing = {
            path: pair
            for path in values.keys() | expected.keys()
            if (pair := (values.get(path), expected.get(path)))[0] != pytest.approx(pair[1], abs=1e-3)
        }
        assert values and not differing, sorted(differing.items(), key=str)[:20]
        assert status == expected_status
    return [values for _, values in answers[0]]


def cached_tokens(values):
    names = ("cached_tokens", "cache_read_input_tokens")
    return max((value for path, value in values.items() if path[-1] in names), default=0)


async def salted(_):
    return {"cache_salt": secrets.token_hex(8)}
