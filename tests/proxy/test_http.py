"""HTTP as clients really speak it, to the proxy's own server and through `Proxy.app`."""

import asyncio
import errno
import gzip
import json
import re

import pytest
from aiohttp import web
from limits.table import most
from support import eventually
from yarl import URL

from .fakes import event, hangs, streams, text_for
from .rig import COMPLETIONS

BODY = b'{"prompt": "hello"}'
TEXT = text_for("hello").encode()


@pytest.fixture(params=["served", "mounted"])
async def either(rig, request):
    await rig.workers()
    if request.param == "served":
        return await rig.serve()
    runner = web.AppRunner(rig.make().app, handler_cancellation=True)
    await runner.setup()
    rig.stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    rig.url = f"http://127.0.0.1:{runner.addresses[0][1]}"


def head(*lines, start=f"POST {COMPLETIONS} HTTP/1.1"):
    return "\r\n".join([start, "Host: x", *lines, "", ""]).encode()


def post(body=BODY, *lines, **options):
    return head(f"Content-Length: {len(body)}", *lines, **options) + body


async def send(rig, data):
    reader, writer = await asyncio.open_connection(URL(rig.url).host, URL(rig.url).port)
    rig.stack.callback(writer.close)
    writer.write(data)
    return reader, writer


async def answer(reader):
    lines = await reader.readuntil(b"\r\n\r\n")
    return int(lines.split()[1]), await reader.readexactly(
        int(re.search(rb"Content-Length: (\d+)", lines)[1])
    )


async def test_requests_that_are_sent_ahead_are_answered_in_order(rig, either):
    prompts = ["a", "b" * 3_000_000, "c"]
    reader, _ = await send(rig, b"".join(post(json.dumps({"prompt": prompt}).encode()) for prompt in prompts))
    for prompt in prompts:
        assert text_for(prompt).encode() in (await answer(reader))[1]


async def test_a_request_may_come_a_byte_at_a_time_in_chunks_and_compressed(rig, either):
    packed = gzip.compress(BODY)
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in (packed[:5], packed[5:]))
    reader, writer = await send(rig, b"")
    for byte in head("Transfer-Encoding: chunked", "Content-Encoding: gzip") + chunks + b"0\r\n\r\n":
        writer.write(bytes([byte]))
        await asyncio.sleep(0)
    writer.write(post())
    assert [TEXT in (await answer(reader))[1] for _ in range(2)] == [True, True]


async def test_a_trailer_is_no_header(rig):
    _, decode = await rig.start()
    chunks = b"%x\r\n%b\r\n0\r\nX-Late: 1\r\n\r\n" % (len(BODY), BODY)
    reader, _ = await send(rig, head("Transfer-Encoding: chunked") + chunks + post())
    assert [(await answer(reader))[0] for _ in range(2)] == [200, 200]
    assert not any("X-Late" in seen.headers for seen in decode.seen)


async def test_a_client_that_expects_to_be_told_to_go_on_is(rig, either):
    reader, writer = await send(rig, head(f"Content-Length: {len(BODY)}", "Expect: 100-continue"))
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(BODY)
    assert TEXT in (await answer(reader))[1]


async def test_an_offer_of_http_2_is_ignored(rig):
    await rig.start()
    reader, _ = await send(rig, post(BODY, "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c") * 2)
    assert [TEXT in (await answer(reader))[1] for _ in range(2)] == [True, True]


async def test_a_stream_to_http_1_0_ends_with_its_connection(rig, either):
    reader, _ = await send(
        rig, post(b'{"prompt": "a", "stream": true}', start=f"POST {COMPLETIONS} HTTP/1.0")
    )
    body = (await reader.read()).partition(b"\r\n\r\n")[2]
    assert body.startswith(b"data: {") and body.endswith(b"data: [DONE]\n\n")


async def test_head_has_no_body_and_a_target_may_be_a_whole_url(rig, either):
    reader, _ = await send(
        rig, head(start="HEAD /health HTTP/1.1") + post(start=f"POST http://x{COMPLETIONS} HTTP/1.1")
    )
    assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
    assert TEXT in (await answer(reader))[1]


