"""Health, workers that come and go, and the bound on requests."""

import asyncio
import socket

import pytest
from aiohttp import web
from prometheus_client import CollectorRegistry
from support import eventually, still_pending

import kvflow
from kvflow.cli.harness.pair import free_port
from kvflow.control.address import Address
from kvflow.proxy import announce

from .fakes import Decode, answers, text_for
from .rig import every_flow, only


def hold(fake):
    """Make the fake's requests wait for the event that this gives."""
    go = asyncio.Event()

    async def act(request, body):
        await go.wait()
        return await fake.work(request, body)

    fake.always = act
    return go


async def change(rig, verb, role, instances):
    reply = await rig.post(f"/instances/{verb}", {"type": role, "instances": instances})
    assert reply.status == 200
    return reply.json


async def test_a_worker_that_refused_a_connection_comes_last_at_once(rig):
    _, dead = await rig.start(1, 2)
    await dead.stop()
    for _ in range(6):
        assert (await rig.complete()).status == 200
    assert await rig.metric("retries_total") == 1


async def test_a_worker_that_fails_fast_does_not_attract_the_traffic(rig):
    broken, _ = await rig.start(2, 1)
    broken.always = answers(404)
    statuses = [(await rig.complete()).status for _ in range(20)]
    assert statuses == [404] + [200] * 19


@pytest.mark.parametrize("route", ["health", "models"])
async def test_health_checks_eject_and_readmit(rig, route):
    prefill, decode = await rig.start(health_interval=0.01)
    decode.health = 404
    setattr(decode, route, 500)
    await rig.until("worker_ready", 0, role="decode")
    assert (await rig.complete()).error == (await rig.get("/health")).error == (503, "no_healthy_worker")
    assert prefill.seen == []
    report = {"status": "ok", "prefill_instances": 1, "decode_instances": 0, "request_num": 0}
    assert (await rig.get("/healthcheck")).json == report
    setattr(decode, route, 200)
    await rig.until("worker_ready", 1, role="decode")
    assert (await rig.complete()).status == (await rig.get("/health")).status == 200


async def test_models_come_from_the_first_worker_that_answers(rig):
    prefill, decode = await rig.start()
    assert (await rig.get("/v1/models")).json["data"][0]["owned_by"] == decode.name
    await decode.stop()
    assert (await rig.get("/v1/models")).json["data"][0]["owned_by"] == prefill.name
    await prefill.stop()
    assert (await rig.get("/v1/models")).error == (502, "worker_unreachable")


async def test_a_removed_worker_finishes_its_requests_and_gets_no_more(rig):
    prefill, old = await rig.start(health_interval=0.01)
    go = hold(old)
    running = asyncio.create_task(rig.complete())
    await eventually(lambda: old.active)
    await rig.workers(0, 1)
    new = rig.decodes[1]
    assert (await change(rig, "add", "decode", new.name))["current_decode_instances"] == [old.name, new.name]
    assert await change(rig, "remove", "decode", [f"{old.url}/v1/"]) == {
        "message": f"{old.name}: draining",
        "current_prefill_instances": [prefill.name],
        "current_decode_instances": [new.name],
    }
    for _ in range(3):
        await rig.complete()
    assert len(new.seen) == 3 and await rig.metric("worker_load", worker=old.name) >= 1
    go.set()
    assert (await running).texts == [text_for("hello")]
    async with asyncio.timeout(20):
        while old.name.encode() in (await rig.get("/metrics")).raw:
            await asyncio.sleep(0.005)
    await change(rig, "add", "decode", old.name)
    assert await rig.metric("worker_ready", role="decode") == 2


async def test_an_added_worker_waits_until_it_is_healthy(rig):
    _, decode = await rig.workers()
    decode.health = 503
    await rig.serve(decode=[], health_interval=0.01)
    assert (await change(rig, "add", "decode", decode.name))["current_decode_instances"] == []
    assert (await rig.complete()).status == 503
    decode.health = 200
    await rig.until("worker_ready", 1, role="decode")


