"""A node takes its room back however a client's lease on it ends."""

import contextlib
import math

import numpy as np
import pytest
from support import WAIT_TIMEOUT, any_transport, eventually

from kvflow import ExpiredError, KVFlowError
from kvflow.store import wire
from kvflow.store.keys import digests
from kvflow.store.session import Session
from kvflow.store.wire import Verb

pytestmark = any_transport

KEYS = digests("model", ["key"])


def write(ttl):
    columns = [
        np.array([value], dtype)
        for value, dtype in [(1000, "i8"), (0, "f8"), (0, "i4"), (1, "u1"), (0, "u8")]
    ]
    return wire.request(Verb.WRITE, (False, 0, ttl, 0, 0), b"", KEYS, *columns, b"")


def commit(answer):
    return wire.request(Verb.COMMIT, (int.from_bytes(answer[:8], "little"),))


async def node_and_session(fleet):
    """A node in this process, and a way to make raw calls on it from a second engine."""
    (node, near), (client, other) = await fleet.client("1MiB"), await fleet.client()
    return node, near.engine, other.engine, Session(client._fleet, WAIT_TIMEOUT)


@pytest.mark.parametrize("end", ["expiry", "return", "unlink"])
async def test_a_write_that_is_never_committed_leaves_nothing(fleet, end):
    node, engine, other, session = await node_and_session(fleet)
    (member,) = session.members
    async with contextlib.AsyncExitStack() as claim:
        _, answer = await claim.enter_async_context(
            session.claim(member, write(0 if end == "expiry" else math.inf))
        )
        if end != "expiry":
            assert node.stats()["used_nbytes"] == 1024
            assert [engine.stats()[name] for name in ("grants", "offers", "reservations")] == [2, 0, 0]
            await (claim.aclose() if end == "return" else other.close())
        await eventually(lambda: node.stats()["used_nbytes"] == 0)
        assert engine.stats()["grants"] == 1
        if end != "unlink":
            with pytest.raises(ExpiredError):
                await session.ask_one(member, commit(answer))
    assert node.stats()["keys"] == 0


async def test_a_removed_value_keeps_its_room_until_its_reader_is_done(fleet):
    node, _, _, session = await node_and_session(fleet)
    (member,) = session.members
    await node.put("key", bytes(1000))
    async with session.claim(member, wire.request(Verb.READ, (False, 0, math.inf, 0), KEYS)) as (_, answer):
        with pytest.raises(ExpiredError):
            await session.ask_one(member, commit(answer))
        assert await node.remove(["key"]) == [True]
        assert node.stats()["used_nbytes"] == 1024
    await eventually(lambda: node.stats()["used_nbytes"] == 0)


async def test_a_call_that_is_cut_short_holds_no_room(fleet):
    node, _, _, session = await node_and_session(fleet)
    with pytest.raises(KVFlowError, match="truncated"):
        async with session.claim(session.members[0], write(math.inf)[:-1]):
            pass
    assert node.stats()["used_nbytes"] == 0
