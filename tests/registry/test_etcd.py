"""What only etcd has: a cluster, compaction, revoked leases, TLS and users."""

import asyncio
import traceback
from urllib.parse import quote

import pytest
from registry.members import LEASE, Seen, watching
from registry.servers import EtcdServer, TcpServer, encoded, etcd_cluster, make_certificates
from support import eventually

import kvflow
from kvflow.registry.entries import MAX_KEY_NBYTES, MAX_VALUE_NBYTES, pack_value
from kvflow.registry.gateway import Gateway, error_from

PASSWORD = "hunter2/@:?#%"


@pytest.fixture
def kind():
    return "etcd"


def as_user(server, password=PASSWORD):
    return server.url.replace("://", f"://worker:{quote(password, safe='')}@")


@pytest.mark.heavy
@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_nobody_notices_the_loss_of_the_leader(join, tmp_path, fault):
    async with etcd_cluster(tmp_path) as (url, servers):
        members = [join(url, lease=5) for _ in range(12)]
        for number, member in enumerate(members):
            await member.publish(f"nodes/{number}", "before")
        watchers = [await watching(member) for member in members]
        returns = []
        for member in members:
            member.on_contact.add(lambda: returns.append(None))
        [leader] = [server for server in servers if await server.leads()]
        getattr(leader, fault)()
        await asyncio.gather(*(member.publish(f"nodes/{n}", "after") for n, member in enumerate(members)))
        for seen in watchers:
            await seen.becomes({str(number): "after" for number in range(12)})
        assert await watchers[0].stays(7)
        assert {len(view) for seen in watchers for view in seen.views} == {12}
        assert not returns  # Or a store node would stop serving until it had caught up.


async def test_a_dead_endpoint_is_passed_over_and_prefixes_keep_fleets_apart(lab, server, join):
    url = f"etcd://{lab.silent_address()},{server.address},{lab.silent_address()}"
    await join(f"{url}/fleet").publish("nodes/a", 1)
    await join(f"{url}/fleet-2/").publish("nodes/b", 2)
    await server.call("kv/put", key=encoded("/fleet/nodes/foreign"), value=encoded(b"\xc1"))
    assert (await watching(join(f"{url}/fleet/"))).now == {"a": 1}
    assert (await watching(join(url), "")).now == {}


async def test_a_watch_whose_start_was_compacted_lists_again(server, join, monkeypatch, caplog):
    owner, stream = join(server.url), Gateway.stream
    await owner.publish("nodes/old", 1)

    async def stream_after_a_compaction(gateway, path, request):
        monkeypatch.setattr(Gateway, "stream", stream)
        await owner.publish("nodes/missed", 2)
        await owner.withdraw("nodes/old")
        await server.compact()
        async for reply in stream(gateway, path, request):
            yield reply

    monkeypatch.setattr(Gateway, "stream", stream_after_a_compaction)
    seen = await watching(join(server.url))
    await seen.becomes({"missed": 2})
    await owner.publish("nodes/new", 3)
    await seen.becomes({"missed": 2, "new": 3})
    assert "out of touch" not in caplog.text


async def test_a_listing_of_the_largest_entries_comes_in_replies_that_any_gateway_passes_on(
    server, join, monkeypatch
):
    value, call, sizes = bytes(MAX_VALUE_NBYTES - 3), Gateway.call, []
    names = [str(number).ljust(MAX_KEY_NBYTES - len("nodes/"), "x") for number in range(450)]
    await server.put_all({f"/kvflow/nodes/{name}": pack_value(value) for name in names})

    async def measured(gateway, path, request):
        reply = await call(gateway, path, request)
        sizes.append(sum(len(entry.key) + len(entry.value) for entry in reply.kvs))
        return reply

    monkeypatch.setattr(Gateway, "call", measured)
    assert (await watching(join(server.url, lease=20))).views == [dict.fromkeys(names, value)]
    assert max(sizes) < 4_000_000


@pytest.mark.parametrize("compacted", [False, True])
async def test_a_listing_shows_one_revision_whatever_happens_between_its_pages(
    server, join, monkeypatch, caplog, compacted
):
    before, changes, call = {f"{n:03}": "old" for n in range(450)}, {"000": "new", "449": "new"}, Gateway.call

    async def write(entries):
        await server.put_all({f"/kvflow/nodes/{name}": pack_value(entries[name]) for name in entries})

    async def change_after_the_first_page(gateway, path, request):
        reply = await call(gateway, path, request)
        if reply.more:
            monkeypatch.setattr(Gateway, "call", call)
            await write(changes)
            if compacted:
                await server.compact()
        return reply

    await write(before)
    monkeypatch.setattr(Gateway, "call", change_after_the_first_page)
    seen = await watching(join(server.url, lease=20))
    await seen.becomes(before | changes)
    assert seen.views == ([before | changes] if compacted else [before, before | changes])
    assert not caplog.text


