"""Whom the proxy lends the workers' key to, and serves its admin routes with no token."""

import errno
import os
import socket

import aiohttp
import pytest
from aiohttp import web
from support import any_transport, require
from yarl import URL

import kvflow
from kvflow.proxy import announce

from .rig import COMPLETIONS, every_flow
from .test_refusals import ADMIN_ROUTES, NOTHING, bearer

STRANGER = 54321
FOR_ANOTHER = ["Origin", "Sec-Fetch-Site", "Forwarded", "Via", "X-Forwarded-For", "X-Real-IP"]


def keys_seen(rig):
    """What the workers have been shown on a client's behalf since the last look."""
    fakes = rig.prefills + rig.decodes
    keys = {seen.headers.get("Authorization") for fake in fakes for seen in fake.seen}
    keys |= {headers.get("Authorization") for fake in fakes for headers in fake.listings}
    for fake in fakes:
        fake.seen.clear()
        fake.listings.clear()
    return keys


def become_a_stranger(side):
    "".encode("idna")  # The new user may not be able to read this Python's files.
    os.setgroups([])
    os.setgid(STRANGER)
    os.setuid(STRANGER)


def status_of(side, port, method, route, token):
    body = b'{"prompt": "a", "type": "decode", "instances": []}'
    head = f"{method} {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    head += f"Authorization: Bearer {token}\r\n" if token else ""
    with socket.create_connection(("127.0.0.1", port)) as sock:
        sock.sendall(f"{head}\r\n".encode() + body)
        return int(sock.makefile("rb").readline().split()[1])


@pytest.fixture
async def stranger(lab, rig):
    require(os.geteuid() == 0, "only root can become another user")
    child = await lab.process()
    await child.run(become_a_stranger)
    return lambda method, route, token=None: child.run(status_of, URL(rig.url).port, method, route, token)


@pytest.mark.heavy
@any_transport
@every_flow
async def test_another_os_user_shows_the_workers_its_own_key(stranger, rig):
    await rig.start(worker_api_key="inner")
    for route in ("POST", COMPLETIONS), ("GET", "/v1/models"):
        for token in None, "theirs":
            assert await stranger(*route, token) == 200
            assert keys_seen(rig) == {token and f"Bearer {token}"}
    await rig.complete()
    assert keys_seen(rig) == {"Bearer inner"}


@pytest.mark.heavy
@any_transport
async def test_another_os_user_is_lent_the_key_for_the_proxys_own_but_is_no_admin(stranger, rig):
    await rig.start(worker_api_key="inner", api_key="outer")
    assert await stranger("POST", COMPLETIONS, "outer") == 200
    assert keys_seen(rig) == {"Bearer inner"}
    assert [await stranger("POST", route, "outer") for route in ADMIN_ROUTES] == [403] * 3


@pytest.mark.heavy
@any_transport
@pytest.mark.parametrize(("token", "status"), [(None, 403), ("token", 200)])
async def test_another_os_user_needs_an_admin_token(stranger, rig, token, status):
    await rig.start(admin_token=token)
    assert [await stranger("POST", route, token) for route in ADMIN_ROUTES] == [status] * 3


@pytest.mark.heavy
@any_transport
async def test_with_no_secret_a_worker_is_announced_to_another_user_only_if_insecure(lab):
    async def start_registry(side):
        side.registry = kvflow.Registry(insecure=True)
        become_a_stranger(side)
        await side.registry.start()
        return side.registry.url

    require(os.geteuid() == 0, "only root can become another user")
    other = await lab.process()
    url = await other.run(start_registry)
    with pytest.raises(kvflow.AccessDeniedError):
        await announce(url, "decode", "127.0.0.1:1").__aenter__()
    async with announce(url, "decode", "127.0.0.1:1", insecure=True):
        pass
    await other.do(lambda side: side.registry.close())


@pytest.mark.parametrize("header", FOR_ANOTHER)
async def test_a_browser_or_a_reverse_proxy_is_not_taken_for_its_user(rig, header):
    await rig.start(worker_api_key="inner")
    for headers, key, status in ({}, "inner", 200), ({header: "x"}, "theirs", 403):  # On one connection.
        headers = headers | bearer("theirs")
        await rig.complete(headers=headers)
        await rig.get("/v1/models", headers=headers)
        assert keys_seen(rig) == {f"Bearer {key}"}
        assert (await rig.post("/instances/add", NOTHING, headers=headers)).status == status


async def test_a_caller_that_could_not_be_checked_is_checked_again(rig, monkeypatch):
    def no_descriptor(*ends):
        raise OSError(errno.EMFILE, "Too many open files")

    await rig.start()
    with monkeypatch.context() as patch:
        patch.setattr("kvflow.proxy.callers.remote_owner", no_descriptor)
        assert (await rig.post("/instances/add", NOTHING)).status == 503
    assert (await rig.post("/instances/add", NOTHING)).status == 200


async def test_its_own_user_is_known_on_a_unix_socket(rig, tmp_path_factory):
    await rig.workers()
    runner, path = web.AppRunner(rig.make(worker_api_key="inner").app), tmp_path_factory.mktemp("s") / "s"
    await runner.setup()
    rig.stack.push_async_callback(runner.cleanup)
    await web.UnixSite(runner, path).start()
    async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(path))) as client:
        assert (await client.get("http://localhost/v1/models")).status == 200
    assert keys_seen(rig) == {"Bearer inner"}


async def test_whitespace_is_no_part_of_a_key(rig):
    await rig.start(api_key=" outer\n", worker_api_key=b"inner\r\n")
    assert (await rig.complete(headers=bearer("outer"))).status == 200
    assert keys_seen(rig) == {"Bearer inner"}


@pytest.mark.parametrize("variable", ["KVFLOW_API_KEY", "KVFLOW_ADMIN_TOKEN", "OPENAI_API_KEY"])
async def test_an_empty_variable_is_an_error_and_not_an_open_proxy(rig, variable):
    process = await rig.command(
        "--prefill", "127.0.0.1:1", "--decode", "127.0.0.1:1", env=os.environ | {variable: ""}
    )
    assert rig.url == ""
    _, complaint = await process.communicate()
    assert f"{variable} is blank".encode() in complaint and process.returncode == 1
