"""What the proxy's clients and workers send it."""

import asyncio
import contextlib
import gzip
import itertools
import json
from types import SimpleNamespace
from unittest import mock

from kvflow.proxy import answers, events, fanout, joining, protocols, urls
from kvflow.proxy.engines import SGLANG, VLLM
from kvflow.proxy.failures import Failure
from kvflow.proxy.flows import pull
from kvflow.proxy.http import server, upstream
from kvflow.proxy.http.bodies import read_body
from kvflow.proxy.request import parse_request

from .target import TARGET

CUT = b"|"  # Where one read of a stream ends, and the next begins.


def requests(_):
    prompts = {"prompt": ["a", [1, 2]], "n": 2, "seed": 7, "vllm_xargs": {"kv_transfer_params": 1, "a": 2}}
    chat = {"messages": [{"content": "a"}], "n": "2", "max_completion_tokens": 9, "bootstrap_host": "a"}
    lists = {"prompt": ["a", "b"], "rid": ["c", "d"], "best_of": 1, "routed_dp_rank": 1, "model": "m"}
    return [json.dumps(body).encode() for body in (prompts, chat, {"prompt_embeds": ["a"]}, lists)]


@TARGET.case(requests, raises=[Failure])
async def a_clients_request(_, data):
    client = SimpleNamespace(lines=(), headers={}, method="POST", path="/", query="")
    request = parse_request(client, protocols.COMPLETIONS, "id", data, b"")
    for choice in fanout.split(request, 1 << 20)[0]:
        choice.prefill_body(None)
        choice.body()
        assert not {"kv_transfer_params", "bootstrap_host"} & choice.fields.keys()


def completions(_):
    usage = {"prompt_tokens": 1, "completion_tokens": 2, "details": {"cached": 1}}
    return [json.dumps({"id": "a", "choices": [{"text": "b"}], "usage": usage}).encode()]


@TARGET.case(completions, raises=[Failure])
async def answers_to_merge(_, data):
    fanout._Merger(2).whole([events.object_of(data) for _ in range(3)])


@TARGET.case(lambda _: [b'{"kv_transfer_params": {"a": 1}}'], raises=[Failure])
async def prefills_handoff(_, data):
    if handoff := pull._handoff_of(SimpleNamespace(body=data, server="a worker")):
        assert bytes(handoff) in data


def prefills(_):
    usage = {"usage": {"prompt_tokens_details": {"cached_tokens": 1}}}
    item = {"index": 1, "meta_info": {"input_token_logprobs": [[-1.5, 7]], "output_token_ids_logprobs": [[]]}}
    return [
        json.dumps(each).encode() for each in (item, usage | {"choices": [{"logprobs": {"tokens": ["a"]}}]})
    ]


@TARGET.case(prefills, raises=[Failure])
async def answers_to_join(_, data):
    async def nothing(*_):
        pass

    stream = answers.Answer(200, b"", b"data: %b\n\n%b" % (data, protocols.DONE), nothing)
    for answer, protocol in itertools.product(
        (answers.Answer(200, b"", data), stream), (protocols.GENERATE, protocols.COMPLETIONS)
    ):
        prefill = SimpleNamespace(body=answer.body, streams=answer.rest, succeeded=True)
        prefill.until_ended, prefill.failure = nothing, bool
        answer = await joining.with_cached_tokens(answer, prefill, protocol)
        if (answer := await joining.with_prompt_logprobs(answer, prefill, protocol)).rest:
            await answers.play(answer, lambda _: None)


@TARGET.case(lambda _: [b'{"dp_size": 2, "hicache_ratio": 2.0}'], raises=[ValueError])
async def sglangs_size(_, data):
    assert min(SGLANG.read_size(data)) >= 0


@TARGET.case(lambda _: [b'vllm:cache_config_info{block_size="16",num_gpu_blocks="9"} 1.0'], raises=[])
async def vllms_size(_, data):
    assert min(VLLM.read_size(data)) >= 0


def heads(_):
    post, packed = b"POST /a?b HTTP/1.1\r\nHost: x\r\n", gzip.compress(b"{}", mtime=0)
    return [
        post + b"Content-Len|gth: 2\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n{|}GET / HTTP/1.0\r\n\r\n",
        post + b"Transfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n|2\r\n{}\r\n0\r\nA: b\r\n\r\n",
        post + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b" % (len(packed), packed),
    ]


@TARGET.case(heads, raises=[])
async def a_clients_connection(_, data):
    """Whatever comes, no call raises, and nothing is left once the client has gone."""

    async def handle(client):
        with contextlib.suppress(Failure):
            client.respond(200, b"", await read_body(client, 1 << 20))

    connections, lost = set(), []
    connection = server._Connection(handle, connections)
    connection.connection_made(mock.NonCallableMock(is_closing=lambda: bool(lost)))
    with mock.patch.object(server, "_LINGER", 0):
        for read in data.split(CUT):
            connection.data_received(read)
            await asyncio.sleep(0)
        lost.append(connection.task)
        connection.connection_lost(None)
        for ended in await asyncio.gather(*filter(None, lost), return_exceptions=True):
            assert not isinstance(ended, Exception)
    await asyncio.sleep(0)
    assert not connections


async def hear(reads):
    """What the proxy makes of a worker's answer that comes in these reads: its events, or else its body."""
    connection = upstream._Connection()
    connection.transport = mock.NonCallableMock(is_closing=bool, get_write_buffer_size=int)
    request = upstream.UpstreamRequest(upstream.UpstreamServer(urls.parse_url("worker:1"), "a worker"))
    request._attach(connection)

    async def feed():
        for read in filter(None, reads):
            connection.data_received(read)
            await asyncio.sleep(0)
        connection.connection_lost(None)

    feeding = asyncio.create_task(feed())
    try:
        answer = await answers.answer_of(request, protocols.CHAT, lambda *_: None)
        if not answer.rest:
            return answer.body
        heard = []
        await answers.play(events.edited(answer, heard.append), lambda _: None)
        return repr(heard)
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
