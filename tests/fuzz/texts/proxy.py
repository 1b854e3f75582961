"""What the proxy's clients and workers send it."""

import asyncio
import json
from types import SimpleNamespace
from unittest import mock

from kvflow.proxy import answers, fanout, upstream, urls
from kvflow.proxy.failures import Failure
from kvflow.proxy.flows import bootstrap, pull
from kvflow.proxy.request import parse_request

from .target import TARGET

CUT = b"|"  # Where one read of a stream ends, and the next begins.


def requests(_):
    prompts = {"prompt": ["a", [1, 2]], "n": 2, "seed": 7, "vllm_xargs": {"kv_transfer_params": 1, "a": 2}}
    chat = {"messages": [{"content": "a"}], "n": "2", "max_completion_tokens": 9, "bootstrap_host": "a"}
    return [json.dumps(body).encode() for body in (prompts, chat, {"prompt_embeds": ["a"]})]


@TARGET.case(requests, raises=[Failure])
async def a_clients_request(_, data):
    request = parse_request(SimpleNamespace(raw_headers=(), headers={}), "/v1/completions", data, b"")
    for choice in fanout.split(request, 1 << 20)[0]:
        choice.prefill_body(None)
        choice.body()
        assert not {"kv_transfer_params", "bootstrap_host"} & choice.fields.keys()


def completions(_):
    usage = {"prompt_tokens": 1, "completion_tokens": 2, "details": {"cached": 1}}
    return [json.dumps({"id": "a", "choices": [{"text": "b"}], "usage": usage}).encode()]


@TARGET.case(completions, raises=[Failure])
async def answers_to_merge(_, data):
    fanout._Merger(2).whole([answers.object_of(data) for _ in range(3)])


@TARGET.case(lambda _: [b'{"kv_transfer_params": {"a": 1}}'], raises=[Failure])
async def prefills_handoff(_, data):
    if handoff := pull._handoff_of(SimpleNamespace(body=data, server="a worker")):
        assert bytes(handoff) in data


@TARGET.case(
    lambda _: [b'{"index": 1, "meta_info": {"input_token_logprobs": [[-1.5, 7]]}}'], raises=[Failure]
)
async def logprobs_to_join(_, data):
    async def ended():
        return b""

    whole = answers.Answer(200, (), data)
    stream = answers.Answer(200, (), b"data: %b\n\n%b" % (data, answers.DONE), ended)
    await bootstrap._with_prompt_logprobs(whole, whole)
    joined = await bootstrap._with_prompt_logprobs(stream, stream)
    while await joined.rest():
        pass


async def hear(reads):
    """What the proxy makes of a worker's answer that comes in these reads: its events, or else its body."""
    connection = upstream._Connection()
    connection.transport = mock.NonCallableMock(is_closing=bool, get_write_buffer_size=int)
    request = upstream.UpstreamRequest(upstream.UpstreamServer(urls.parse_url("worker:1"), "a worker"), 0)
    request._attach(connection)

    async def feed():
        for read in filter(None, reads):
            connection.data_received(read)
            await asyncio.sleep(0)
        connection.connection_lost(None)

    feeding = asyncio.create_task(feed())
    try:
        answer = await answers.answer_of(request)
        return repr([event async for event in answers.events_of(answer)]) if answer.rest else answer.body
    finally:
        await feeding


def responses(_):
    stream, events = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n", b'data: {"a":|1}\n|\n'
    last_chunks = b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"
    return [
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Len|gth: 2\r\n\r\n{|}",
        stream + b"Transfer-Encoding: chunked\r\n\r\nf\r\n" + events + b"\r\n" + last_chunks,
        stream + b"\r\n" + events + b": ping\r\n\r|\ndata: {\r\ndata: }\r\n\r\ndata: [DONE]\n\n",
    ]


@TARGET.case(responses, raises=[Failure])
async def a_workers_answer(_, data):
    """Where the reads are cut makes no difference."""
    try:
        whole = await hear([data.replace(CUT, b"")])
    except Failure:
        await hear(data.split(CUT))  # It may end well, before the read that has the fault in it.
        raise
    try:
        assert await hear(data.split(CUT)) == whole
    except Failure as failure:
        raise AssertionError("it is refused only when it comes in pieces") from failure
