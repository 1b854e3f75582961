"""Routing, health, workers that come and go, and the bound on requests."""

import asyncio

import pytest
from aiohttp import web
from prometheus_client import CollectorRegistry
from support import eventually, still_pending

import kvflow
from kvflow.proxy import announce

from .fakes import answers, hangs, text_for
from .rig import every_flow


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


async def test_a_busy_worker_is_passed_over(rig):
    _, busy = await rig.start(1, 2)
    busy.always = hangs
    await rig.dial()
    await eventually(lambda: busy.active)
    for _ in range(5):
        await rig.complete()
    assert [len(decode.seen) for decode in rig.decodes] == [1, 5]


async def test_a_long_prompt_weighs_more_than_short_ones(rig):
    await rig.start(2, 1)
    for prefill in rig.prefills:
        prefill.always = hangs
    for count, prompt in enumerate(["x" * 200_000, *"abcd"], 1):
        await rig.dial(prompt=prompt)
        await eventually(lambda count=count: sum(prefill.active for prefill in rig.prefills) == count)
    assert [prefill.active for prefill in rig.prefills] == [1, 4]


async def test_a_shared_prefix_keeps_to_its_worker_until_that_is_overloaded(rig):
    await rig.start(3, 1)
    for turn in range(4):
        for topic in "ab":
            await rig.complete(topic * 2000 + f" question {turn}")
    assert [[seen.body["prompt"][0] for seen in fake.seen] for fake in rig.prefills] == [
        ["a"] * 4,
        ["b"] * 4,
        [],
    ]
    for prefill in rig.prefills:
        prefill.always = hangs
    for _ in range(30):
        await rig.dial(prompt="a" * 2000)
    await eventually(lambda: sum(prefill.active for prefill in rig.prefills) == 30)
    assert all(7 <= prefill.active <= 13 for prefill in rig.prefills)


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
