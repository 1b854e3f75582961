"""What the registry and its members say, and the entries that members publish."""

import contextlib

import kvflow
from kvflow import KVFlowError, PeerLostError, ProtocolError
from kvflow.engine.directory import Directory
from kvflow.engine.lowlevel import LowLevel
from kvflow.proxy.fleet import discovery
from kvflow.registry.messages import PURPOSE
from kvflow.registry.tcp import _TcpSession
from kvflow.registry.view import CachedView
from kvflow.store.fleet import Fleet

from ..doubles import admitted, hearing
from ..variants import packed, unpacked
from .stage import TARGET, WAIT_TIMEOUT


def listings(_):
    engine = {"name": "far", "address": "far.invalid:1", "since": 1}
    return [
        packed(engine, engine | {"since": 2}),
        packed(["1", "ab", "a", "a:1", "m", 256, 0], ["2", "cd", "b", "b:1", "m", 512, 1024]),
        packed({"role": "prefill", "url": "http://a:1"}),
    ]


@TARGET.case(listings, raises=[KVFlowError])
async def members_publish_entries(stage, data):
    view = {str(number): value for number, value in enumerate(unpacked(data))}
    directory, store = Directory(None, stage.engine._settings), kvflow.Store(stage.engine)
    directory._changed(view)
    directory.find("far")
    discovery._read(view, from_another_host=True)
    store._fleet = Fleet(LowLevel(stage.engine))
    try:
        store._fleet.update(view)
        assert await store.exists(["a", "b"]) == [False, False]
    finally:
        await store._fleet.close()


@TARGET.case(lambda _: [packed([PURPOSE, {"lease": 10.0}])], raises=[KVFlowError])
async def a_member_joins(_, data):
    registry = kvflow.Registry()
    try:
        async with admitted(data, packed) as arrival:
            await registry._serve(*arrival)
    finally:
        assert not registry._members


def requests(_):
    verbs = [
        ("watch", "a/"),
        ("put", "a/1"),
        ("beat", ""),
        ("delete", "a/1"),
        ("unwatch", "a/"),
        ("leave", ""),
    ]
    return [packed(*([verb, key, b"\1"] for verb, key in verbs))]


def raise_unless_it_just_ended(reason):
    if type(reason) is not PeerLostError:
        raise reason


@TARGET.case(requests, raises=[ProtocolError])
async def a_member_asks_the_registry(_, data):
    registry = kvflow.Registry()
    try:
        with hearing(data) as connection:
            raise_unless_it_just_ended(await registry._serve_member(connection, WAIT_TIMEOUT))
    finally:
        table = registry._table
        assert not (table._entries or table._watchers or table._nbytes)


def news(_):
    listing, changes = ["listing", "a/", {"a/1": packed([1])}], ["changes", "a/", {"a/1": None, "a/2": b"\1"}]
    return [packed(listing, ["done", 0, ""], changes, ["beat", "", None], listing)]


@TARGET.case(news, raises=[ProtocolError])
async def the_registry_tells_a_member(_, data):
    view = CachedView("a/", WAIT_TIMEOUT)
    try:
        with hearing(data) as connection:
            session = _TcpSession(connection, WAIT_TIMEOUT)
            session._views[view.prefix] = view
            async with contextlib.aclosing(session):
                raise_unless_it_just_ended(await session.stream.wait_closed())
    finally:
        view.pause_expiry()
