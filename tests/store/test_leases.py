"""A node takes its room back however a client's lease on it ends."""

import math

import pytest
from support import WAIT_TIMEOUT, any_transport, eventually

from kvflow import ExpiredError, ProtocolError
from kvflow.engine.lowlevel import LowLevel

KEY = bytes(16)


async def node_and_asker(fleet):
    """A node in this process, and a way to send it raw queries from a second engine."""
    store, near = await fleet.client("1MiB")
    other = await fleet.lab.near("other")
    peer = await other.engine.link(near.engine.address)

    def ask(*query):
        return LowLevel(other.engine).ask(peer, "asking", [store._node.name, *query], WAIT_TIMEOUT)

    return store, near.engine, other.engine, ask


@any_transport
@pytest.mark.parametrize("end", ["expiry", "return", "unlink"])
async def test_a_write_that_is_never_committed_leaves_nothing(fleet, end):
    store, engine, other, ask = await node_and_asker(fleet)
    await ask("write", b"lease", 0 if end == "expiry" else math.inf, [KEY], [1000], 0)
    if end != "expiry":
        assert store.stats()["used_nbytes"] == 1024
        assert [engine.stats()[name] for name in ("grants", "offers", "reservations")] == [2, 0, 0]
        await (ask("return", b"lease") if end == "return" else other.close())
    await eventually(lambda: store.stats()["used_nbytes"] == 0)
    assert [engine.stats()[name] for name in ("grants", "operations")] == [1, 0]
    if end != "unlink":
        with pytest.raises(ExpiredError):
            await ask("commit", b"lease")
    assert store.stats()["keys"] == 0


@any_transport
async def test_a_refused_query_holds_no_room(fleet):
    store, _, _, ask = await node_and_asker(fleet)
    await ask("write", b"lease", math.inf, [KEY], [1000], 0)
    assert await ask("commit", b"lease") == [True]
    await ask("read", b"lease", math.inf, [KEY])
    with pytest.raises(ProtocolError, match="taken"):
        await ask("read", b"lease", math.inf, [KEY])
    with pytest.raises(ProtocolError, match="taken"):
        await ask("write", b"lease", math.inf, [b"another"], [1000], 0)
    with pytest.raises(ExpiredError):
        await ask("commit", b"lease")
    await ask("remove", [KEY])
    assert store.stats()["used_nbytes"] == 1024
    await ask("return", b"lease")
    assert store.stats()["used_nbytes"] == 0
