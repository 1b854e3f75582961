"""`--workers`: several processes that are one proxy. Each request here comes on a new connection."""

import asyncio
import json
import os
import signal
from pathlib import Path

import aiohttp
import pytest
from support import eventually

from .fakes import RESPONSES, Decode, Prefill, answers, hangs, text_for
from .rig import only
from .test_command import draining
from .test_fleet import change, hold


async def start(rig, prefills, decodes, *words):
    await rig.workers(prefills, decodes)
    workers = (
        "--prefill",
        *(fake.url for fake in rig.prefills),
        "--decode",
        *(fake.url for fake in rig.decodes),
    )
    process = await rig.command(
        "--workers", 3, "--flow", rig.flow, "--health-interval", 600, *workers, *words
    )
    connector = aiohttp.TCPConnector(force_close=True, limit=0)
    rig.client = await rig.stack.enter_async_context(aiohttp.ClientSession(connector=connector))
    return process


def followers(process):
    return list(map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()))


def clients_of(pid, rig):
    """How many connections from clients it holds."""
    port = f":{int(rig.url.rpartition(':')[2]):04X}"
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    sockets = {f"socket:[{row[9]}]" for row in rows if row[1].endswith(port) and row[3] == "01"}
    return sum(os.path.basename(os.path.realpath(fd)) in sockets for fd in Path(f"/proc/{pid}/fd").iterdir())


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except OSError:
        return True


async def test_load_limits_affinity_errors_and_metrics_are_those_of_one_proxy(rig, tmp_path):
    process = await start(rig, 3, 3, "--max-in-flight", 60, "--access-log", tmp_path / "log")
    for _ in range(10):
        for topic in "abc":
            await rig.complete(topic * 2000)
    assert [{seen.body["prompt"][0] for seen in fake.seen} for fake in rig.prefills] == [{"a"}, {"b"}, {"c"}]
    assert await rig.metric("requests_total") == await rig.metric("prefill_seconds_count") == 30

    rig.decodes[2].always = answers(500)
    for decode in rig.decodes[:2]:
        decode.always = hangs
    waiting = []
    for count in range(1, 61):
        waiting.append(asyncio.create_task(rig.complete()))
        await eventually(lambda count=count: sum(decode.active for decode in rig.decodes[:2]) == count)
    assert all(clients_of(pid, rig) for pid in (process.pid, *followers(process)))
    assert [decode.active for decode in rig.decodes] == [30, 30, 0]
    assert await rig.metric("worker_errors_total") == 2
    for _ in range(12):
        assert (await rig.complete()).error == (429, "too_many_requests")
        assert (await rig.get("/healthcheck")).json["request_num"] == 60
    assert (await rig.post("/abort_requests", {})).json["aborted"] == 60
    assert {reply.status for reply in await asyncio.gather(*waiting)} == {499}
    await rig.settled()
    assert len([json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]) == 30 + 60 + 12 + 1
    assert [fake.checks for fake in rig.prefills + rig.decodes] == [1] * 6


async def test_an_admin_call_holds_everywhere_once_it_has_returned(rig):
    await start(rig, 1, 1)
    await rig.workers(0, 1)
    old, new = rig.decodes
    for _ in range(4):
        await change(rig, "add", "decode", new.name)
        await change(rig, "remove", "decode", old.name)
        old.seen.clear()
        replies = await asyncio.gather(*(rig.post(RESPONSES, {"input": "a"}) for _ in range(10)))
        assert old.seen == []
        assert (await rig.get(f"{RESPONSES}/{replies[0].json['id']}")).json == replies[0].json
        assert (await rig.post("/instances/add", {"type": "none"})).status == 400
        assert (await rig.post("/flush_cache", None)).status == 200
        old, new = new, old
    assert len(rig.prefills[0].resets) == 4


@only("layerwise")
async def test_callbacks_find_their_process_also_in_a_drain(rig):
    process = await start(rig, 1, 1)
    pids, go = followers(process), hold(rig.decodes[0])
    prompts = [f"prompt {number}" for number in range(30)]
    running = asyncio.gather(*map(rig.complete, prompts))
    await eventually(lambda: rig.decodes[0].active == 30)
    for pid in process.pid, *pids:  # As a terminal does.
        os.kill(pid, signal.SIGINT)
    await draining(rig)
    assert {(await rig.complete()).error for _ in range(12)} == {(503, "shutting_down")}
    go.set()
    assert [reply.texts for reply in await running] == [[text_for(prompt)] for prompt in prompts]
    assert (await process.communicate(), process.returncode) == ((b"", b""), 0)
    assert all(map(is_gone, pids))


async def test_a_process_that_dies_is_replaced_and_leaves_no_load_behind(rig):
    process = await start(rig, 1, 1)
    dead = followers(process)[0]
    await asyncio.gather(*(rig.complete() for _ in range(30)))
    assert await rig.metric("requests_total") == 30
    go = hold(rig.decodes[0])
    running = asyncio.gather(*(rig.complete() for _ in range(60)), return_exceptions=True)
    await eventually(lambda: rig.decodes[0].active == 60)
    lost = clients_of(dead, rig)
    os.kill(dead, signal.SIGKILL)
    await eventually(lambda: rig.decodes[0].active == 60 - lost)
    go.set()
    assert sum(isinstance(reply, aiohttp.ClientError) for reply in await running) == lost > 0
    assert {reply.status for reply in await asyncio.gather(*(rig.complete() for _ in range(30)))} == {200}
    await rig.until("in_flight", 0)
    assert await rig.metric("worker_load") == 0 and await rig.metric("requests_total") == 120 - lost
    assert b"is replaced" in await process.stderr.readline()

    pids = followers(process)
    process.kill()
    await eventually(lambda: len(pids) == 2 and all(map(is_gone, pids)))


@pytest.mark.parametrize("count", [1, 2])
async def test_a_port_that_another_proxy_has_is_refused(rig, count):
    await start(rig, 1, 1)
    second = await rig.command("--workers", count, "--port", rig.url.rpartition(":")[2])
    assert b"in use" in (await second.communicate())[1] and second.returncode == 1


@pytest.mark.heavy
@only("bootstrap")
async def test_a_process_that_is_stuck_is_replaced_by_one_that_knows_which_models_have_gone(rig):
    process = await start(rig, 1, 1)
    others = await Prefill(rig).start(), await Decode(rig).start()
    for role, fake in zip(("prefill", "decode"), others, strict=True):
        rig.stack.push_async_callback(fake.stop)
        fake.cards = [{"id": "other"}]
        await change(rig, "add", role, fake.name)
        await change(rig, "remove", role, fake.name)
    os.kill(followers(process)[0], signal.SIGSTOP)
    assert await asyncio.gather(*(rig.metric("worker_ready") for _ in range(20))) == [2] * 20
    assert b"is replaced" in await process.stderr.readline()
    assert {(await rig.complete(model="other")).status for _ in range(30)} == {503}
