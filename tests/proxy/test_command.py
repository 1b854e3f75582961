"""`kvflow proxy` as a process."""

import asyncio
import os
import shutil
import signal
import ssl
import subprocess

import pytest
from support import eventually, require

from .fakes import event, hangs, streams, text_for
from .rig import only


async def draining(rig):
    while (await rig.get("/healthcheck")).json["status"] != "draining":
        await asyncio.sleep(0.005)


@only("layerwise")
async def test_sigterm_lets_requests_finish_even_those_that_await_a_callback(rig):
    prefill, decode = await rig.workers()
    process = await rig.command(
        "--flow", "layerwise", "--prefill", prefill.name, "--decode", f"{decode.url}/v1"
    )
    assert rig.url.startswith("http://127.0.0.1:")
    go = asyncio.Event()

    async def late(request, body):
        await go.wait()
        return await decode.work(request, body)

    decode.always = late
    running = asyncio.create_task(rig.complete(stream=True))
    await eventually(lambda: decode.active)
    process.terminate()
    await draining(rig)
    assert (await rig.complete()).error == (503, "shutting_down")
    go.set()
    assert (await running).texts == [text_for("hello")]
    assert (await process.communicate(), process.returncode) == ((b"", b""), 0)


@pytest.mark.parametrize("impatient", [False, True], ids=["timeout", "second-signal"])
async def test_a_drain_that_is_cut_off_tells_clients_and_releases_blocks(rig, impatient):
    prefill, decode = await rig.workers()
    limit = 600 if impatient else 0.05
    process = await rig.command("--prefill", prefill.url, "--decode", decode.url, "--drain-timeout", limit)
    decode.script += [streams(event({}), then=hangs), hangs]
    reader, _ = await rig.dial(stream=True)
    await reader.readuntil(b"data: {}")
    waiting = asyncio.create_task(rig.complete())
    await eventually(lambda: decode.active == 2)
    process.terminate()
    if impatient:
        await draining(rig)
        process.send_signal(signal.SIGINT)
    assert (await waiting).error == (503, "shutting_down")
    assert b"shutting_down" in await reader.read()
    assert await process.wait() == 0
    assert await rig.outcomes() == ["declined"] * 2


async def test_the_flags_of_vllm_ascends_proxy_work(rig):
    prefill, decode = await rig.workers(2, 1)
    ports = [fake.address.port for fake in rig.prefills]
    await rig.command(
        *("--host", "localhost", "--prefiller-hosts", "127.0.0.1", "localhost", "--prefiller-ports", *ports),
        *("--decoder-hosts", "127.0.0.1", "--decoder-ports", decode.address.port, "--max-retries", 3),
        *("--retry-delay", 0.001, "--max-waiting-retries", 3, "--waiting-retry-interval", 10),
        *("--workers", 2, "--log-level", "DEBUG"),
        env=os.environ | {"OPENAI_API_KEY": "inner"},
    )
    for _ in ports:
        assert (await rig.complete()).texts == [text_for("hello")]
    assert [len(fake.seen) for fake in rig.prefills] == [1, 1]
    assert prefill.seen[0].headers["Authorization"] == "Bearer inner"


@only("bootstrap")
async def test_a_bootstrap_port_follows_its_worker(rig):
    prefill, decode = await rig.workers()
    await rig.command(
        "--flow", "bootstrap", "--prefill", prefill.url, prefill.address.port, "--decode", decode.url
    )
    assert (await rig.complete()).texts == [text_for("hello")]


async def test_a_worker_behind_tls_must_have_a_certificate_for_its_name(rig, tmp_path):
    require(shutil.which("openssl"), "openssl is not installed")
    pem = tmp_path / "both.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=worker -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    prefill, decode = await rig.workers()
    await decode.stop()
    await decode.start(context)
    trusting = os.environ | {"SSL_CERT_FILE": str(pem)}
    await rig.command("--prefill", prefill.url, "--decode", f"https://{decode.name}", env=trusting)
    assert (await rig.complete(stream=True)).texts == [text_for("hello")]
    misnamed = {"type": "prefill", "instances": f"https://localhost:{decode.address.port}"}
    assert (await rig.post("/instances/add", misnamed)).json["current_prefill_instances"] == [prefill.name]


async def test_workers_may_be_separated_by_commas(rig):
    _, decode = await rig.workers(2, 1)
    await rig.command("--prefill", ",".join(fake.name for fake in rig.prefills), "--decode", decode.url)
    assert (await rig.get("/healthcheck")).json["prefill_instances"] == 2


async def test_a_bad_flag_is_one_line(rig):
    process = await rig.command("--prefiller-hosts", "a", "b", "--prefiller-ports", 1)
    _, complaint = await process.communicate()
    assert complaint == b"kvflow proxy: --prefiller-hosts has 2, but --prefiller-ports has 1\n"
    assert process.returncode == 1


async def test_a_drain_waits_until_a_slow_client_has_all_of_its_answer(rig):
    prefill, decode = await rig.workers()
    process = await rig.command("--prefill", prefill.url, "--decode", decode.url)
    word = event("x" * 1000)
    decode.always = streams(*[word] * 8000, b"data: [DONE]\n\n")
    reader, _ = await rig.dial(stream=True)
    pieces = [await reader.read(1)]
    process.terminate()
    while piece := await reader.read(4096):
        pieces.append(piece)
        await asyncio.sleep(0)
    raw = b"".join(pieces)
    assert raw.count(word) == 8000 and raw.endswith(b"\r\n0\r\n\r\n") and await process.wait() == 0
