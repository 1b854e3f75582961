"""Bad requests, bad options, and who may use which route."""

import socket

import pytest

from kvflow import InvalidArgumentError
from kvflow.proxy import Proxy, announce

from .rig import COMPLETIONS

ADMIN_ROUTES = ["/instances/add", "/instances/remove", "/reset_prefix_cache"]
NOTHING = {"type": "decode", "instances": []}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


async def test_a_body_that_is_not_a_json_object_is_a_400(rig):
    prefill, _ = await rig.start()
    deep = b'{"a":' + b"[" * 20_000 + b"]" * 20_000 + b"}"
    for body in (
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"a": 1} x',
        b'{"a": tru}',
        b'{"\xff": 1}',
        b'{"a": "\xff"}',
        deep,
    ):
        for route in COMPLETIONS, "/instances/add":
            assert (await rig.request("POST", route, data=body)).error == (400, "invalid_json"), body[:20]
    assert prefill.seen == []


async def test_a_body_that_does_not_match_its_encoding_is_a_400(rig):
    await rig.start()
    for encoding in "gzip", "deflate", "br":
        headers = {"Content-Encoding": encoding}
        reply = await rig.request("POST", COMPLETIONS, data=b'{"prompt": "a"}', headers=headers)
        assert reply.error == (400, "invalid_request") and "Encoding" in reply.json["error"]["message"]


async def test_a_request_that_cannot_be_parsed_is_a_400_and_stays_out_of_the_log(rig, caplog):
    await rig.start()
    headers = {"Authorization": "Bearer " + "sesame" * 20_000}
    assert (await rig.request("POST", COMPLETIONS, headers=headers)).error == (400, "invalid_request")
    assert "sesame" not in caplog.text


async def test_choices_that_cannot_be_served_are_a_400(rig):
    prefill, _ = await rig.start()
    cases = [{"n": n} for n in (0, -1, 1.5, "two", [2], 10**30)]
    for fields in [*cases, {"prompt": None, "prompt_embeds": ["a", "b"]}]:
        assert (await rig.complete(**fields)).error == (400, "invalid_request"), fields
    assert prefill.seen == []
    assert len((await rig.complete(n="2")).texts) == 2


async def test_unknown_routes_and_methods_get_json_errors(rig):
    await rig.start()
    assert (await rig.get(COMPLETIONS)).error == (405, "method_not_allowed")
    for route in "/", "/generate", "/v1/metaserver", "/%ff":
        assert (await rig.post(route, {})).error == (404, "not_found")


async def test_a_bad_change_of_instances_changes_nothing(rig):
    _, decode = await rig.start()
    for body in (
        {},
        {"type": "encode", "instances": decode.name},
        {"type": ["decode"], "instances": decode.name},
        {"type": "decode", "instances": [decode.name, "no port"]},
        {"type": "decode", "instances": 8000},
    ):
        assert (await rig.post("/instances/remove", body)).error == (400, "invalid_request")
    assert await rig.metric("worker_ready") == 2


async def test_the_api_key_guards_clients_routes_and_stays_in_the_proxy(rig):
    prefill, decode = await rig.start(api_key="kéy")
    for headers in {}, bearer("ké"), {"Authorization": "Basic kéy"}:
        assert (await rig.complete(headers=headers)).error == (401, "invalid_api_key")
        for route in "/v1/models", "/metrics":
            assert (await rig.get(route, headers=headers)).status == 401
    assert prefill.seen == []
    assert (await rig.get("/healthcheck")).status == 200
    assert (await rig.complete(headers=bearer("kéy"))).status == 200
    assert not any("Authorization" in worker.seen[0].headers for worker in (prefill, decode))


async def test_workers_get_their_own_key(rig):
    workers = await rig.start(worker_api_key="inner")
    await rig.complete(headers=bearer("outer"))
    assert [worker.seen[0].headers.getall("Authorization") for worker in workers] == [["Bearer inner"]] * 2


async def test_the_admin_token_is_not_the_api_key(rig):
    await rig.start(api_key="key", admin_token="token")
    for route in ADMIN_ROUTES:
        for headers, status in ({}, 401), (bearer("key"), 401), (bearer("token"), 200):
            assert (await rig.post(route, NOTHING, headers=headers)).status == status


async def test_with_no_admin_token_the_api_key_guards_the_admin_routes(rig):
    await rig.start(api_key="key")
    for route in ADMIN_ROUTES:
        for headers, status in ({}, 401), (bearer("key"), 200):
            assert (await rig.post(route, NOTHING, headers=headers)).status == status


async def test_beyond_loopback_the_admin_routes_are_shut_without_a_token(rig):
    await rig.start(listen="0.0.0.0:0", api_key="key")
    rig.url = rig.url.replace("0.0.0.0", "127.0.0.1")
    for route in ADMIN_ROUTES:
        assert (await rig.post(route, NOTHING, headers=bearer("key"))).error == (403, "admin_token_needed")


async def test_a_web_page_cannot_use_the_admin_routes(rig):
    await rig.start()
    assert (await rig.post("/instances/add", NOTHING, headers={"Origin": "null"})).status == 403


async def test_a_worker_can_be_written_in_many_ways(rig):
    _, decode = await rig.workers()
    name, port = decode.name, decode.address.port
    ways = [name, f"{name}/", f"{name}/v1", f" HTTP://{name}/v1/ ", f"http://{name}//", f"0.0.0.0:{port}"]
    await rig.serve(decode=[*ways, f"{name}/v1/chat/completions"])
    assert (await rig.get("/healthcheck")).json["decode_instances"] == 1
    assert (await rig.complete()).status == 200


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"prefill": "host"}, "needs a port"),
        ({"prefill": "host:0"}, "needs a port"),
        ({"prefill": "::1:8000"}, "ambiguous"),
        ({"prefill": 8000}, "host:port"),
        ({"decode": ["ftp://host:21"]}, "host:port"),
        ({"decode": ["http://me:pw@host:1"]}, "not text with a password"),
        ({"flow": "push"}, "one of pull, transfer-id"),
        ({"max_body": "lots"}, "max_body"),
        ({"max_in_flight": 0}, "max_in_flight"),
        ({"health_interval": 0}, "health_interval"),
        ({"api_key": ""}, "api_key"),
        ({"worker_api_key": "a\r\nb"}, "worker_api_key"),
        ({"registry": "ftp://host:1"}, "registry"),
    ],
)
def test_a_bad_option_is_named(options, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        Proxy(**options)


async def test_an_address_that_cannot_work_is_refused(rig):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InvalidArgumentError, match="in use"):
        await rig.serve(listen=taken.getsockname())
    with pytest.raises(InvalidArgumentError, match="call back"):
        await rig.serve(listen="0.0.0.0:0", flow="layerwise")


async def test_a_bad_announcement_is_refused(rig):
    for role, url in ("encode", "127.0.0.1:1"), ("decode", "no port"):
        with pytest.raises(InvalidArgumentError):
            await rig.stack.enter_async_context(announce("tcp://127.0.0.1:1", role, url))
