"""Several models, and several versions of one, in a fleet."""

import asyncio

import pytest
from support import eventually

import kvflow
from kvflow.proxy import announce

from .fakes import answers, hangs
from .rig import COMPLETIONS, every_flow, only

engines = pytest.mark.parametrize("flow", ["pull", "bootstrap"])


async def two_models(rig, **options):
    await rig.workers(2, 2)
    for fakes in rig.prefills, rig.decodes:
        fakes[1].cards = [{"id": "org/other"}, {"id": "adapter"}]
    await rig.serve(**options)


def pairs(rig):
    """The positions of the prefill and the decode worker of each request."""
    decodes = {seen.headers["X-Request-Id"]: at for at, fake in enumerate(rig.decodes) for seen in fake.seen}
    return {
        (at, decodes[seen.headers["X-Request-Id"]])
        for at, fake in enumerate(rig.prefills)
        for seen in fake.seen
    }


@every_flow
async def test_a_request_goes_by_its_model(rig):
    await two_models(rig)
    for model in ["m", "m", "org/other", "adapter"] * 3:
        assert (await rig.complete(model=model)).status == 200
    assert [len(fake.seen) for fake in rig.prefills + rig.decodes] == [6] * 4
    assert (await rig.complete(model="third")).error == (404, "model_not_found")
    assert (await rig.post(COMPLETIONS, {"prompt": "a"})).error == (400, "invalid_request")


async def test_all_models_are_listed_once(rig):
    await two_models(rig)
    assert [card["id"] for card in (await rig.get("/v1/models")).json["data"]] == [
        "m",
        "org/other",
        "adapter",
    ]
    for name in "org/other", "org%2Fother":
        assert (await rig.get(f"/v1/models/{name}")).json["id"] == "org/other"
    assert (await rig.get("/v1/models/third")).error == (404, "model_not_found")


async def test_a_model_whose_workers_have_gone_is_not_served_by_another(rig):
    await two_models(rig, health_interval=0.01)
    for role, fakes in ("prefill", rig.prefills), ("decode", rig.decodes):
        await rig.post("/instances/remove", {"type": role, "instances": fakes[1].name})
    await rig.until("worker_ready", 2)
    reply = await rig.complete(model="adapter")
    assert reply.error == (503, "no_healthy_worker") and "'adapter'" in reply.json["error"]["message"]


async def test_an_adapter_that_is_loaded_later_is_followed(rig):
    await two_models(rig, health_interval=0.01)
    fakes = rig.prefills[0], rig.decodes[0]
    for fake in fakes:
        fake.cards, fake.checks = [*fake.cards, {"id": "new"}], 0
    await eventually(lambda: all(fake.checks > 2 for fake in fakes))
    assert (await rig.complete(model="new")).status == 200


async def test_with_one_model_another_name_is_for_the_workers_to_judge(rig):
    await rig.start(2, 1)
    assert (await rig.complete(model="typo")).json == {"error": {"message": "said 404"}}
    assert await rig.metric("worker_errors_total") == 0


@every_flow
@pytest.mark.parametrize("said", ["path", "version"])
async def test_a_rolling_upgrade_mixes_nothing(rig, said):
    await rig.workers(3, 2)
    for fake, weights in zip(rig.prefills + rig.decodes, ["v1", "v2", "v3", "v2", "v1"], strict=True):
        fake.has(**{said: weights})
    await rig.serve()
    for _ in range(12):
        assert (await rig.complete()).status == 200
    assert pairs(rig) == {(0, 1), (1, 0)}
    rig.decodes[0].always = answers(500)  # Its prefill worker is then of no use either.
    assert [(await rig.complete()).status for _ in range(4)] == [200] * 4


@engines
async def test_different_paths_are_refused_until_the_weights_are_given_one_name(rig):
    prefill, decode = await rig.workers()
    prefill.has(path="/mnt/llama")
    decode.has(path="/data/llama")
    await rig.serve()
    for reply in await rig.complete(), await rig.get("/health"):
        assert reply.status == 503 and "'/mnt/llama'" in reply.json["error"]["message"]
        assert "?weights=" in reply.json["error"]["message"]
    assert prefill.seen == []
    await rig.serve(
        prefill=f"{prefill.url}?weights=llama&bootstrap_port={prefill.address.port}",
        decode=f"{decode.url}?weights=llama",
    )
    assert (await rig.complete()).status == 200


async def test_announced_weights_count_for_more_than_paths(rig):
    await rig.workers(2, 2)
    registry = await rig.stack.enter_async_context(kvflow.Registry("127.0.0.1:0"))
    for role, fakes in ("prefill", rig.prefills), ("decode", rig.decodes):
        for at, fake in enumerate(fakes):
            fake.has(path=f"/{role}")
            await rig.stack.enter_async_context(
                announce(registry.url, role, fake.url, weights=f"digest {at}")
            )
    await rig.serve(prefill=[], decode=[], registry=registry.url)
    for _ in range(6):
        assert (await rig.complete()).status == 200
    assert pairs(rig) == {(0, 0), (1, 1)}


@only("bootstrap")
async def test_sglang_answers_to_any_name_unless_that_may_be_a_model_that_is_not_up_yet(rig):
    await rig.workers(2, 2)
    await rig.prefills[1].stop()
    await rig.serve()
    assert (await rig.complete(model="other")).status == 200
    await rig.decodes[1].stop()
    await rig.serve()
    assert (await rig.complete(model="other")).error == (503, "no_healthy_worker")
    assert (await rig.complete()).status == 200


@pytest.mark.parametrize("trouble", ["down", "unlisted"])
async def test_a_worker_is_not_used_before_it_has_said_what_it_has(rig, trouble):
    prefill, decode = await rig.workers()
    prefill.has(path="/v1")
    decode.has(path="/v2")
    if trouble == "down":
        await decode.stop()
        await rig.serve()
        await decode.start()
    else:
        decode.models = 500
        await rig.serve(health_interval=0.01)
        await rig.until("worker_ready", 1)
    assert (await rig.complete()).error == (503, "no_healthy_worker")


async def test_a_name_for_weights_goes_with_its_announcement(rig):
    prefill, decode = await rig.workers()
    prefill.has(path="/v1")
    decode.has(path="/v2")
    registry = await rig.stack.enter_async_context(kvflow.Registry("127.0.0.1:0"))
    async with announce(registry.url, "decode", decode.url, weights="same"):
        await rig.serve(prefill=f"{prefill.url}?weights=same", registry=registry.url)
        assert (await rig.complete()).status == 200
    while (await rig.get("/health")).status == 200:
        await asyncio.sleep(0.005)
    assert await rig.metric("worker_ready") == 2


async def test_workers_that_share_no_model_are_no_healthy_fleet(rig):
    _, decode = await rig.workers()
    decode.cards = [{"id": "mistyped"}]
    await rig.serve()
    assert "'mistyped'" in (await rig.get("/health")).json["error"]["message"]


async def test_during_an_upgrade_the_version_with_fewer_decode_workers_is_not_overloaded(rig):
    await rig.workers(2, 4)
    for fake in rig.prefills + rig.decodes:
        fake.has(version="2" if fake in (rig.prefills[0], rig.decodes[0]) else "1")
    await rig.serve()
    for decode in rig.decodes:
        decode.always = hangs
    for count in range(1, 61):
        await rig.dial()
        await eventually(lambda count=count: sum(decode.active for decode in rig.decodes) == count)
    assert 15 <= rig.decodes[0].active <= 22
