"""Whatever is done to an encrypted connection's bytes ends it, and never arrives as success."""

import asyncio
import contextlib
import random

import pytest
from support import LARGE, SMALL, any_transport, both_ways, eventually

import kvflow
from kvflow.control import handshake
from kvflow.control.address import parse_address
from kvflow.control.connection import Connection
from kvflow.control.trust import Trust

pytestmark = any_transport

OPTIONS = {"transports": "tcp", "encrypt": "always", "secret": "correct horse battery staple", "workers": 1}
CONTROL, LANE = 0, 1
CHANGED = "changed on their way"


def flip(data, at=-1):
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)


def once(change, connection):
    """Changes the next read of that connection."""
    changes = [change]
    return lambda data, number: changes.pop()(data) if changes and number == connection else data


HARMS = {
    "flipped": flip,
    "repeated": lambda data: data * 2,
    "swapped": lambda data: data[:5] + data[13:21] + data[5:13] + data[21:],
}


@both_ways
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(("block_nbytes", "connection"), [(SMALL, CONTROL), (LARGE, LANE)])
async def test_a_transfer_whose_bytes_are_changed_ends_the_link(lab, way, harm, connection):
    pair = await lab.pair(relayed=True, options=OPTIONS | {"liveness": 600})
    carrying = pair.relay.inbound if way == "pull" else pair.relay.outbound
    # A lane's first read may be a slice's header alone.
    edit = once(HARMS[harm], connection)
    carrying.edit(lambda data, number: edit(data, number) if len(data) > SMALL else data)
    with pytest.raises(kvflow.PeerLostError, match=CHANGED):
        await pair.move(way, [0], [1])
        # The first of two copies of a record is the true one.
        assert (harm, connection) == ("repeated", CONTROL)
        await pair.peer.closed()
        await pair.move(way, [0], [1])
    await pair.peer.closed()

    carrying.edit(None)
    await pair.link()
    await pair.move(way, [0], [1])
    await pair.assert_moved(way, [0], [1])


@pytest.mark.parametrize("block_nbytes", [LARGE])
@pytest.mark.parametrize("forgery", ["replayed", "reflected", "of another link"])
async def test_a_whole_slice_does_not_pass_in_another_place(lab, forgery):
    pair = await lab.pair(relayed=True, options=OPTIONS)
    recorded = bytearray()

    def record(data, number):
        if number == LANE:
            recorded.extend(data)
        return data

    way, carrying = ("push", pair.relay.outbound) if forgery == "reflected" else ("pull", pair.relay.inbound)
    carrying.edit(record)
    await pair.move(way, [0], [1])
    carrying.edit(None)
    lane = LANE
    if forgery == "of another link":
        await pair.engine.unlink(pair.peer)
        await pair.link()
        lane += 2

    substitute = once(lambda _: bytes(recorded), lane)
    pair.relay.inbound.edit(lambda data, number: substitute(b"", number) if number == lane else data)
    with pytest.raises(kvflow.PeerLostError, match=CHANGED):
        await pair.pull([2], [3])


async def test_a_changed_message_ends_a_group(lab):
    address = lab.silent_address()
    relay = await lab.relay(address)
    groups = [
        kvflow.Group(at, rank=rank, size=2, encrypt="always")
        for rank, at in enumerate([address, relay.address])
    ]
    async with contextlib.AsyncExitStack() as stack:
        await asyncio.gather(*map(stack.enter_async_context, groups))
        relay.outbound.edit(lambda data, _: flip(data))
        errors = await asyncio.gather(*(group.all_gather(7) for group in groups), return_exceptions=True)
    assert all(isinstance(error, kvflow.PeerLostError) for error in errors) and CHANGED in str(errors[0])


async def test_a_changed_message_makes_a_registrys_member_connect_again(lab):
    async with kvflow.Registry(encrypt="always") as registry:
        relay = await lab.relay(registry.url.removeprefix("tcp://"))
        connections = relay.outbound.record()
        near = await lab.near(registry=relay.address, liveness=600)
        relay.inbound.edit(once(flip, 0))
        await lab.far(registry=registry.url)
        assert (await near.engine.link("far")).name == "far"
        await eventually(lambda: len(connections) > 1)


def saying_no_to_tls(data, _):
    """A greeting ends with its sender's wish, as msgpack's true."""
    return data[:-1] + b"\xc2" if data.startswith(handshake.preamble()) else data


@pytest.mark.parametrize("asking", [["near"], ["far"], ["near", "far"]], ids="+".join)
async def test_nobody_in_between_can_turn_encryption_off(lab, asking):
    def options(name):
        return OPTIONS | {"encrypt": "always" if name in asking else False}

    near, far = await lab.near(**options("near")), await lab.far(**options("far"))
    relay = await lab.relay(far.address)
    relay.outbound.edit(saying_no_to_tls)
    relay.inbound.edit(saying_no_to_tls)
    with pytest.raises(kvflow.AccessDeniedError):
        await near.engine.link(relay.address)
    assert (await near.engine.link(far.address)).encrypted


async def test_a_dialer_that_knows_the_secret_cannot_skip_tls(lab, monkeypatch):
    far = await lab.far(**OPTIONS)
    monkeypatch.setattr(Connection, "_start_tls", lambda *_: asyncio.sleep(0))
    connection = await Connection.dial(parse_address(far.address))
    with connection, pytest.raises(kvflow.ProtocolError, match="TLS handshake"):
        await connection.introduce(Trust(OPTIONS["secret"]), ["link", {}])


@pytest.mark.parametrize("way", ["outbound", "inbound"])
async def test_no_changed_byte_of_a_handshake_gives_a_link(lab, way):
    near, far = await lab.near(**OPTIONS), await lab.far(**OPTIONS, liveness=2)

    async def link(changed_byte):
        """Gives how many bytes went that way."""
        relay, seen = await lab.relay(far.address), bytearray()

        def change(data, number):
            if number != CONTROL:
                return data
            at = changed_byte - len(seen)
            seen.extend(data)
            return flip(data, at) if 0 <= at < len(data) else data

        getattr(relay, way).edit(change)
        try:
            peer = await near.engine._running().connections.link_once(parse_address(relay.address))
            nbytes = len(seen)
            await peer.regions()
            await near.engine.unlink(peer)
            return nbytes
        finally:
            await relay.cut()

    for at in random.Random(1).sample(range(await link(-1)), 20):
        # A length that has grown leaves an end waiting, until the listener gives up.
        with pytest.raises((kvflow.PeerLostError, kvflow.AccessDeniedError)):
            await link(at)
