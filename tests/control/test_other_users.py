"""With no secret, nothing passes between two OS users, whichever of them listens."""

import contextlib
import os
from pathlib import Path

import pytest
from support import FAR, LARGE, NEAR, any_transport, moved, require
from support.confine import CLONE_NEWUSER, libc

import kvflow
from kvflow.control.address import parse_address
from kvflow.control.connection import Connection
from kvflow.control.trust import Trust

pytestmark = [pytest.mark.heavy, any_transport]

STRANGER = 54321
REFUSAL = rf"one OS user.*{STRANGER}.*same secret= or KVFLOW_SECRET"
# Each end checks for itself, so one that is told to trust anyone is still refused by the other.
whoever_checks = pytest.mark.parametrize(
    ("listener", "dialer"),
    [({}, {}), ({}, {"insecure": True}), ({"insecure": True}, {})],
    ids=["both check", "the listener checks", "the dialer checks"],
)


def become(side, uid):
    # The new user may not be able to read this Python's files.
    assert kvflow.Engine and kvflow.Group and kvflow.Registry and kvflow.Store and kvflow.empty
    side.stack = contextlib.AsyncExitStack()
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)


@pytest.fixture(params=[(0, STRANGER), (STRANGER, 0)], ids=["root listens", "root dials"])
async def users(lab, request):
    require(os.geteuid() == 0, "only root can become another user")
    server, client = await lab.process(seed=FAR), await lab.process(seed=NEAR)
    for child, uid in zip((server, client), request.param, strict=True):
        await child.run(become, uid)
    yield server, client
    for child in (server, client):
        await child.do(lambda side: side.stack.aclose())


async def start_registry(side, **options):
    return (await side.stack.enter_async_context(kvflow.Registry(**options))).url


async def start_store(side, url, capacity=0, **options):
    await side.start("member", listen="127.0.0.1:0", registry=url, **options)
    side.store = await side.stack.enter_async_context(kvflow.Store(side.engine, capacity=capacity))


@whoever_checks
async def test_engines_do_not_link(users, listener, dialer):
    server, client = users
    await server.start("server", listen="127.0.0.1:0", **listener)
    await client.start("client", **dialer)
    with pytest.raises(kvflow.AccessDeniedError, match=REFUSAL):
        await client.do(lambda side, address: side.engine.link(address), server.address)
    assert await server.run(lambda side: side.engine.peers) == {}


async def test_a_lane_is_checked_like_the_first_connection(users):
    async def open_a_lane(side, address):
        with await Connection.dial(parse_address(address)) as lane:
            await lane.introduce(Trust(insecure=True), ["lane", {"token": bytes(16), "index": 0}])

    server, client = users
    await server.start("server", listen="127.0.0.1:0")
    with pytest.raises(kvflow.AccessDeniedError, match=REFUSAL):
        await client.run(open_a_lane, server.address)


@whoever_checks
async def test_a_registry_is_not_joined(users, listener, dialer):
    server, client = users
    url = await server.run(start_registry, **listener)
    with pytest.raises(kvflow.AccessDeniedError, match=REFUSAL):
        await client.run(start_store, url, **dialer)


async def test_a_store_neither_gives_nor_takes_values_through_an_open_registry(users):
    server, client = users
    url = await server.run(start_registry, insecure=True)
    await server.run(start_store, url, "1MiB")
    await server.run(lambda side: side.store.put("key", b"private"))
    await client.run(start_store, url, insecure=True)
    for call, *arguments in (("get", "key"), ("remove", ["key"]), ("put", "other", b"forged")):
        with pytest.raises(kvflow.AccessDeniedError, match=REFUSAL):
            await client.run(lambda side, call, *rest: getattr(side.store, call)(*rest), call, *arguments)
    assert await server.run(lambda side: side.store.exists(["key", "other"])) == [True, False]


@whoever_checks
async def test_a_group_is_not_joined(lab, users, listener, dialer):
    async def join(side, address, rank, **options):
        async with kvflow.Group(address, rank=rank, size=2, **options) as group:
            return await group.all_gather(os.geteuid())

    server, client = users
    address = lab.silent_address()
    first = server.run(join, address, 0, **listener)
    with pytest.raises(kvflow.AccessDeniedError, match=REFUSAL):
        await client.run(join, address, 1, **dialer)
    uid = await server.run(lambda side: os.geteuid())
    assert await server.run(join, address, 1) == await first == [uid, uid]


@pytest.mark.parametrize("options", [{"secret": "shared"}, {"insecure": True}], ids=["secret", "insecure"])
async def test_a_secret_or_consent_at_both_ends_lets_blocks_cross(users, options):
    server, client = users
    await server.start("server", listen="127.0.0.1:0", **options)
    await client.start("client", **options)
    await server.add_cache(block_nbytes=LARGE)
    await client.add_cache(block_nbytes=LARGE)
    await client.connect(server.address)
    await client.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, [0, 1], [2, 3]))
    await client.run(lambda side: side.engine.push_blocks(side.cache, side.remote, [4], [5]))
    assert await client.received() == moved(FAR, [0, 1], [2, 3])
    assert await server.received() == moved(NEAR, [4], [5])


async def test_nobody_in_a_container_is_told_from_the_users_that_it_does_not_map(lab):
    def become_nobody(side):
        libc("unshare", CLONE_NEWUSER)
        Path("/proc/self/uid_map").write_text(f"{nobody} 0 1")

    async def link(side, address, **options):
        async with kvflow.Engine(**options) as engine:
            return (await engine.link(address)).name

    require(os.geteuid() == 0, "only root can become another user")
    nobody = int(Path("/proc/sys/kernel/overflowuid").read_text())
    contained, stranger = await lab.process(), await lab.process()
    await contained.run(become_nobody)
    await stranger.run(become, STRANGER)
    await contained.start("server", listen="127.0.0.1:0")
    assert await contained.run(link, contained.address) == "server"
    with pytest.raises(kvflow.AccessDeniedError, match="not mapped here"):
        await stranger.run(link, contained.address, insecure=True)


async def test_shared_memory_cannot_be_opened(lab):
    def allocate(side):
        side.memory = kvflow.empty(4096, "uint8")
        links = Path(f"/proc/{os.getpid()}/fd").iterdir()
        return [link for link in links if "memfd:kvflow" in os.path.realpath(link)]

    require(os.geteuid() == 0, "only root can become another user")
    owner, stranger = await lab.process(), await lab.process()
    await stranger.run(become, STRANGER)
    [path] = await owner.run(allocate)
    with pytest.raises(PermissionError):
        await stranger.run(lambda side: path.read_bytes())
