"""Every text and stream that kvflow parses: only the documented errors, and what it prints it reads back."""

import asyncio
import contextlib
import json
from types import SimpleNamespace
from unittest import mock
from urllib.parse import unquote

import kvflow
from kvflow import DeviceError, InvalidArgumentError, KVFlowError
from kvflow._sizes import nbytes_of
from kvflow.compat.llm_datadist._options import _pool_nbytes
from kvflow.compat.llm_datadist._rank_table import meeting_places
from kvflow.control.address import parse_address
from kvflow.engine.handoff.tickets import parse_ticket
from kvflow.memory.dtypes import dtype_of
from kvflow.memory.layout import Layout, name_dimensions, parse_axes
from kvflow.memory.places import place_for
from kvflow.proxy import answers, fanout, upstream, urls
from kvflow.proxy.failures import Failure
from kvflow.proxy.job import job_of
from kvflow.registry import urls as registry_urls
from kvflow.registry.etcd import _EtcdSession, _Lease
from kvflow.registry.gateway import Gateway
from kvflow.registry.view import KeptView
from kvflow.store.keys import scope_of

from .cases import Target

TARGET = Target()
CUT = b"|"  # Where one read of a stream ends, and the next begins.
ENDPOINT = "0123456789abcdef@[::1]:26000"


def text_case(*seeds, raises=(InvalidArgumentError,)):
    """Bytes that are not UTF-8 become lone surrogates, as they do in arguments and the environment."""

    def add(function):
        async def case(_, data):
            function(data.decode(errors="surrogateescape"))

        case.__name__ = function.__name__
        return TARGET.case(lambda _: [seed.encode() for seed in seeds], raises=raises)(case)

    return add


@contextlib.contextmanager
def never_refused():
    try:
        yield
    except KVFlowError as error:
        raise AssertionError("what kvflow accepted or printed is refused later") from error


def check_usable(address):
    """The resolver takes its host, and a ticket can carry it."""
    address.host.encode("idna")
    with never_refused():
        assert parse_address(str(address)) == parse_address(tuple(address)) == address
        assert parse_ticket(kvflow.ticket(f"{'0' * 16}@{address}", "key")).address == address


@text_case("10.0.0.1:80", " tcp://Node-1.example.:26000/", "[fe80::1%eth0]:1", ":0", "*:1", "host")
def address(text):
    check_usable(parse_address(text, default_port=7))


@text_case(f"kvflow:{ENDPOINT}/job%201", f"kvflow:{'0' * 16}@/!{'a' * 24}\n")
def ticket(text):
    if address := parse_ticket(text).address:
        check_usable(address)


@text_case(f"{ENDPOINT}\0a key/with ü", f"{'f' * 16}@\0!")
def endpoint_and_key(text):
    endpoint, _, key = text.partition("\0")
    made = kvflow.ticket(endpoint, key)
    with never_refused():
        parsed = parse_ticket(made)
    assert unquote(parsed.key.decode()) == key and parsed.incarnation == endpoint[:16]


@text_case("tcp://a:1", "a:1", "etcd://u:p%40ss@a:1,[::1]:2/x%20y/", "etcds://a:1?ca=/ca&cert=c&key=k")
def registry_url(text):
    url = registry_urls.parse_url(text)
    if isinstance(url, registry_urls.EtcdUrl):
        for endpoint in url.endpoints:
            check_usable(endpoint)
        url.prefix.encode()
    else:
        check_usable(url)


@text_case("a:8000", "https://Host/base/v1/chat/completions/", "http://0.0.0.0:1/?bootstrap_port=8998")
def worker_url(text):
    url = urls.parse_url(text)
    check_usable(url.address)
    with never_refused():
        assert urls.parse_url(f"{url}/v1") == url._replace(bootstrap_port=None)


@text_case("4GiB", " 1_000.5 kb", "7", "2T")
def size(text):
    nbytes = nbytes_of(text, "a size")
    assert nbytes >= 0 and nbytes_of(nbytes, "a size") == nbytes


@text_case("kv block token head dim", "block, ...")
def axes(text):
    names = parse_axes(text)
    assert parse_axes(" ".join(names)) == names
    assert len(name_dimensions(names, 5)) == 5


@text_case("torch.bfloat16", "fp16", "<u4")
def dtype(text):
    element = dtype_of(text)
    with never_refused():
        assert element.nbytes > 0 and dtype_of(element.name) == element


@text_case("cpu", "npu:3", raises=(DeviceError,))
def device(text):
    assert place_for(0, text) >= -1


@text_case("mlx5_0, mlx5_1:2")
def rdma_devices(text):
    options = kvflow.RdmaOptions(devices=text)
    assert kvflow.RdmaOptions(devices=options.devices) == options


