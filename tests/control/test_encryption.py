"""Which connections are encrypted, and what someone on the way can read."""

import asyncio
import contextlib
import os
import time

import pytest
from support import LARGE, SMALL, any_transport
from support.confine import HOSTS, two_hosts
from support.fleet import join
from support.pool import FAR, NEAR, moved
from support.relay import Relay

import kvflow
from kvflow.control.trust import Trust

pytestmark = any_transport

SECRET = "correct horse battery staple"
PRIVATE = "a prompt that nobody else may read"
THERE = HOSTS[1]


async def tapped(side, address):
    """An address that leads there. `side.heard` gains all that passes, either way."""
    relay = Relay(address)
    await relay.start(THERE)
    side.stack.push_async_callback(relay.close)
    side.heard += [relay.outbound.record(), relay.inbound.record()]
    return relay.address


def overheard(side):
    return b"".join(stream for streams in side.heard for stream in streams)


@pytest.fixture
async def hosts(lab):
    """Two hosts with one secret."""

    def prepare(side):
        os.environ["KVFLOW_SECRET"] = SECRET
        side.stack, side.heard = contextlib.AsyncExitStack(), []

    here, there = await two_hosts(lab)
    for host in (here, there):
        await host.do(prepare)
    yield here, there
    for host in (here, there):
        await host.do(lambda side: side.stack.aclose())


async def converse(side, address):
    await side.connect(address)
    await side.engine.pull_blocks(side.remote, side.cache, [0], [1])
    await side.engine.push_blocks(side.cache, side.remote, [2], [3])
    await side.engine.send(side.peer, PRIVATE)
    return side.peer.encrypted


def start_of(side, block):
    return bytes(side.pool.layers[0][block].data.cast("B")[:32])


@pytest.mark.parametrize("block_nbytes", [SMALL, LARGE], ids=["inline", "lanes"])
@pytest.mark.parametrize("dialer", [None, False])
async def test_between_hosts_nothing_is_readable_unless_the_ends_opt_out(hosts, dialer):
    here, there = hosts
    await here.start("near-name", transports="tcp", encrypt=dialer)
    await there.start("far-name", listen=f"{THERE}:0", transports="tcp", encrypt=False)
    for host in hosts:
        await host.add_cache()

    encrypted = await here.run(converse, await there.run(tapped, there.address))
    assert encrypted == await there.run(lambda side: side.peer.encrypted) == (dialer is None)
    assert await here.received() == moved(FAR, [0], [1])
    assert await there.received() == moved(NEAR, [2], [3])
    heard = await there.run(overheard)
    private = PRIVATE.encode(), b"near-name", await there.run(start_of, 0), await here.run(start_of, 2)
    assert [each in heard for each in private] == [not encrypted] * 4


async def test_a_listener_that_has_not_opted_out_has_the_link_encrypted(hosts):
    here, there = hosts
    await here.run(lambda side: os.environ.update(KVFLOW_ENCRYPT="off"))
    await here.start("near", transports="tcp")
    await there.start("far", listen=f"{THERE}:0")
    for host in hosts:
        await host.add_cache()
    assert await here.run(converse, there.address)


@pytest.mark.parametrize("encrypt", [None, False])
async def test_the_same_goes_for_a_registry_and_a_group(hosts, encrypt):
    async def serve(side):
        registry = await side.stack.enter_async_context(kvflow.Registry(f"{THERE}:0", encrypt=False))
        group = kvflow.Group(f"{THERE}:26700", rank=0, size=2, encrypt=False)
        side.joining = asyncio.create_task(side.stack.enter_async_context(group))
        return await tapped(side, registry.url.removeprefix("tcp://")), await tapped(side, f"{THERE}:26700")

    async def gather(side):
        return await (await side.joining).all_gather("rank 0's " + PRIVATE)

    async def take_part(side, registry, group):
        await side.start("listed-name", listen=":0", registry=registry, encrypt=encrypt)
        async with kvflow.Group(group, rank=1, size=2, encrypt=encrypt) as group:
            return await group.all_gather("rank 1's " + PRIVATE)

    here, there = hosts
    gathered = await asyncio.gather(here.run(take_part, *await there.run(serve)), there.run(gather))
    assert gathered == [[f"rank {rank}'s {PRIVATE}" for rank in (0, 1)]] * 2
    heard = await there.run(overheard)
    assert [each in heard for each in (b"listed-name", b"rank 0's", b"rank 1's")] == [encrypt is False] * 3


async def test_an_encrypted_member_stays_listed_while_its_loop_is_blocked(lab):
    async with kvflow.Registry(encrypt="always") as registry:
        far = await lab.far(registry=registry.url, liveness=0.3)
        near = await lab.near(registry=registry.url)
        await far.run(lambda side: time.sleep(1))
        await far.run(join, "1MiB")  # Its requests go between the renewals that a thread has sealed.
        async with kvflow.Store(near.engine, namespace="model") as store:
            assert await store.put("key", b"value") == "stored"


@pytest.mark.parametrize(
    ("transports", "encrypt", "encrypted"),
    [("tcp", None, False), ("tcp", "always", True), (None, "always", False)],
    ids=["loopback", "loopback-always", "local-always"],
)
async def test_within_a_host_only_tcp_is_encrypted_and_only_if_asked(lab, transports, encrypt, encrypted):
    pair = await lab.pair(options={"transports": transports, "encrypt": encrypt}, block_nbytes=LARGE)
    assert pair.peer.encrypted is encrypted
    await pair.assert_unharmed()


async def test_always_leaves_out_what_cannot_be_encrypted(lab):
    pair = await lab.pair(options={"transports": "hixl,rdma,tcp", "encrypt": "always"})
    assert pair.engine._running().links.negotiator.hello["transports"] == ["tcp"] and pair.peer.encrypted
    with pytest.raises(kvflow.InvalidArgumentError, match=r'hixl and rdma cannot be encrypted.*"tcp"'):
        kvflow.Engine(transports="rdma,hixl", encrypt="always")


@pytest.mark.parametrize("memory", ["npu"])
async def test_a_link_with_a_transport_that_bypasses_the_cpu_is_not_called_encrypted(hosts):
    here, there = hosts
    for host, name in zip(hosts, HOSTS, strict=True):
        await host.start(name, listen=f"{name}:0", transports=["hixl", "tcp"])

    async def link(side, address):
        peer = await side.engine.link(address)
        return peer.transport, peer.encrypted

    assert await here.run(link, there.address) == ("hixl", False)


@pytest.mark.parametrize(
    ("written", "meant"),
    [("", "on"), ("1", "on"), (" 'Always' ", "always"), ("OFF", "off"), ("false", "off")],
)
def test_the_variable_is_read_as_people_write_it(transport, monkeypatch, written, meant):
    monkeypatch.setenv("KVFLOW_ENCRYPT", written)
    assert (Trust().encrypt, Trust(encrypt=True).encrypt, Trust(encrypt=False).encrypt) == (
        meant,
        "on",
        "off",
    )


def test_any_other_word_is_refused(transport, monkeypatch):
    monkeypatch.setenv("KVFLOW_ENCRYPT", "never")
    with pytest.raises(kvflow.InvalidArgumentError, match="KVFLOW_ENCRYPT must be on, off or always"):
        kvflow.Engine()
