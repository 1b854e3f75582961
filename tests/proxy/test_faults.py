"""Workers that fail and clients that leave: the client learns why, and no block stays held."""

import asyncio
import collections
import itertools
import json

import pytest
from aiohttp import web
from support import WAIT_TIMEOUT, eventually

from .fakes import answers, dies, event, hangs, kv_of, streams, text_for
from .rig import every_flow, streaming_or_not

WORD = event({"choices": [{"index": 0, "text": "a"}]})
FOREIGN = {"do_remote_prefill": True, "remote_engine_id": "P", "remote_block_ids": [[3]]}


def says(raw):
    async def act(request, body):
        request.transport.write(raw)
        await dies(request, body)

    return act


def whole(body):
    return b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


@every_flow
@pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
async def test_a_workers_error_keeps_its_status_and_body(rig, flow, side):
    worker = (await rig.start())[side]
    cases = list(itertools.product([400, 429, 500], [False, True]))
    for status, stream in cases:
        worker.script.append(answers(status))
        reply = await rig.complete(stream=stream)
        assert (reply.status, reply.json) == (status, {"error": {"message": f"said {status}"}})
        await rig.settled()
    assert len(worker.seen) == len(cases)
    if flow == "pull":
        assert await rig.outcomes() == ["declined"] * len(cases) * side


@every_flow
@pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
async def test_a_worker_that_cannot_be_reached_is_a_502(rig, flow, side):
    workers = await rig.start()
    await workers[side].stop()
    for stream in False, True:
        reply = await rig.complete(stream=stream)
        assert reply.error == (502, "worker_unreachable")
        assert workers[side].name in reply.json["error"]["message"]
    await rig.settled()
    if flow in ("transfer-id", "bootstrap"):
        assert workers[1 - side].seen == []


@every_flow
@pytest.mark.parametrize("side", ["prefills", "decodes"])
async def test_a_retry_goes_to_another_worker_and_starts_from_a_new_prefill(rig, flow, side):
    await rig.start(2, 2)
    faults = [answers(500), dies] + [streams(then=dies), streams(WORD[:9], then=dies)] * (side == "decodes")
    for number, fault in enumerate(faults):
        script = collections.deque([fault])
        for fake in getattr(rig, side):
            fake.script, fake.seen = script, []
        assert (await rig.complete(stream=True)).texts == [text_for("hello")]
        assert [len(fake.seen) for fake in getattr(rig, side)] == [1, 1]
        assert await rig.metric("retries_total") == number + 1
    await rig.settled()
    if (flow, side) == ("pull", "decodes"):
        assert await rig.outcomes() == ["declined", "done"] * len(faults)


async def test_retries_are_bounded_and_a_400_is_not_retried(rig):
    await rig.start(1, 4, max_retries=2)
    for status, tries in (400, 1), (503, 3):
        for decode in rig.decodes:
            decode.always, decode.seen = answers(status), []
        assert (await rig.complete()).status == status
        assert sorted(len(decode.seen) for decode in rig.decodes) == [0] * (4 - tries) + [1] * tries
    assert await rig.outcomes() == ["declined"] * 4


@every_flow
async def test_a_death_in_mid_stream_ends_in_an_error_event(rig):
    _, decode = await rig.start()
    decode.always = streams(WORD, WORD + WORD[:20], then=dies)
    reply = await rig.complete(stream=True)
    assert reply.raw.startswith(WORD * 2)
    assert [part.get("error", {}).get("code") for part in reply.events] == [None, None, "worker_lost"]
    assert len(decode.seen) == 1
    assert await rig.metric("requests_total", status="502") == await rig.metric("failures_total") == 1
    assert await rig.metric("bytes_total", direction="out") > 0
    await rig.settled()