@text_case('{"layout": ["block head ...", [0, 2, 4], "tag", [["a", [["float16", [2, 8]]]]]]}')
def layout(text):
    try:
        value = json.loads(text)["layout"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return
    parsed = Layout.parse(value)
    assert Layout.parse(json.loads(json.dumps(parsed))) == parsed
    assert str(parsed) and scope_of("namespace", parsed)


@text_case(
    '{"server_list": [{"server_id": "10.0.0.1", "device": [{"rank_id": "0", "device_id": "1"}]},'
    ' {"host_ip": "b", "device": [{"rank_id": 1, "host_port": 7}]}]}'
)
def rank_table(text):
    for place in meeting_places(text).values():
        check_usable(place)


@text_case('{"memory_size": 1024}')
def pool_option(text):
    assert _pool_nbytes("an option", text) >= 0


def requests(_):
    prompts = {"prompt": ["a", [1, 2]], "n": 2, "seed": 7, "vllm_xargs": {"kv_transfer_params": 1, "a": 2}}
    chat = {"messages": [{"content": "a"}], "n": "2", "max_completion_tokens": 9, "bootstrap_host": "a"}
    return [json.dumps(body).encode() for body in (prompts, chat, {"prompt_embeds": ["a"]})]


@TARGET.case(requests, raises=[Failure])
async def a_clients_request(_, data):
    job = job_of(SimpleNamespace(raw_headers=(), headers={}), "/v1/completions", data, b"")
    for part in fanout.split(job, 1 << 20)[0]:
        assert part.prefill_body(None) and part.body()
        assert not {"kv_transfer_params", "bootstrap_host"} & part.fields.keys()


def completions(_):
    usage = {"prompt_tokens": 1, "completion_tokens": 2, "details": {"cached": 1}}
    return [json.dumps({"id": "a", "choices": [{"text": "b"}], "usage": usage}).encode()]


@TARGET.case(completions, raises=[Failure])
async def answers_to_merge(_, data):
    assert fanout._Merger(2).whole([answers.object_of(data) for _ in range(3)])


async def hear(reads):
    """What the proxy makes of a worker's answer that comes in these reads: its events, or else its body."""
    connection = upstream._Connection()
    connection.transport = mock.NonCallableMock(is_closing=bool, get_write_buffer_size=int)
    call = upstream.Call(upstream.Server(urls.parse_url("worker:1"), "a worker"), 0)
    call._attach(connection)

    async def feed():
        for read in filter(None, reads):
            connection.data_received(read)
            await asyncio.sleep(0)
        connection.connection_lost(None)

    feeding = asyncio.create_task(feed())
    try:
        answer = await answers.answer_of(call)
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
    assert await hear(data.split(CUT)) == await hear([data.replace(CUT, b"")])


def etcd_replies(_):
    header, entry = {"header": {"revision": "2"}}, {"key": "L2svYQ==", "value": "AQ==", "mod_revision": "3"}
    events = {"result": header | {"events": [{"kv": entry}, {"type": "DELETE", "kv": entry}]}}
    replies = [header | {"token": "t"}, header | {"ID": "7"}, header, {"result": header | {"TTL": "5"}}]
    return [json.dumps([*replies, header | {"succeeded": True}, header | {"kvs": [entry]}, events]).encode()]


@TARGET.case(etcd_replies, raises=[KVFlowError])
async def etcds_replies(_, data):
    try:
        replies = iter([json.dumps(reply).encode() for reply in json.loads(data)])
    except (ValueError, TypeError, RecursionError):
        replies = iter(data.split(b"\n"))

    @contextlib.asynccontextmanager
    async def post(*_):
        async def lines():
            for reply in replies:
                yield reply + b"\n"

        async def read():
            return next(replies, b"")

        yield SimpleNamespace(status=200, read=read, content=SimpleNamespace(iter_any=lines))

    url = registry_urls.parse_url("etcd://user:password@etcd.invalid:1/k")
    with mock.patch("aiohttp.ClientSession", dict_of), mock.patch("aiohttp.TCPConnector", dict_of):
        gateway = Gateway(url, url.endpoints[0], None, 600)
    gateway._post = post
    session, view = _EtcdSession(gateway, url.prefix, _Lease(5)), KeptView("", 600)
    await gateway.log_in()
    assert isinstance(gateway._token, str | None)
    await session.put("a", b"\1")
    await session.renew()
    await session.delete("a")
    session._watches[""] = SimpleNamespace()
    try:
        await session._follow(view)
    finally:
        view.hold()


def dict_of(**options):
    return options
