"""Bad arguments and connections that are not ranks."""

import asyncio

import msgpack
import pytest
from support import started

import kvflow
from kvflow import AccessDeniedError, ClosedError, InvalidArgumentError, PeerLostError
from kvflow.control.address import parse_address
from kvflow.control.connection import Connection
from kvflow.control.trust import Trust

from .ranks import assert_all, outcomes


@pytest.mark.parametrize("kind", [kvflow.Group, kvflow.blocking.Group], ids=["async", "blocking"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rank": 2}, "rank must be"),
        ({"rank": -1}, "rank must be"),
        ({"rank": "0"}, "rank must be"),
        ({"rank": True}, "rank must be"),
        ({"size": 0}, "size must be"),
        ({"size": 2.0}, "size must be"),
        ({"address": "127.0.0.1:0"}, "choose a port"),
        ({"address": "::1:29600"}, "brackets"),
        ({"address": "udp://127.0.0.1:29600"}, "scheme"),
        ({"timeout": 0}, "timeout"),
        ({"secret": 5}, "secret"),
        ({"insecure": "maybe"}, "insecure"),
    ],
    ids=str,
)
def test_bad_options_are_refused(kind, change, words):
    with pytest.raises(InvalidArgumentError, match=words):
        kind(**{"address": "127.0.0.1:29600", "rank": 0, "size": 2} | change)


async def test_a_refused_call_takes_no_round(ranks):
    assert_all(await outcomes(ranks.new(0, 2).barrier()), ClosedError, "not started")
    first, second = await ranks.near(2)
    errors = await outcomes(
        second.all_gather(object()),
        second.all_gather({(1, 2): 3}),
        second.broadcast(root=2),
        second.broadcast(root=None),
        second.barrier(timeout=-1),
        asyncio.to_thread(asyncio.run, second.barrier()),
    )
    assert_all(errors, InvalidArgumentError)
    assert await asyncio.gather(first.all_gather(0), second.all_gather(1)) == [[0, 1]] * 2


async def test_listening_beyond_loopback_needs_a_secret(ranks):
    with pytest.raises(InvalidArgumentError, match="no secret"):
        await ranks.new(0, 1, "0.0.0.0:0").start()
    for guard in {"secret": "s3"}, {"insecure": True}:
        async with ranks.new(0, 1, "0.0.0.0:0", **guard) as group:
            assert await group.all_gather(1) == [1]


async def test_a_port_that_an_engine_holds_is_refused(lab, ranks):
    address = (await lab.near()).engine.address
    with pytest.raises(InvalidArgumentError, match=r"rank 0.*already in use"):
        await ranks.new(0, 2, address).start()
    with pytest.raises(kvflow.ProtocolError):
        await ranks.new(1, 2, address).start()


async def test_other_connections_are_turned_away_and_harm_nobody(lab, ranks, monkeypatch):
    monkeypatch.setenv("KVFLOW_SECRET", "right")
    hosting = await started(ranks.new(0, 2).start())
    with pytest.raises(AccessDeniedError):
        await ranks.new(1, 2, secret="wrong").start()
    with pytest.raises(kvflow.ProtocolError, match="belongs to a kvflow group"):
        await (await lab.near()).engine.link(ranks.address)
    with await Connection.dial(parse_address(ranks.address)):
        reader, writer = await asyncio.open_connection(*parse_address(ranks.address))
        writer.write(b"GET / HT")
        assert b"not kvflow" in await reader.read()
        writer.close()
        await asyncio.gather(hosting, ranks.new(1, 2, secret="right").start())


@pytest.mark.parametrize(
    "sent",
    [b"\xc1", *map(msgpack.packb, ["text", [9, "barrier", 0, b""], [0, "start", 7, b""], {1: 2}])],
    ids=["not msgpack", "not a call", "skipped round", "no such root", "bad key"],
)
async def test_a_rank_that_sends_nonsense_is_named(ranks, sent):
    hosting = await started(ranks.new(0, 2).start())
    await asyncio.sleep(0)  # lets rank 0 open its port
    with await Connection.dial(parse_address(ranks.address)) as connection:
        await connection.introduce(Trust(), ["group", {"rank": 1, "size": 2}])
        connection._write(sent)
        assert_all(await outcomes(hosting), PeerLostError, "rank 1 sent a malformed message")


async def test_rank_0_ignores_fields_of_a_hello_that_it_does_not_know(ranks):
    hosting = await started(ranks.new(0, 2).start())
    await asyncio.sleep(0)  # lets rank 0 open its port
    with await Connection.dial(parse_address(ranks.address)) as connection:
        hello = {"later": {"release": [3]}, "size": 2, "rank": 1}
        assert await connection.introduce(Trust(), ["group", hello]) == {}
        connection._write(msgpack.packb([0, "start", 0, b"\xc0"]))
        await hosting


async def test_a_rank_ignores_fields_of_a_reply_that_it_does_not_know(ranks, monkeypatch):
    reply = Connection.reply
    monkeypatch.setattr(Connection, "reply", lambda self, fields: reply(self, fields | {"later": 3}))
    await asyncio.gather(*(group.barrier() for group in await ranks.near(2)))


@pytest.mark.parametrize("hello", [[1, 2], None, {"rank": 1}, {"rank": "1", "size": 2}], ids=str)
async def test_a_malformed_hello_is_refused_and_harms_nobody(ranks, hello):
    hosting = await started(ranks.new(0, 2).start())
    await asyncio.sleep(0)  # lets rank 0 open its port
    connection = await Connection.dial(parse_address(ranks.address))
    with connection, pytest.raises(kvflow.ProtocolError, match="hello is malformed"):
        await connection.introduce(Trust(), ["group", hello])
    await asyncio.gather(hosting, ranks.new(1, 2).start())
