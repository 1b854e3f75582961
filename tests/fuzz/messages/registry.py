"""What the registry and its members say, and the entries that members publish."""

import contextlib

import kvflow
from kvflow import KVFlowError, PeerLostError, ProtocolError
from kvflow.engine.directory import Directory
from kvflow.proxy import discovery
from kvflow.registry.channel import PURPOSE, channel_over
from kvflow.registry.tcp import _TcpSession
from kvflow.registry.view import KeptView
from kvflow.store.client import Client

from ..doubles import admitted, hearing
from ..variants import packed, unpacked
from .stage import PATIENCE, TARGET


def listings(_):
    engine = {"name": "far", "address": "far.invalid:1", "since": 1}
    return [
        packed(engine, engine | {"since": 2}),
        packed([1, "ab", "a", "a:1", 256], [2, "cd", "b", "b:1", 512]),
        packed({"role": "prefill", "url": "http://a:1"}),
    ]


@TARGET.case(listings, raises=[KVFlowError])
async def members_publish_entries(stage, data):
    view = {str(number): value for number, value in enumerate(unpacked(data))}
    directory, store = Directory(None, stage.engine._settings), kvflow.Store(stage.engine)
    directory._changed(view)
    directory.find("far")
    discovery._read(view, from_another_host=True)
    store._client = Client(stage.parts, PATIENCE)
    store._members_changed(view)
    assert await store.exists(["a", "b"]) == [False, False]


@TARGET.case(lambda _: [packed([PURPOSE, [10.0]])], raises=[KVFlowError])
async def a_member_joins(_, data):
    registry = kvflow.Registry()
    try:
        async with admitted(data, packed) as arrival:
            await registry._attend(*arrival)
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


@contextlib.asynccontextmanager
async def channel_hearing(data):
    with hearing(data) as connection:
        async with channel_over(connection, PATIENCE) as channel:
            try:
                yield channel
            except PeerLostError as error:
                if isinstance(error, ProtocolError):
                    raise


@TARGET.case(requests, raises=[ProtocolError])
async def a_member_asks_the_registry(_, data):
    registry = kvflow.Registry()
    try:
        async with channel_hearing(data) as channel:
            await registry._serve(channel)
    finally:
        table = registry._table
        assert not (table._entries or table._watchers or table._nbytes)


def news(_):
    listing, changes = ["listing", "a/", {"a/1": packed([1])}], ["changes", "a/", {"a/1": None, "a/2": b"\1"}]
    return [packed(listing, ["done", 0, ""], changes, ["beat", "", None], listing)]


@TARGET.case(news, raises=[ProtocolError])
async def the_registry_tells_a_member(_, data):
    view = KeptView("a/", PATIENCE)
    try:
        async with channel_hearing(data) as channel:
            session = _TcpSession(channel, PATIENCE)
            session._views[view.prefix] = view
            await session.run()
    finally:
        view.hold()