async def test_an_answer_that_is_cut_short_or_garbled_is_a_502(rig):
    prefill, decode = await rig.start(max_retries=0)

    decode.script += [says(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{"), says(b"SSH-2.0\r\n")]
    assert (await rig.complete()).error == (502, "worker_lost")
    assert (await rig.complete()).error == (502, "bad_worker_answer")
    prefill.script.append(says(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n<>"))
    assert (await rig.complete()).error == (502, "bad_worker_answer")
    assert await rig.outcomes() == ["declined"] * 2


async def test_json_that_is_nested_too_deeply_is_the_fault_of_its_sender(rig):
    prefill, decode = await rig.start(max_retries=0)
    deep = b'{"x":%b%b}' % (b"[" * 100_000, b"]" * 100_000)
    prefill.script.append(says(whole(deep)))
    assert (await rig.complete()).error == (502, "bad_worker_answer")
    for stream, act in enumerate([says(whole(deep)), streams(b"data: %b\n\n" % deep)]):
        decode.always = act
        assert (await rig.complete(n=2, stream=bool(stream))).error == (502, "bad_worker_answer")


async def test_no_depth_near_the_limit_is_the_fault_of_the_proxy(rig):
    """What could just be read may be too deep to write again."""
    _, decode = await rig.start(max_retries=0)

    async def status_at(depth, stream):
        deep = b'{"choices":[],"usage":{"total_tokens":1},"x":%b%b}' % (b"[" * depth, b"]" * depth)
        decode.always = streams(b"data: %b\n\ndata: [DONE]\n\n" % deep) if stream else says(whole(deep))
        return (await rig.complete(n=2, stream=stream)).status

    for stream in False, True:
        low, high = 1, 100_000
        while high - low > 1:
            depth = (low + high) // 2
            status = await status_at(depth, stream)
            assert status in (200, 502), depth
            low, high = (depth, high) if status == 200 else (low, depth)
        assert 100 < low < 99_999


async def test_a_seed_that_no_worker_takes_is_a_400(rig):
    await rig.start()
    assert (await rig.complete(n=2, seed=10**4300 - 1)).error == (400, "invalid_request")


async def test_a_stream_that_is_empty_or_ends_in_mid_event_is_no_success(rig):
    _, decode = await rig.start(max_retries=0)
    unframed = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
    decode.script += [streams(), says(unframed + WORD + WORD[:20])]
    assert (await rig.complete(stream=True)).error == (502, "worker_lost")
    assert (await rig.complete(stream=True)).events[1]["error"]["code"] == "worker_lost"


async def test_a_choice_whose_stream_ends_without_done_is_no_success(rig):
    _, decode = await rig.start(max_retries=0)
    decode.script += [streams(WORD, b"data: [DONE]\n\n"), streams(WORD)]
    assert (await rig.complete(n=2, stream=True)).events[-1]["error"]["code"] == "worker_lost"


async def test_only_one_answer_is_taken(rig):
    _, decode = await rig.start(max_retries=0)
    head = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n"
    decode.script.append(says(head + b"{}" + head + b"[]"))
    assert (await rig.complete()).raw == b"{}"


async def test_a_refusal_inside_a_stream_releases_the_blocks(rig):
    _, decode = await rig.start()
    decode.script.append(streams(event({"error": {"message": "too long"}}), b"data: [DONE]\n\n"))
    assert (await rig.complete(stream=True)).events == [{"error": {"message": "too long"}}]
    assert await rig.outcomes() == ["declined"]


@streaming_or_not
async def test_one_failed_choice_fails_the_request_and_releases_the_others(rig, stream):
    _, decode = await rig.start()
    decode.script += [hangs, hangs, answers(400)]
    assert (await rig.complete(["a", "b", "c"], stream=stream)).status == 400
    assert await rig.outcomes() == ["declined"] * 3
    await rig.settled()


@every_flow
@pytest.mark.parametrize("when", ["during prefill", "between", "in mid-stream"])
async def test_clients_that_leave_cancel_their_calls_and_hold_nothing(rig, flow, when):
    prefill, decode = await rig.start()
    count = 200

    async def take_the_blocks(request, body):
        await decode.receive(request, body)
        await streams(WORD, then=hangs)(request, body)

    worker = prefill if when == "during prefill" else decode
    worker.always = take_the_blocks if when == "in mid-stream" else hangs
    for _ in range(count // 20):
        clients = [await rig.dial(stream=True) for _ in range(20)]
        await eventually(lambda: worker.active == 20)
        for reader, writer in clients:
            if when == "in mid-stream":
                await reader.readuntil(WORD)
            writer.close()
        await eventually(lambda: not worker.active)
    await rig.settled()
    assert await rig.metric("requests_total", status="499") == count
    if flow == "pull":
        expected = {"during prefill": [], "between": ["declined"], "in mid-stream": ["done"]}
        assert await rig.outcomes() == expected[when] * count


async def test_a_ticket_that_crosses_the_clients_leaving_is_released(rig):
    _, decode = await rig.workers()
    asked = asyncio.Event()

    async def answer_after_the_hang_up(reader, writer):
        body = ""
        if (await reader.readuntil(b"\r\n\r\n")).startswith(b"POST"):
            asked.set()
            await reader.read()
            body = json.dumps({"kv_transfer_params": rig.caches.offer(kv_of(""))})
        writer.write(f"HTTP/1.0 200 OK\r\n\r\n{body}".encode())
        writer.close()

    async with await asyncio.start_server(answer_after_the_hang_up, "127.0.0.1", 0) as server:
        await rig.serve(prefill=f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        _, writer = await rig.dial()
        await asked.wait()
        writer.close()
        await eventually(lambda: rig.caches.offers)
        assert await rig.outcomes() == ["declined"]
    assert decode.seen == []


async def test_clients_that_leave_at_any_step_hold_nothing(rig):
    await rig.start()
    for steps in range(100):
        _, writer = await rig.dial(stream=True, n=1 + steps % 2)
        for _ in range(steps // 2):
            await asyncio.sleep(0)
        writer.close()
    await rig.settled()
    assert "declined" in await rig.outcomes()


async def test_another_connectors_blocks_are_released_through_a_decode_worker(rig):
    prefill, dead = await rig.start(1, 2, max_retries=0)
    alive = rig.decodes[1]

    async def hand_over(request, body):
        return web.json_response({"kv_transfer_params": FOREIGN})

    prefill.always, alive.always = hand_over, answers(400)
    await dead.stop()
    assert (await rig.complete()).status == 502
    await rig.until("releases_total", 1, outcome="released")
    [release] = alive.seen
    assert release.body["kv_transfer_params"] == FOREIGN and release.body["model"] != "m"
    # A worker that got the hand-off releases it itself.
    assert (await rig.complete()).status == 400
    await rig.settled()
    assert len(alive.seen) == 2 and await rig.metric("releases_total", outcome="left to decode") == 1
    # Unless it never reached the engine.
    alive.script.append(answers(422))
    assert (await rig.complete()).status == 422
    await rig.until("releases_total", 2, outcome="released")


async def test_a_release_that_fails_is_counted_and_logged_without_its_ticket(rig, caplog):
    _, decode = await rig.start(secret="not prefill's")
    decode.always = answers(400)
    assert (await rig.complete()).status == 400
    await rig.until("releases_total", 1, outcome="failed")
    assert "holds its blocks" in caplog.text
    assert rig.caches.offers[0].ticket.rpartition("/")[2] not in caplog.text


async def test_a_silent_worker_is_a_504(rig):
    _, decode = await rig.start(worker_timeout=0.5, health_interval=0.02)
    decode.always = hangs
    assert (await rig.complete()).error == (504, "worker_timeout")
    await rig.settled()


async def test_requests_on_a_frozen_worker_move_to_another(rig):
    _, frozen = await rig.start(1, 2, health_interval=0.01, health_timeout=0.2)
    frozen.always, frozen.health, frozen.models = hangs, None, None
    assert (await rig.complete()).texts == [text_for("hello")]
    assert await rig.outcomes() == ["declined", "done"]


async def test_a_stream_from_a_host_that_has_vanished_ends_in_an_error(rig, monkeypatch):
    _, decode = await rig.start(health_interval=0.01, health_timeout=0.3)
    decode.always = streams(WORD, then=hangs)
    reader, _ = await rig.dial(stream=True)
    await reader.readuntil(WORD)
    # Its kept connection falls silent, and a new one times out sooner than a check does.
    decode.health = decode.models = None
    monkeypatch.setattr("kvflow.proxy.http.upstream._CONNECT_TIMEOUT", 0)
    await asyncio.wait_for(reader.readuntil(b"worker_timeout"), WAIT_TIMEOUT)
