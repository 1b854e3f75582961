"""Following one request: its id, the access log, its times, and its spans."""

import asyncio
import json
import os

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support import eventually

from kvflow import InvalidArgumentError

from .fakes import answers
from .rig import COMPLETIONS, every_flow, streaming_or_not

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@every_flow
@streaming_or_not
async def test_the_client_gets_back_the_id_that_the_workers_were_given(rig, stream):
    workers = await rig.start()
    for given in {"X-Request-Id": "mine-1"}, {}, {"X-Request-Id": "not plain"}:
        [id] = (await rig.complete(stream=stream, headers=given)).headers.getall("X-Request-Id")
        assert (id == "mine-1") == ("mine-1" in given.values()) and " " not in id
        assert all(worker.seen[-1].headers["X-Request-Id"].startswith(id) for worker in workers)


async def test_every_answer_has_an_id(rig):
    _, decode = await rig.start(api_key="key")
    decode.always, mine = answers(500), {"X-Request-Id": "mine"}
    replies = [
        await rig.get(route, headers=mine) for route in ("/health", "/nowhere", COMPLETIONS, "/v1/models")
    ]
    replies.append(await rig.complete(headers=mine | {"Authorization": "Bearer key"}))
    assert [(reply.status, reply.headers["X-Request-Id"]) for reply in replies] == [
        (status, "mine") for status in (200, 404, 405, 401, 500)
    ]


@every_flow
async def test_the_access_log_and_the_histograms_give_a_requests_workers_and_times(rig, tmp_path):
    prefill, broken = await rig.start(1, 2, access_log=tmp_path / "access.log")
    broken.always = answers(500)

    async def slow(request, body):
        await asyncio.sleep(0.05)
        return await prefill.work(request, body)

    prefill.always = slow
    reply = await rig.post(f"{COMPLETIONS}?key=sesame", {"model": "m", "prompt": "sesame", "stream": True})
    await rig.settled()
    [entry], decode = entries(tmp_path / "access.log"), rig.decodes[1]
    assert "sesame" not in str(entry)
    assert (entry["id"], entry["route"], entry["status"]) == (reply.headers["X-Request-Id"], COMPLETIONS, 200)
    assert (entry["prefill"], entry["decode"]) == ([prefill.name], [broken.name, decode.name])
    assert (
        0 < entry["queue_s"] < entry["first_token_s"] <= entry["total_s"] and entry["first_token_s"] > 0.045
    )
    assert await rig.metric("prefill_seconds_sum", worker=prefill.name) >= entry["prefill_s"] - 1e-6 > 0.045
    assert await rig.metric("queue_seconds_sum") == pytest.approx(entry["queue_s"], abs=1e-6)
    assert await rig.metric("first_token_seconds_sum", worker=decode.name) == pytest.approx(
        entry["first_token_s"], abs=1e-6
    )


async def test_a_clients_text_stays_text_in_the_log_and_a_rotation_is_followed(rig, tmp_path):
    path = tmp_path / "access.log"
    await rig.start(access_log=path)
    await rig.get("/v1/models")
    path.rename(tmp_path / "older.log")
    await rig.complete(model='%s"\n{"forged": 1}')
    await rig.get("/sesame")
    assert [(entry["route"], entry["model"], entry["error"]) for entry in entries(path)] == [
        (COMPLETIONS, '%s"\n{"forged": 1}', "worker_error"),
        ("", None, "not_found"),
    ]


async def test_an_access_log_that_cannot_be_written_stops_the_start(rig, tmp_path):
    with pytest.raises(InvalidArgumentError, match="cannot write the access log"):
        await rig.serve(access_log=tmp_path / "no" / "folder")


async def test_with_opentelemetry_the_workers_spans_hang_from_the_proxys(rig):
    spans = {}

    async def collect(request):
        for group in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            spans.update({span.name: span for scope in group.scope_spans for span in scope.spans})
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", collect)
    collector = await rig.stack.enter_async_context(TestServer(app))
    prefill, decode = await rig.workers()
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": str(collector.make_url("")), "OTEL_BSP_SCHEDULE_DELAY": "10"}
    await rig.command(
        "--prefill", prefill.url, "--decode", decode.url, env=os.environ | variables | {"no_proxy": "*"}
    )
    decode.always = answers(500)
    await rig.complete(headers={"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b"})
    await eventually(lambda: len(spans) == 3)
    whole = spans[f"POST {COMPLETIONS}"]
    assert (whole.trace_id.hex(), whole.parent_span_id.hex()) == (TRACE, PARENT)
    for role, worker, failed in ("prefill", prefill, False), ("decode", decode, True):
        span, headers = spans[role], worker.seen[0].headers
        assert (span.parent_span_id, span.status.code == span.status.STATUS_CODE_ERROR) == (
            whole.span_id,
            failed,
        )
        assert headers.getall("traceparent") == [f"00-{TRACE}-{span.span_id.hex()}-01"]
        assert headers["tracestate"] == "a=b"
