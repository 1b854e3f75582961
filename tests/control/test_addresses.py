"""Where engines listen, and what they tell their peers."""

import asyncio
import socket

import pytest
from support import FAR, LARGE, NEAR, any_transport, moved, tcp_only
from support.confine import HOSTS, two_hosts
from support.ports import require_ipv6

import kvflow


def port_of(address):
    return int(address.rpartition(":")[2])


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "localhost"])
async def test_blocks_cross_by_each_kind_of_address(lab, host):
    if host == "[::1]":
        require_ipv6()
    near, far = await lab.near(), await lab.far(listen=f"{host}:0")
    near.add_cache(block_nbytes=LARGE)
    await far.add_cache(block_nbytes=LARGE)
    assert host == "localhost" or far.address == f"{host}:{port_of(far.address)}"
    await near.connect(f"{host}:{port_of(far.address)}")
    assert await near.engine.link(far.address) is near.peer
    await near.engine.pull_blocks(near.remote, near.cache, [0, 1], [2, 3])
    assert near.received() == moved(FAR, [0, 1], [2, 3])


@any_transport
async def test_port_zero_reports_the_real_port(lab):
    async def start_engines(side, prefix):
        side.engines = [kvflow.Engine(f"{prefix}{i}", listen="127.0.0.1:0") for i in range(20)]
        for engine in side.engines:
            await engine.start()
        return {f"{prefix}{i}": engine.address for i, engine in enumerate(side.engines)}

    async def link_each(side, addresses):
        pairs = zip(side.engines, addresses, strict=True)
        return [(await engine.link(address)).name for engine, address in pairs]

    children = [await lab.process() for _ in range(3)]
    books = await asyncio.gather(*(c.run(start_engines, p) for c, p in zip(children, "abc", strict=True)))
    assert len({port_of(address) for book in books for address in book.values()} - {0}) == 60
    for child, book in zip(children, books[1:] + books[:1], strict=True):
        assert await child.run(link_each, list(book.values())) == list(book)
    for child in children:
        await child.do(lambda side: asyncio.gather(*(engine.close() for engine in side.engines)))


@any_transport
async def test_a_taken_port_is_refused_by_number(lab):
    near = await lab.near(listen=None)
    with socket.create_server(("127.0.0.1", 0)) as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        with pytest.raises(kvflow.InvalidArgumentError, match=address):
            await lab.near("other", listen=address)
        with pytest.raises(kvflow.InvalidArgumentError, match=r"in use|taken"):
            await near.engine.listen(address)
    await near.engine.listen(address)
    assert near.engine.address == address


@any_transport
async def test_malformed_addresses_are_refused(lab):
    near = await lab.near(listen=None)
    for address in ("", "127.0.0.1", "127.0.0.1:", "127.0.0.1:x", "127.0.0.1:-1", "[::1", "[::1]", None, 80):
        with pytest.raises(kvflow.InvalidArgumentError):
            await near.engine.link(address)
    with pytest.raises(kvflow.InvalidArgumentError, match="65536"):
        await near.engine.listen("127.0.0.1:65536")
    with pytest.raises(kvflow.InvalidArgumentError, match=r"bracket|\["):
        await near.engine.listen("::1:0")


@any_transport
async def test_advertising_a_host_keeps_the_real_port(lab):
    near, far = await lab.near(), await lab.far(advertise="localhost")
    assert far.address == f"localhost:{port_of(far.address)}"
    assert (await near.engine.link(far.address)).name == "far"


@tcp_only
async def test_every_connection_goes_to_the_advertised_port(lab):
    hidden = lab.silent_address()
    relay = await lab.relay(hidden)
    near, far = await lab.near(), await lab.far(listen=hidden, advertise=relay.address)
    near.add_cache(block_nbytes=LARGE)
    await far.add_cache(block_nbytes=LARGE)
    assert far.address == relay.address
    await near.connect(far.address)
    pulled = await near.engine.pull_blocks(near.remote, near.cache, range(8), range(8))
    pushed = await near.engine.push_blocks(near.cache, near.remote, range(8, 16), range(8, 16))
    assert relay.inbound.nbytes >= pulled.nbytes > 0
    assert relay.outbound.nbytes >= pushed.nbytes > 0


@pytest.mark.parametrize("transport", ["tcp", None], ids=["tcp", "any"])
async def test_blocks_cross_between_network_namespaces(lab):
    decode, prefill = await two_hosts(lab)
    await prefill.start("prefill", **lab.options(listen=f"{HOSTS[1]}:0", secret="shared"))
    await decode.start("decode", **lab.options(listen=None, secret="shared"))
    await prefill.add_cache(block_nbytes=LARGE)
    await decode.add_cache(block_nbytes=LARGE)
    await decode.connect(prefill.address)
    await decode.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, [7, 1, 2], [0, 1, 5]))
    await decode.run(lambda side: side.engine.push_blocks(side.cache, side.remote, [8, 9], [11, 10]))
    assert await decode.received() == moved(FAR, [7, 1, 2], [0, 1, 5])
    assert await prefill.received() == moved(NEAR, [8, 9], [11, 10])


@any_transport
async def test_a_wildcard_listener_reports_an_address_that_another_host_can_reach(lab):
    dialler, listener = await two_hosts(lab)
    await listener.start("listener", listen="0.0.0.0:0", secret="shared")
    await dialler.start("dialler", secret="shared")
    assert listener.address == f"{HOSTS[1]}:{port_of(listener.address)}"
    await dialler.do(lambda side, address: side.engine.link(address), listener.address)
    assert await dialler.run(lambda side: side.peer.name) == "listener"