async def test_streams_errors_and_a_client_that_leaves(rig, either):
    assert (await rig.complete(["a", "b"], stream=True)).texts == [text_for("a"), text_for("b")]
    assert (await rig.get(COMPLETIONS)).error == (405, "method_not_allowed")
    rig.decodes[0].always = streams(event({}), then=hangs)
    reader, writer = await send(rig, post())
    await reader.readuntil(b"data: {}")
    writer.close()
    await eventually(lambda: not rig.decodes[0].active)
    await rig.settled()


@pytest.mark.parametrize(
    "data",
    [
        b"\x16\x03\x01 not HTTP\r\n\r\n",
        head("Content-Length: 1", "Content-Length: 2"),
        head("Content-Length: 5", "Transfer-Encoding: chunked"),
        head("Transfer-Encoding: chunked") + b"zz\r\n",
        head(start="CONNECT x:1 HTTP/1.1"),
        post(gzip.compress(BODY)[:-9], "Content-Encoding: gzip", "Connection: close"),
    ],
    ids=["tls", "two-lengths", "two-framings", "bad-chunk", "tunnel", "cut-gzip"],
)
async def test_what_cannot_be_read_is_a_400_and_the_end_of_its_connection(rig, data):
    prefill, _ = await rig.start()
    reader, _ = await send(rig, data)
    status, body = await answer(reader)
    assert (status, json.loads(body)["error"]["code"], await reader.read()) == (400, "invalid_request", b"")
    assert prefill.seen == []


async def test_the_headers_of_a_request_have_a_limit(rig):
    await rig.start()
    room = most("The headers of a request") - len(head("X: ", start="GET /health HTTP/1.1"))
    for nbytes, status in (room, 200), (room + 1, 400):
        reader, _ = await send(rig, head(f"X: {'x' * nbytes}", start="GET /health HTTP/1.1"))
        assert (await answer(reader))[0] == status


async def test_only_an_idle_connection_is_closed_in_the_end(rig, monkeypatch):
    monkeypatch.setattr("kvflow.proxy.http.server._MAX_IDLE", 0.2)
    _, decode = await rig.start()
    decode.always = hangs
    await send(rig, post())
    await eventually(lambda: decode.active)
    reader, _ = await send(rig, b"POST /v1/comp")
    assert await reader.read() == b"" and decode.active


async def test_an_abort_adds_nothing_to_an_answer_that_a_slow_client_is_still_reading(rig):
    _, decode = await rig.start()

    async def large(request, body):
        return web.Response(body=bytes(16 << 20))

    decode.script.append(large)
    reader, writer = await rig.dial()
    await rig.until("first_byte_seconds_count", 1)
    assert (await rig.post("/abort_requests", {})).json["aborted"] == 1
    writer.write(post())
    assert [(await answer(reader))[0] for _ in range(2)] == [200, 200]


async def test_a_client_that_hangs_up_on_the_last_event_was_served(rig):
    _, decode = await rig.start()
    decode.always = streams(event({}), b"data: [DONE]\n\n", then=hangs)
    reader, writer = await send(rig, post() * 2)
    await reader.readuntil(b"[DONE]")
    writer.close()
    await rig.until("requests_total", 1, status="200")
    await rig.settled()


async def test_the_proxys_own_lack_of_descriptors_is_not_held_against_a_worker(rig, monkeypatch):
    await rig.start(health_interval=0.01)
    await rig.get("/health")

    async def no_descriptor(*_, **__):
        asked.append(None)
        raise OSError(errno.EMFILE, "Too many open files")

    asked = []
    with monkeypatch.context() as patch:
        patch.setattr("kvflow.proxy.http.upstream._MAX_IDLE", 0)
        patch.setattr(type(asyncio.get_running_loop()), "create_connection", no_descriptor)
        await eventually(lambda: len(asked) > 20)
        assert (await rig.complete()).error == (503, "out_of_resources")
        assert (await rig.get("/health")).status == 200
    assert await rig.metric("worker_errors_total") == 0