async def test_an_added_worker_that_never_comes_up_can_be_given_up(rig, caplog):
    _, decode = await rig.workers()
    decode.health = 503
    await rig.serve(decode=[], health_interval=0.01, max_waiting_checks=2)
    await change(rig, "add", "decode", decode.name)
    await eventually(lambda: "given up" in caplog.text)
    assert decode.name.encode() not in (await rig.get("/metrics")).raw


async def test_a_reset_reaches_every_worker_and_names_those_that_fail(rig):
    prefill, decode = await rig.start()
    assert (await rig.post("/reset_prefix_cache?reset_external=1", None)).status == 200
    assert prefill.resets == decode.resets == ["reset_external=1"]
    await decode.stop()
    prefill.reset_works = False
    reply = await rig.post("/reset_prefix_cache", None)
    assert (reply.status, reply.json["failed"]) == (500, [decode.name, prefill.name])


async def test_a_wildcard_cannot_be_announced():
    with pytest.raises(kvflow.InvalidArgumentError, match="other hosts cannot reach"):
        async with announce("127.0.0.1:1", "decode", "0.0.0.0:8000"):
            pass


async def test_workers_are_found_in_the_registry_and_leave_with_their_announcement(rig):
    prefill, decode = await rig.workers()
    registry = await rig.stack.enter_async_context(kvflow.Registry("127.0.0.1:0"))
    async with announce(registry.url, "prefill", prefill.name):
        await rig.serve(prefill=[], decode=[], registry=registry.url)
        async with announce(registry.url, "decode", decode.url):
            async with announce(registry.url, "decode", f"{decode.name}/v1"):
                await rig.until("worker_ready", 2)
            assert (await rig.complete()).texts == [text_for("hello")]
        await rig.until("worker_ready", 0, role="decode")
        assert (await rig.complete()).status == 503


async def test_a_worker_that_was_given_outlasts_its_announcement(rig):
    registry = await rig.stack.enter_async_context(kvflow.Registry("127.0.0.1:0"))
    prefill, decode = await rig.workers()
    await rig.serve(prefill=[], registry=registry.url)
    async with announce(registry.url, "prefill", prefill.url), announce(registry.url, "decode", decode.url):
        await rig.until("worker_ready", 2)
    await rig.until("worker_ready", 0, role="prefill")
    assert await rig.metric("worker_ready", role="decode") == 1


async def test_each_choice_counts_against_max_in_flight(rig):
    _, decode = await rig.start(max_in_flight=3)
    go = hold(decode)
    running = [asyncio.create_task(rig.complete()) for _ in range(2)]
    await eventually(lambda: decode.active == 2)
    assert (await rig.complete(n=2)).error == (429, "too_many_requests")
    running.append(asyncio.create_task(rig.complete()))
    await eventually(lambda: decode.active == 3)
    refused = await rig.complete()
    assert (refused.error, refused.headers["Retry-After"]) == ((429, "too_many_requests"), "1")
    assert (await rig.get("/healthcheck")).json["request_num"] == 3
    assert await still_pending(*running, seconds=0.01)
    go.set()
    assert [reply.status for reply in await asyncio.gather(*running)] == [200] * 3
    assert (await rig.complete(n=3)).status == 200
    assert (await rig.complete(n=4)).error == (400, "invalid_request")


@every_flow
async def test_it_can_be_mounted_in_another_application(rig):
    await rig.workers()
    proxy, host, metrics = rig.make(), web.Application(), CollectorRegistry()
    host.add_subapp("/llm", proxy.app)
    metrics.register(kvflow.Metrics(proxy))
    runner = web.AppRunner(host, handler_cancellation=True)
    await runner.setup()
    rig.stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    rig.url = f"http://127.0.0.1:{runner.addresses[0][1]}/llm"
    assert (await rig.complete()).texts == [text_for("hello")]
    labels = {"route": "/v1/completions", "status": "200"}
    assert metrics.get_sample_value("kvflow_proxy_requests_total", labels) == 1


