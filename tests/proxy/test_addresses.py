"""What one host is told to dial leads to the other, or the proxy says what to change."""

import asyncio
import contextlib
import logging
import os
import socket

import aiohttp
import pytest
from aiohttp import web
from support import any_transport, eventually
from support.confine import HOSTS, two_hosts

import kvflow
from kvflow.proxy import Proxy, announce
from kvflow.proxy.flows import layerwise

from .fakes import hangs
from .rig import only

HERE, THERE = HOSTS
REGISTRY = f"tcp://{THERE}:26500"
dialling_flows = pytest.mark.parametrize("flow", ["layerwise", "bootstrap", "transfer-id"])


@pytest.fixture
async def hosts(lab):
    """Each has a stub of a worker on port 8100. The second runs the registry."""
    here, there = await two_hosts(lab)
    for host in (here, there):
        await host.do(start_stub)
    await there.do(lambda side: side.stack.enter_async_context(kvflow.Registry("0.0.0.0:26500")))
    yield here, there
    for host in (here, there):
        await host.do(lambda side: side.stack.aclose())


async def start_stub(side):
    async def answer(request):
        side.asked.append((request.method, request.headers.get("Authorization")))
        return web.json_response({"0": {"engine_id": "e"}})

    os.environ["KVFLOW_SECRET"] = "shared"
    side.stack, side.asked, side.warnings, app = contextlib.AsyncExitStack(), [], [], web.Application()
    logging.getLogger("kvflow").addFilter(lambda record: side.warnings.append(record.getMessage()))
    app.router.add_route("*", "/{route:.*}", answer)
    runner = web.AppRunner(app)
    await runner.setup()
    side.stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "0.0.0.0", 8100).start()


async def serve(side, listen="127.0.0.1:8000", **options):
    await side.stack.enter_async_context(Proxy(bootstrap_port=8100, **options).serve(listen))


async def post(side, url, **body):
    async with aiohttp.ClientSession() as client, client.post(url, json=body) as reply:
        return await reply.json()


async def announced(side, url):
    await side.stack.enter_async_context(announce(REGISTRY, "decode", url))


async def warned(side, words):
    await eventually(lambda: any(words in warning for warning in side.warnings))
    return next(warning for warning in side.warnings if words in warning)


@dialling_flows
@any_transport
async def test_loopback_is_not_given_to_a_decode_worker_on_another_host(hosts, flow):
    here, there = hosts
    options = {"flow": flow, "prefill": "localhost:8100"}
    with pytest.raises(kvflow.InvalidArgumentError, match=r"is on another host, .*; (listen on|give the)"):
        await here.do(serve, decode=f"{THERE}:8100", **options)

    await here.do(serve, **options)
    await here.run(post, "http://127.0.0.1:8000/instances/add", type="decode", instances=f"{THERE}:8100")
    error = (await here.run(post, "http://127.0.0.1:8000/v1/completions", prompt="a"))["error"]
    assert error["code"] == "loopback_address" and "on another host" in error["message"]
    assert {method for method, _ in await there.run(lambda side: side.asked)} == {"GET"}

    # This host's own address is no other host.
    await here.do(serve, "127.0.0.1:8001", decode=f"{HERE}:8100", **options)
    assert "error" not in await here.run(post, "http://127.0.0.1:8001/v1/completions", prompt="a")


@any_transport
async def test_loopback_is_not_announced_to_another_host_nor_taken_from_one(hosts):
    here, there = hosts
    with pytest.raises(kvflow.InvalidArgumentError, match=f"serve on {HERE}"):
        await here.do(announced, "localhost:8100")
    await there.do(announced, "127.0.0.1:8100")  # Its fleet might be on that one host.
    await here.do(serve, registry=REGISTRY)
    assert "an address that this host can reach" in await here.run(warned, "is ignored")
    await there.do(announced, f"{THERE}:8101")
    assert "must listen on" in await here.run(warned, f"{THERE}:8101 gets no requests yet")
    assert await here.run(lambda side: side.asked) == []


@any_transport
async def test_a_caller_from_beyond_loopback_is_not_lent_the_workers_key(hosts):
    here, there = hosts
    await here.do(serve, "0.0.0.0:8000", prefill=f"{HERE}:8100", decode=f"{HERE}:8100", worker_api_key="k")
    for caller, host in (there, HERE), (here, HERE), (here, "127.0.0.1"):
        await caller.run(post, f"http://{host}:8000/v1/completions", prompt="a")
    keys = [key for method, key in await here.run(lambda side: side.asked) if method == "POST"]
    assert keys == [None] * 4 + ["Bearer k"] * 2


@only("layerwise")
async def test_a_decode_worker_that_never_calls_back_is_reported(rig, monkeypatch, caplog):
    monkeypatch.setattr(layerwise, "_CALLBACK_DUE", 0)
    _, decode = await rig.start()
    decode.always = hangs
    waiting = asyncio.create_task(rig.complete())
    await eventually(lambda: "has never called back" in caplog.text)
    assert rig.url in caplog.text and "advertise" in caplog.text
    waiting.cancel()
    await rig.settled()


def test_a_wildcard_cannot_be_advertised():
    with pytest.raises(kvflow.InvalidArgumentError, match="other hosts cannot reach"):
        Proxy(flow="layerwise", advertise="0.0.0.0:8000")


async def test_a_host_name_that_stands_for_loopback_is_refused(rig, monkeypatch):
    as_on_debian = socket.getaddrinfo("127.0.1.1", 0, type=socket.SOCK_STREAM)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: as_on_debian)
    with pytest.raises(kvflow.InvalidArgumentError, match="node-1 stands for loopback"):
        await rig.serve(listen="node-1:0")
