"""The proxy's limits. It runs in a process of its own, under a cap on its memory."""

import asyncio
import contextlib
import gc
import gzip
import importlib
import itertools
import json

import pytest
from aiohttp import web
from limits.table import most
from support import WAIT_TIMEOUT, eventually
from support.scarcity import MIB, allow_descriptors, cap_memory
from yarl import URL

from kvflow.proxy import Proxy

from .fakes import event, hangs, stream, streams, text_for
from .rig import COMPLETIONS, every_flow, only

GIB = 1 << 30
BODY_NBYTES = most("A request's body")
PROMPT = b'{"prompt": "hello"}'
OK = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture
def transport():
    return None


@pytest.fixture
def rig(lab, rig):
    """Inside the lab, which ends the child and looks for leaks."""
    return rig


@pytest.fixture
async def capped(lab, rig):
    """Gives a function that starts the rig's proxy in a child, with so many MiB to spare."""

    async def serve(side, options, constants):
        allow_descriptors()
        for name, value in constants.items():
            module, _, name = name.rpartition(".")
            setattr(importlib.import_module(f"kvflow.proxy.{module}"), name, value)
        side.stack = contextlib.AsyncExitStack()
        gc.disable()  # What a request held must go when it ends, and not whenever the collector runs.
        return await side.stack.enter_async_context(Proxy(**options).serve("127.0.0.1:0"))

    async def start(spare, constants=None, **options):
        workers = await rig.workers()
        rig.url = await child.run(serve, rig.options(**options), constants or {})
        rig.stack.push_async_callback(child.run, lambda side: side.stack.aclose())
        await assert_serving(rig)
        await child.run(cap_memory, spare * MIB)
        return workers

    child = await lab.process()
    return start


async def assert_serving(rig):
    for fake in rig.prefills + rig.decodes:
        fake.always = fake.work
    assert (await rig.complete()).texts == [text_for("hello")]
    await rig.settled()


