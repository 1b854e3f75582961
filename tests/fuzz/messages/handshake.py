"""What two engines say until they are linked."""

import contextlib
from unittest import mock

from kvflow import KVFlowError, PeerLostError
from kvflow._native import Tls
from kvflow.engine.negotiation import Hello

from ..cases import NO_DIALS
from ..doubles import TRUST, admitted, frames, hearing, opening
from ..variants import packed, unpacked
from .stage import TARGET

HELLO, TOKEN = Hello(name="far", incarnation="0" * 16, transports=["local", "tcp"], liveness=10.0), bytes(16)
CONN_INFO = {"local": b"\x0c\0\0\0another host", "ipc": bytes(4), "tcp": b"\1\0\0\0"}
PROBES = [0, {}], [0, CONN_INFO], [0, {"local": 0, "ipc": 1, "tcp": 2}]


def dialers_openings(_):
    client_hello, _ = Tls(b"another key", True).shake_hands(b"")
    return [opening(["link", {}], dialing=True), opening(client_hello, dialing=True, wants_tls=True)]


@TARGET.case(dialers_openings, raises=[KVFlowError])
async def a_stranger_dials(_, data):
    with hearing(data) as connection:
        await connection.admit(TRUST)


@TARGET.case(lambda _: [opening(["a reply"], dialing=False)], raises=[KVFlowError])
async def a_stranger_listens(_, data):
    with hearing(data) as connection:
        await connection.introduce(TRUST, None)


@contextlib.contextmanager
def until_lanes():
    """With no network, a negotiation can get no further."""
    try:
        yield
    except PeerLostError as error:
        if not any(end in str(error) for end in ("left out some lanes", NO_DIALS)):
            raise


@TARGET.case(lambda _: [packed(["link", HELLO], *PROBES, [0, {}])], raises=[KVFlowError])
async def a_dialer_negotiates(stage, data):
    async with admitted(data, frames) as arrival:
        with until_lanes():
            await stage.listener.connections._admit(*arrival)


@TARGET.case(lambda _: [packed(HELLO, *PROBES, [0, {"token": TOKEN}])], raises=[KVFlowError])
async def a_listener_negotiates(stage, data):
    reply, *rest = unpacked(data) or [None]
    with hearing(opening(reply, dialing=False) + frames(*rest)) as connection, until_lanes():
        theirs = await stage.listener.connections.introduce(connection)
        await stage.listener.links.meet(connection, theirs, "far.invalid:1")


@TARGET.case(lambda _: [packed(["lane", {"token": TOKEN, "index": 1}])], raises=[KVFlowError])
async def a_lane_joins(stage, data):
    lanes = {0: None, 1: None}
    with mock.patch.dict(stage.listener.links.negotiator._awaited_lanes, {TOKEN: lanes}):
        async with admitted(data, frames) as arrival:
            await stage.listener.connections._admit(*arrival)
    (joined,) = filter(None, lanes.values())
    joined.close()
    assert lanes.keys() == {0, 1}