@pytest.mark.parametrize("flow", ["pull", "bootstrap"])
async def test_a_worker_whose_health_check_waits_behind_its_work_is_not_dead(rig):
    busy, _ = await rig.start(health_interval=0.01, health_timeout=0.2)
    go = hold(busy)
    running = asyncio.create_task(rig.complete())
    await eventually(lambda: busy.active)
    busy.health, busy.checks = None, 0
    await eventually(lambda: busy.checks > 5)
    assert (await rig.get("/health")).status == 200
    go.set()
    assert (await running).texts == [text_for("hello")]


@only("bootstrap")
async def test_sglang_is_never_asked_what_costs_it_a_forward_pass(rig):
    prefill, decode = await rig.workers()
    prefill.has()
    decode.health = 404  # An older release has no /ready.
    await rig.serve(health_interval=0.01)
    await eventually(lambda: decode.asked["/v1/models"] > 5 < prefill.checks)
    assert await rig.metric("worker_ready") == 2
    assert prefill.asked.keys() | decode.asked.keys() == {
        "/ready",
        "/v1/models",
        "/model_info",
        "/server_info",
    }
    assert prefill.asked["/server_info"] == decode.asked["/ready"] == 1


async def test_a_registry_that_is_down_at_the_start_is_waited_for(rig, monkeypatch, caplog):
    monkeypatch.setattr("kvflow.proxy.service._START_TIMEOUT", 0.01)
    _, decode = await rig.workers()
    address = f"127.0.0.1:{free_port()}"
    await rig.serve(decode=[], registry=f"tcp://{address}")
    assert (await rig.complete()).error == (
        503,
        "no_healthy_worker",
    ) and "has not been reached" in caplog.text
    registry = await rig.stack.enter_async_context(kvflow.Registry(address))
    async with announce(registry.url, "decode", decode.url):
        await rig.until("worker_ready", 1, role="decode")
        assert (await rig.complete()).status == 200


async def test_a_registry_that_refuses_the_proxy_stops_its_start(rig):
    registry = await rig.stack.enter_async_context(kvflow.Registry("127.0.0.1:0", secret="one secret"))
    with pytest.raises(kvflow.AccessDeniedError):
        await rig.serve(registry=registry.url, secret="another")


async def test_a_name_stands_for_all_of_its_addresses_as_they_change(rig, monkeypatch):
    await rig.workers()
    port, real = rig.decodes[0].address.port, socket.getaddrinfo
    for host in "127.0.0.2", "127.0.0.3":
        rig.decodes.append(await Decode(rig, Address(host, port)).start())
        rig.stack.push_async_callback(rig.decodes[-1].stop)
    records = [1, 2]

    def resolver(host, *more, **options):
        if host != "decode.test":
            return real(host, *more, **options)
        if isinstance(records, int):
            raise socket.gaierror(records, "no answer")
        return [found for last in records for found in real(f"127.0.0.{last}", *more, **options)]

    async def served_by():
        for decode in rig.decodes:
            decode.seen.clear()
        for _ in range(4):
            assert (await rig.complete()).status == 200
        return [number for number, decode in enumerate(rig.decodes, 1) if decode.seen]

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    await rig.serve(decode=f"dns+decode.test:{port}", health_interval=0.01)
    assert await served_by() == [1, 2]
    assert rig.decodes[0].seen[0].headers["Host"] == f"decode.test:{port}"
    records = [2, 3]
    await rig.until("worker_ready", 1, worker=rig.decodes[2].name)
    assert await served_by() == [2, 3]
    records, checks = socket.EAI_AGAIN, rig.decodes[1].checks
    await eventually(lambda: rig.decodes[1].checks > checks + 5)
    assert await served_by() == [2, 3]
    records = socket.EAI_NONAME
    await rig.until("worker_ready", 0, role="decode")
    records = [1]
    await rig.until("worker_ready", 1, role="decode")
    assert (await change(rig, "remove", "decode", f"dns+decode.test:{port}"))[
        "current_decode_instances"
    ] == []