async def begin(rig, route, *headers):
    """Send a request's head, and give the streams."""
    url = URL(rig.url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    rig.stack.callback(writer.transport.abort)
    writer.write("\r\n".join([f"POST {route} HTTP/1.1", "Host: x", *headers, "", ""]).encode())
    return reader, writer


async def status_from(reader):
    return int((await asyncio.wait_for(reader.readline(), WAIT_TIMEOUT)).split()[1])


async def status_of(rig, route, header, pieces=()):
    """Send pieces until there is an answer."""

    async def send():
        for piece in pieces:
            writer.write(piece)
            await writer.drain()
            await asyncio.sleep(0)

    reader, writer = await begin(rig, route, header)
    sending = asyncio.create_task(send())
    try:
        return await status_from(reader)
    finally:
        sending.cancel()
        writer.transport.abort()


def post(rig, body, route=COMPLETIONS, **options):
    async def pieces():
        yield body

    headers = {"Content-Length": str(len(body)), **options}
    return rig.request("POST", route, data=pieces(), headers=headers)


def prompt_of(nbytes, **fields):
    """A body of that size, nearly all of which reaches the workers."""
    return json.dumps(fields | {"prompt": "x"}).encode().removesuffix(b'"}').ljust(nbytes - 2, b"x") + b'"}'


def writes(head, pieces=()):
    """A worker that sends these bytes and no others."""

    async def act(request, body):
        for piece in itertools.chain([head], pieces):
            request.transport.write(piece)
            await request.writer.drain()
            await asyncio.sleep(0)
        await hangs(request, body)

    return act


@pytest.mark.parametrize(
    ("what", "flow", "route", "fits", "status"),
    [
        ("A request's body", "pull", COMPLETIONS, PROMPT, 200),
        ("The body of an admin call", "pull", "/instances/add", b'{"type": "decode", "instances": []}', 200),
        ("The body of a worker's callback", "layerwise", "/v1/metaserver", b'{"request_id": "a"}', 404),
    ],
    ids=["completion", "admin", "callback"],
)
async def test_a_body(rig, capped, what, route, fits, status):
    limit = most(what)
    await capped(2 * limit // MIB + 48)
    assert (await post(rig, fits.ljust(limit), route)).status == status
    for declared in limit + 1, 10 * GIB:
        assert await status_of(rig, route, f"Content-Length: {declared}") == 413
    endless = itertools.repeat(b"100000\r\n%b\r\n" % bytes(MIB))
    assert await status_of(rig, route, "Transfer-Encoding: chunked", endless) == 413
    for nbytes, expected in (limit, status), (limit + 1, 413):
        inflating = gzip.compress(fits.ljust(nbytes), 1)
        assert (await post(rig, inflating, route, **{"Content-Encoding": "gzip"})).status == expected
    await assert_serving(rig)


async def test_a_small_body_that_inflates_to_far_more_than_there_is_memory(rig, capped):
    await capped(32, max_body="1MiB")
    inflating = gzip.compress(bytes(128 * MIB), 1)
    reply = await post(rig, inflating, **{"Content-Encoding": "gzip"})
    assert reply.error == (413, "body_too_large") and "1,048,576" in reply.json["error"]["message"]
    await assert_serving(rig)


async def test_a_pause_in_a_body(rig, capped):
    await capped(16, {"http.bodies._MAX_PAUSE_IN_BODY": 1})
    header = f"Content-Length: {len(PROMPT)}"
    stalled = asyncio.create_task(status_of(rig, COMPLETIONS, header, [PROMPT[:-1]]))
    reader, writer = await begin(rig, COMPLETIONS, header)
    for byte in PROMPT:  # It takes longer in all than a pause may.
        await asyncio.sleep(1.1 / len(PROMPT))
        writer.write(bytes([byte]))
    assert (await status_from(reader), await stalled) == (200, 408)
    await assert_serving(rig)


async def test_fields(rig, capped):
    await capped(16)
    fields = dict.fromkeys(map(str, range(most("Fields in that body") - 2)))
    assert (await rig.complete(**fields)).texts == [text_for("hello")]
    assert (await rig.complete(**fields, more=1)).error == (400, "invalid_request")


async def assert_holds(rig, total, each, route):
    """That bodies of that size are taken up to the total, and that one which ends makes room."""
    count, unfinished = total // each, bytes(each - 1)
    clients = [await begin(rig, route, f"Content-Length: {each}") for _ in range(count)]
    for _, writer in clients:
        writer.write(unfinished)
        await writer.drain()
    await eventually(lambda: not any(writer.transport.get_write_buffer_size() for _, writer in clients))
    await all_read(clients)
    probe = bytes(count + 1)  # Each is a byte short, and that is all the room there is.
    assert (await post(rig, probe[:-1], route)).error == (400, "invalid_json")
    assert (await post(rig, probe, route)).error == (429, "too_many_requests")
    clients[0][1].transport.abort()
    async with asyncio.timeout(WAIT_TIMEOUT):
        while (await post(rig, probe, route)).status != 400:
            pass
    for _, writer in clients:
        writer.transport.abort()
    await rig.settled()
    await assert_serving(rig)


def all_read(clients):
    """Wait until the kernel holds no byte of these connections, at either end."""
    ports = {f":{writer.get_extra_info('sockname')[1]:04X}" for _, writer in clients}

    def drained():
        with open("/proc/net/tcp") as table:
            rows = [line.split() for line in table]
        ours = [row for row in rows if row[3] == "01" and {row[1][-5:], row[2][-5:]} & ports]
        return all(row[4] == "00000000:00000000" for row in ours)

    return eventually(drained, every=0.02)


@pytest.mark.heavy
async def test_all_bodies_at_once(rig, capped):
    total = most("All bodies at once; callbacks have as much again")
    await capped(total // MIB + 256)
    await assert_holds(rig, total, BODY_NBYTES, COMPLETIONS)


@only("layerwise")
async def test_all_callbacks_at_once(rig, capped):
    await capped(64, {"http.bodies._MIN_NBYTES": 0}, max_body="1MiB")
    await assert_holds(rig, 32 * MIB, most("The body of a worker's callback"), "/v1/metaserver")


async def test_a_body_counts_once_for_each_choice(rig, capped):
    prefill, _ = await capped(48, {"http.bodies._MIN_NBYTES": 0}, max_body="64KiB")
    assert (await post(rig, prompt_of(33 << 10, n=2))).error == (413, "body_too_large")
    assert (await rig.complete(n=2, **{"k" * (33 << 10): 1})).error == (413, "body_too_large")
    prefill.always = hangs
    for _ in range(32):
        await rig.dial(prompt="x" * 32_700, n=2)
    await eventually(lambda: prefill.active == 64)
    assert (await rig.complete("x" * 8000)).error == (429, "too_many_requests")


@pytest.mark.heavy
async def test_requests_at_once(rig, capped):
    count = most("Requests at once")
    allow_descriptors()
    prefill, _ = await capped(192)
    prefill.always, clients = hangs, []
    for _ in range(count // 256):
        clients.extend(await asyncio.gather(*(rig.dial() for _ in range(256))))
        await eventually(lambda: prefill.active == len(clients))
    refused = await rig.complete()
    assert (refused.error, refused.headers["Retry-After"]) == ((429, "too_many_requests"), "1")
    clients[0][1].close()
    await rig.until("in_flight", count - 1)
    prefill.always = prefill.work
    assert (await rig.complete()).texts == [text_for("hello")]


async def test_choices(rig, capped):
    await capped(64)
    count = most("Choices in a request")
    assert (await rig.complete(["a", "b"], n=count // 2)).texts == [
        text_for(prompt) for prompt in "ab" for _ in range(count // 2)
    ]
    for fields in {"n": count + 1}, {"prompt": ["a"] * (count + 1)}:
        assert (await rig.complete(**fields)).error == (400, "invalid_request")
    assert (await post(rig, b'{"prompt": [%b""]}' % (b'"",' * 4 * MIB))).error == (400, "invalid_request")
    await assert_serving(rig)


@only("bootstrap")
async def test_prompts_in_a_batch(rig, capped):
    async def count_rooms(request, body):
        return web.json_response(len(set(body["bootstrap_room"])))

    count = most("Prompts in a batch for `/generate`")
    for worker in await capped(64):
        worker.always = count_rooms
    assert (await rig.post("/generate", {"text": ["a"] * count})).json == count
    for more in count, 4 * MIB:
        reply = await post(rig, b'{"text": [%b""]}' % (b'"",' * more), "/generate")
        assert reply.error == (400, "invalid_request")
    await assert_serving(rig)


def assert_bad_answer(reply, limit):
    assert reply.error == (502, "bad_worker_answer") and f"{limit:,} bytes" in reply.json["error"]["message"]


@pytest.mark.heavy
@only("bootstrap")
async def test_an_answer_that_is_not_a_stream(rig, capped):
    limit, piece = most("An answer that is not a stream"), bytes(MIB)
    _, decode = await capped(2 * limit // MIB + 64, max_retries=1)
    head = OK + b"Connection: close\r\nContent-Length: %d\r\n\r\n"
    decode.always = writes(head % limit, [piece] * (limit // MIB))
    async with rig.client.post(rig.url + COMPLETIONS, data=PROMPT) as reply:
        assert sum([len(chunk) async for chunk in reply.content.iter_any()]) == limit
    chunked, chunk = OK + b"Transfer-Encoding: chunked\r\n\r\n", b"100000\r\n%b\r\n" % piece
    for decode.always in (
        writes(head % (limit + 1)),
        writes(chunked, [*[chunk] * (limit // MIB), b"1\r\n \r\n0\r\n\r\n"]),
        writes(OK + b"\r\n", itertools.repeat(piece)),
    ):
        assert_bad_answer(await rig.complete(), limit)
    await assert_serving(rig)


async def test_the_headers_of_an_answer(rig, capped):
    limit = most("The headers of an answer")
    _, decode = await capped(32, max_retries=0)
    # One that is not passed on, since no client would take it.
    head = (OK + b"Connection: close\r\nContent-Length: 0\r\nServer: ").ljust(limit - 4, b"x")
    decode.always = writes(head + b"\r\n\r\n")
    assert (await rig.complete()).status == 200
    for decode.always in (
        writes(head + b"x\r\n\r\n"),
        writes(head, itertools.repeat(b"x" * MIB)),
        writes(OK, itertools.repeat(b"More: headers\r\n" * 4096)),
        writes(
            OK + b"Transfer-Encoding: chunked\r\n\r\n0\r\n", itertools.repeat(b"More: trailers\r\n" * 4096)
        ),
    ):
        assert_bad_answer(await rig.complete(), limit)
    await assert_serving(rig)


@pytest.mark.heavy
@only("bootstrap")
async def test_an_event_that_is_edited(rig, capped):
    async def endless(request, body):
        response = await stream(request)
        while True:
            await response.write(b"x" * MIB)

    limit = most("An event, in a stream that the proxy joins or edits")
    _, decode = await capped(384, max_retries=0)
    largest, done = b"data: {}".ljust(limit), b"\n\ndata: [DONE]\n\n"
    decode.always = streams(done)
    decode.script += [streams(largest, done)]
    assert (await rig.complete(n=2, stream=True)).events == [{}]
    for act in streams(largest, b" " + done), endless:
        decode.script.append(act)
        assert_bad_answer(await rig.complete(n=2, stream=True), limit)
    await assert_serving(rig)


async def test_a_client_that_stops_reading_is_dropped(rig, capped):
    _, decode = await capped(32, {"http.downstream._MAX_PAUSE_IN_READING": 0.5})
    decode.always = streams(*[event("x" * MIB)] * 256, then=hangs)
    await rig.dial(stream=True)
    await eventually(lambda: decode.active)
    await rig.settled()
    await assert_serving(rig)


@every_flow
async def test_a_body_that_there_is_no_memory_for_fails_alone(rig, capped):
    await capped(40)
    # They run out at different steps: reading, joining, and writing the bodies for the workers.
    for size in 14, 18, 24:
        assert (await post(rig, prompt_of(size * MIB))).status == 500, size
        await assert_serving(rig)
    parsed_to_far_more = b'{"prompt": "a", "n": [%b0]}' % (b"[]," * 2 * MIB)
    assert (await post(rig, parsed_to_far_more)).status == 500
    await assert_serving(rig)


@every_flow
async def test_failed_requests_keep_none_of_their_bodies(rig, capped):
    for worker in await capped(32, max_retries=1):
        worker.always = writes(b"not HTTP")
    body = prompt_of(MIB, n=2)
    for _ in range(24):
        assert (await post(rig, body)).error == (502, "bad_worker_answer")
        for worker in rig.prefills + rig.decodes:
            worker.seen.clear()
