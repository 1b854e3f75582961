"""Bad arguments and strangers."""

import asyncio

import msgpack
import pytest
from support import eventually, started

import kvflow
from kvflow import AccessDeniedError, ClosedError, InvalidArgumentError, PeerLostError
from kvflow.control.address import parse_address
from kvflow.control.connection import Connection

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


async def test_a_call_outside_the_groups_run_or_loop_is_refused(ranks):
    assert_all(await outcomes(ranks.new(0, 2).barrier()), ClosedError, "not started")
    _, second = await ranks.near(2)
    errors = await outcomes(asyncio.to_thread(asyncio.run, second.barrier()))
    assert_all(errors, InvalidArgumentError, "another event loop")


@pytest.mark.parametrize("culprit", [0, 1], ids=["host", "guest"])
@pytest.mark.parametrize("early", [True, False], ids=["before the others", "after them"])
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda group: group.all_gather(object()), "msgpack"),
        (lambda group: group.all_gather({(1, 2): 3}), "msgpack"),
        (lambda group: group.all_gather("\ud800"), "msgpack"),
        (lambda group: group.all_gather(bytes(2 << 20)), "1 MiB"),
        (lambda group: group.broadcast(root=3), "root must be"),
        (lambda group: group.barrier(timeout=-1), "timeout"),
    ],
    ids=["object", "key", "surrogate", "size", "root", "timeout"],
)
async def test_a_refused_call_fails_its_round_on_every_rank(ranks, culprit, early, call, cause):
    groups = await ranks.near(3)
    others = [group.all_gather("stale") for group in groups if group.rank != culprit]
    if early:
        errors = await outcomes(call(groups[culprit])) + await outcomes(*others)
    else:
        waiting = asyncio.create_task(outcomes(*others))
        await eventually(lambda: groups[0]._parts[1]._rounds._open)
        errors = await outcomes(call(groups[culprit])) + await waiting
    assert_all(errors, InvalidArgumentError, cause)
    assert [error.peer for error in errors[1:]] == [f"rank {culprit}"] * 2
    assert await asyncio.gather(*(group.all_gather(group.rank) for group in groups)) == [[0, 1, 2]] * 3


async def test_ranks_that_all_refuse_a_call_stay_in_step(ranks):
    groups = await ranks.near(3)
    assert_all(await outcomes(*(group.all_gather(object()) for group in groups)), InvalidArgumentError)
    assert await asyncio.gather(*(group.all_gather(group.rank) for group in groups)) == [[0, 1, 2]] * 3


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


async def test_strangers_are_turned_away_and_harm_nobody(lab, ranks, monkeypatch):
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
        await connection.introduce(b"", ["group", [1, 2]])
        connection._write(sent)
        assert_all(await outcomes(hosting), PeerLostError, "rank 1 sent a malformed message")