@pytest.mark.parametrize("noticed_by", ["keep-alive", "put"])
async def test_a_revoked_lease_is_replaced(server, join, noticed_by):
    owner = join(server.url, lease=LEASE if noticed_by == "keep-alive" else 600)
    await owner.publish("nodes/a", 1)
    seen = await watching(join(server.url))
    [lease] = (await server.call("lease/leases"))["leases"]
    await server.call("lease/revoke", ID=lease["ID"])
    if noticed_by == "put":
        await owner.publish("other", 2)
    await eventually(lambda: seen.views == [{"a": 1}, {}, {"a": 1}])
    await owner.close()
    assert "leases" not in await server.call("lease/leases")


async def test_a_restart_with_its_data_keeps_the_lease_and_applies_a_withdrawal(server, join):
    owner = join(server.url, lease=30)
    await owner.publish("nodes/a", 1)
    await owner.publish("nodes/b", 2)
    own, leases = await watching(owner), (await server.call("lease/leases"))["leases"]
    server.kill()
    await owner.withdraw("nodes/b")
    assert own.now == {"a": 1}
    await server.resume()
    await owner.publish("nodes/c", 3)
    assert own.now["c"] == 3
    await own.becomes({"a": 1, "c": 3})
    assert (await watching(join(server.url))).now == own.now
    assert (await server.call("lease/leases"))["leases"] == leases


async def test_a_user_logs_in_again_when_its_token_has_ended(server, join, caplog):
    member = join(as_user(server))
    seen = await watching(member)
    await member.publish("nodes/a", "before there were users")
    await server.require_user("worker", PASSWORD)
    await member.publish("nodes/a", "with the first token")
    await server.call("auth/user/changepw", name="worker", password=PASSWORD)  # ends the user's tokens
    await member.publish("nodes/a", "with the second")
    assert (await watching(member, "nodes/a")).now == {"": seen.now["a"]} == {"": "with the second"}
    assert "out of touch" not in caplog.text


async def test_a_user_asks_for_nothing_that_some_releases_keep_for_root(server, join, monkeypatch):
    call = Gateway.call

    async def as_etcd_3_6_0(gateway, path, request):
        if path.startswith(("maintenance/", "cluster/")):
            raise error_from("etcdserver: permission denied")
        return await call(gateway, path, request)

    monkeypatch.setattr(Gateway, "call", as_etcd_3_6_0)
    await server.require_user("worker", PASSWORD)
    seen = await watching(join(as_user(server)))
    await join(as_user(server)).publish("nodes/a", 1)
    await seen.becomes({"a": 1})


async def test_wrong_credentials_are_denied_and_never_shown(server, join, caplog):
    caplog.set_level("DEBUG")
    await server.require_user("worker", PASSWORD)
    for url in (as_user(server, "hunter3"), server.url, as_user(server) + "/another-fleet"):
        engine, member = kvflow.Engine(registry=url), join(url)
        for call in (engine.start, lambda member=member: member.publish("key", 1)):
            with pytest.raises(kvflow.AccessDeniedError, match=server.address) as caught:
                await call()
            shown = [*traceback.format_exception(caught.value), repr(member), repr(vars(engine)), caplog.text]
            assert "hunter" not in "".join(shown)
            del caught


async def test_a_denied_publish_leaves_the_member_working(server, join, caplog):
    await server.require_user("worker", PASSWORD)
    span = {"permType": "READWRITE", "key": encoded("/fleet/nodes/"), "range_end": encoded("/fleet/nodes0")}
    await server.call("auth/role/grant", name="worker", perm=span)
    member = join(as_user(server) + "/fleet")
    seen = await watching(member)
    with pytest.raises(kvflow.AccessDeniedError, match="role"):
        await member.publish("forbidden", 1)
    await member.publish("nodes/a", 2)
    assert seen.now == {"a": 2}
    assert "out of touch" not in caplog.text


async def test_tls_checks_both_ends(join, tmp_path):
    files = make_certificates(tmp_path)
    ca, identity = f"ca={files}/ca.pem", f"cert={files}/client.pem&key={files}/client.key"
    async with EtcdServer(tmp_path, certificates=files) as server:
        await server.require_user("worker", PASSWORD)
        member = join(f"{as_user(server)}?{ca}&{identity}")
        seen = await watching(member)
        await member.publish("nodes/a", 1)
        assert seen.now == {"a": 1}
        with pytest.raises(kvflow.AccessDeniedError, match="ca="):
            await join(f"{as_user(server)}?{identity}").watch("", Seen())
        with pytest.raises(kvflow.AccessDeniedError, match="cert="):
            await asyncio.wait_for(join(f"{as_user(server)}?{ca}").watch("", Seen()), 10)
        await member.close()


class WithoutGateway(EtcdServer):
    def _command(self):
        return [*super()._command(), "--enable-grpc-gateway=false"]

    _serving = TcpServer._serving


async def test_a_gateway_that_is_off_is_named(join, tmp_path):
    async with WithoutGateway(tmp_path) as server:
        with pytest.raises(kvflow.ProtocolError, match="set enable-grpc-gateway to true"):
            await join(server.url).publish("key", 1)


async def test_the_wrong_kind_of_registry_is_an_error(server, join, tmp_path):
    async with TcpServer(tmp_path) as embedded:
        with pytest.raises(kvflow.ProtocolError, match="not etcd"):
            await asyncio.wait_for(join(f"etcd://{embedded.address}").publish("key", 1), 10)
