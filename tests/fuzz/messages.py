"""Every msgpack message that a peer can send: only the documented errors come of it."""

import contextlib
import logging
from types import SimpleNamespace
from unittest import mock

import msgpack
import numpy

import kvflow
from kvflow import KVFlowError, PeerLostError, ProtocolError
from kvflow.control.handshake import fields
from kvflow.engine.directory import Directory
from kvflow.engine.handoff import wire
from kvflow.engine.handoff.errand import Errand
from kvflow.engine.negotiation import Hello
from kvflow.engine.registrations import _describe
from kvflow.group.calls import Calls
from kvflow.group.guest import Guest
from kvflow.group.host import Host
from kvflow.group.messages import NOTHING, unpack_result
from kvflow.group.options import Options
from kvflow.group.wire import Wire
from kvflow.registry.channel import channel_over
from kvflow.registry.tcp import _TcpSession
from kvflow.registry.view import KeptView
from kvflow.store.arena import rounded
from kvflow.store.client import Client
from kvflow.store.node import Node
from kvflow.store.placement import Member
from kvflow.store.values import Buffers

from .cases import Target
from .doubles import SECRET, answering, fixed_nonces, frames, hearing, opening, turns
from .variants import packed, unpacked

KEYS = [bytes([number]) * 16 for number in range(3)]
PATIENCE = 600  # Only a hang runs out of it.


def register(engine, name, shape, axes, shard=None):
    layers = {key: numpy.zeros(shape, "float16") for key in (0, "last")}
    return engine.register_cache(name, layers, axes=axes, shard=shard, access="rw")


@contextlib.asynccontextmanager
async def stage():
    """An engine that is linked to itself, so that what the fuzzer describes can really be moved."""
    async with (
        kvflow.Engine(transports=["tcp"], timeout=PATIENCE, liveness=PATIENCE) as engine,
        kvflow.Engine(secret=SECRET, transports=["local", "tcp"]) as listener,
    ):
        parts, axes = engine._parts, "kv block token head dim"
        with fixed_nonces(), mock.patch.object(logging.getLogger("kvflow"), "disabled", True):
            yield SimpleNamespace(
                engine=engine,
                parts=parts,
                listener=listener._parts,
                peer=parts.links.to_self(),
                own=register(engine, "own", (2, 4, 4, 1, 2), axes, kvflow.Shard(0, 4, 2)),
                alike=register(engine, "alike", (2, 4, 4, 1, 2), axes, kvflow.Shard(1, 4, 2)),
                other=register(engine, "other", (8, 2, 2, 2, 2), "block head kv token dim"),
                region=engine.register_region("region", bytearray(1024), access="rw"),
            )


TARGET = Target(stage)


@TARGET.case(lambda _: [opening(["link", []], dialing=True)], raises=[KVFlowError])
async def a_stranger_dials(_, data):
    with hearing(data) as connection:
        fields(await connection.admit(SECRET), str, list)


@TARGET.case(lambda _: [opening(["a reply"], dialing=False)], raises=[KVFlowError])
async def a_stranger_listens(_, data):
    with hearing(data) as connection:
        await connection.introduce(SECRET, None)


def negotiations(_):
    hello = ["link", Hello("far", "0" * 16, ["local", "tcp"], 10.0, 1)]
    return [packed(hello, [0, None], [0, [wire.text(b"another host")]], [0, [False, False]], [0, "ready"])]


@TARGET.case(negotiations, raises=[KVFlowError])
async def a_peer_negotiates(stage, data):
    request, *rest = unpacked(data) or [None]
    with hearing(opening(request, dialing=True) + frames(*rest)) as connection:
        purpose, details = fields(await connection.admit(SECRET), str, list)
        try:
            await stage.listener.doorway._admit(connection, purpose, details)
        except ProtocolError as error:
            if "left out some lanes" not in str(error):  # With no network, that is as far as it can get.
                raise


@TARGET.case(lambda _: [packed({1: ["text", 0.5, b"bytes"]})], raises=[ProtocolError])
async def a_peer_sends_a_message(stage, data):
    await stage.peer._call("sending", kvflow._native.Call.MESSAGE, data, PATIENCE)
    await stage.engine.receive(timeout=PATIENCE)


def queries(_):
    def node(*queries):
        return packed(*(["node", *query] for query in queries))

    put = [("write", b"loan", 60.0, KEYS[:2], [300, 10], 1.0), ("commit", b"loan", [b"ab", b"ac"])]
    return [
        packed(["find", "cache", "own", 0], ["find", "region", "later", 60.0], ["regions"], ["moved"]),
        node(*put, ("has", KEYS, True), ("leased", KEYS, 5.0), ("labels", b"a", 0)),
        node(*put, ("read", b"next", 60.0, KEYS), ("remove", KEYS[:1]), ("return", b"next")),
        node(put[0], ("return", b"loan"), ("write", b"next", 60.0, KEYS[2:], [1000], 0), ("commit", b"next")),
    ]


@TARGET.case(queries, raises=[KVFlowError])
async def a_peer_asks(stage, data):
    parts, link, refusals = stage.parts, stage.peer._home.link, []
    node = Node(parts, bytearray(1024))
    parts.queries.handlers["node"] = parts.queries.handlers[node.name]
    try:
        with mock.patch("kvflow.engine.queries.Query.refuse", refusals.append):
            for query in map(msgpack.packb, unpacked(data)) if unpacked(data) else [data]:
                try:
                    parts.queries.arrived(link, 0, query, None)
                except KVFlowError as error:
                    raise AssertionError("it would reach the loop, and lose the events after it") from error
        for tell in parts.on_unlinked:
            tell(link)
        await turns()
        assert node.index.used_nbytes == sum(rounded(entry[0]) for entry in node.index._entries.values())
    finally:
        await node.close()
    if refusals:
        raise refusals[0]


@TARGET.case(lambda stage: [packed(_describe(stage.alike))], raises=[KVFlowError])
async def a_peer_describes_a_cache(stage, data):
    with answering(stage.peer, unpacked(data)):
        remote = await stage.peer.cache("kv")
    assert str(remote.layout) and remote.block_nbytes >= 0
    await stage.engine.pull_blocks(remote, stage.own, [0, 3], [1, 2])
    await stage.engine.push_blocks(stage.own, remote, [1], [2])


@TARGET.case(lambda stage: [packed(told := _describe(stage.region), {"a": told})], raises=[KVFlowError])
async def a_peer_describes_regions(stage, data):
    with answering(stage.peer, unpacked(data)):
        regions = [await stage.peer.region("a"), *(await stage.peer.regions()).values()]
    for remote in regions:
        await stage.engine.read(remote, stage.region, [(0, 100, 10)])


def grants(stage):
    def part(cache, blocks, **some):
        described = packed([cache.name, cache._geometry.encoded])
        ids = numpy.array(blocks, "<u4").tobytes()
        return [described, wire.note(cache.select(blocks, **some)), cache._grant.encode(), ids, b"\1\1"]

    return [
        packed([part(stage.alike, [0, 1])]),
        packed([part(stage.other, [7, 0, 1, 2], tokens=range(1, 7), layers=["last", 0])]),
    ]


def reply_of(parts):
    """Fields that are bytes are framed as a claim's answer frames them. Anything else is the answer."""
    if isinstance(parts, list) and all(isinstance(part, list) for part in parts):
        texts = (text if isinstance(text, bytes) else packed(text) for part in parts for text in part)
        return bytes(8) + b"".join(map(wire.text, texts))
    return parts if isinstance(parts, bytes) else packed(parts)


@contextlib.contextmanager
def granting(stage, data):
    """Gives a ticket for each value. Their issuer, which is this engine, seems to answer with those."""
    replies = [*map(reply_of, unpacked(data)[:4])] or [data]

    def claim(errand, stop, terms):
        stop.claim = SimpleNamespace(payload=replies[stop.number], ended=True, error=None)
        return stop.claim

    def call(*_):
        return SimpleNamespace(ended=True, error=None)

    with mock.patch.multiple(Errand, _claim=claim, call=call):
        yield [kvflow.ticket(stage.engine.endpoint, str(number)) for number in range(len(replies))]


@TARGET.case(grants, raises=[KVFlowError])
async def an_issuer_grants_a_fetch(stage, data):
    with granting(stage, data) as tickets:
        await stage.engine.fetch(tickets, stage.own.select([2, 3], tokens=range(1, 7)))


@TARGET.case(grants, raises=[KVFlowError])
async def an_issuer_grants_a_delivery(stage, data):
    with granting(stage, data) as tickets:
        await stage.engine.deliver(stage.own.select([2, 3], tokens=range(1, 7)), tickets)


def node_answers(stage):
    grant, entry = stage.region._grant.encode(), [10, 512, 256]
    put, listing = [[grant, [entry, "exists"]], [True]], [[KEYS[0]], [[b"a"], 0]]
    return [packed([10, -1], [grant, [entry, None]], *put, [True, False], *listing)]


@TARGET.case(node_answers, raises=[KVFlowError])
async def a_store_node_answers(stage, data):
    client, keys = Client(stage.parts, PATIENCE), KEYS[:2]
    client.members = [Member(1, "ab", stage.engine._settings.incarnation, None, 1024)]
    values = Buffers([bytearray(10), bytearray(10)], True, None)

    def afresh():
        client._resting.clear()
        return client

    with answering(stage.peer, unpacked(data)):
        async with values.granted(stage.parts) as grant:
            sizes = await client.sizes(keys, True, PATIENCE) + await afresh().get(
                keys, values, grant, PATIENCE
            )
            stored = await afresh().put(keys, values, grant, 1, 0, PATIENCE)
        removed = await client.remove(keys, PATIENCE)
        leased = await client.ask_all(client.members, ["leased", keys, 1], PATIENCE)
        pages = await client.ask_all(client.members, ["labels", b"", 0], PATIENCE)
    assert len(sizes) == 4 and all(type(nbytes) is int and nbytes >= -1 for nbytes in sizes)
    assert len(stored) == len(removed) == 2 and set(stored) <= {"stored", "exists", "full", "failed"}
    assert all(type(key) is bytes for answer in leased.values() for key in answer)
    assert all(start >= 0 and set(map(type, page)) <= {bytes} for page, start in pages.values())
    if not pages:
        raise PeerLostError("the node was given up on")


def listings(_):
    engine = {"name": "far", "address": "far.invalid:1", "since": 1}
    return [
        packed(engine, engine | {"since": 2}),
        packed([1, "ab", "a", "a:1", 256], [2, "cd", "b", "b:1", 512]),
    ]


@TARGET.case(listings, raises=[KVFlowError])
async def members_publish_entries(stage, data):
    view = {str(number): value for number, value in enumerate(unpacked(data))}
    directory, store = Directory(None, stage.engine._settings), kvflow.Store(stage.engine)
    directory._changed(view)
    directory.find("far")
    store._client = Client(stage.parts, PATIENCE)
    store._members_changed(view)
    assert await store.exists(["a", "b"]) == [False, False]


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


def group_options(rank):
    return Options.checked("127.0.0.1:1", rank, 2, SECRET, False, None)


def rank_calls(_):
    calls = [[0, "all_gather", 0, b"\1"], [1, "broadcast", 1, b"\2"], [1, "timed out", 0, NOTHING]]
    return [packed(["group", [1, 2]], *calls)]


async def gather(calls, post, wire):
    try:
        values = unpack_result(await calls.make(post, "all_gather", 0, NOTHING, PATIENCE))
    finally:
        await wire.closed.wait()
        await turns()
    return values


@TARGET.case(rank_calls, raises=[KVFlowError])
async def a_rank_calls_the_host(_, data):
    request, *rest = unpacked(data) or [None]
    host = Host(group_options(0), calls := Calls())
    with hearing(opening(request, dialing=True) + packed(*rest)) as connection:
        await host._seat(connection, *fields(await connection.admit(SECRET), str, list))
        await gather(calls, host.post, host._wires[1])


@TARGET.case(
    lambda _: [packed([0, packed([1, 2])], [1, [6, "late", 0]], [-1, [5, "gone", 1]])], raises=[KVFlowError]
)
async def the_host_answers_a_rank(_, data):
    guest = Guest(group_options(1), calls := Calls())
    with hearing(data) as connection:
        guest._wire = Wire(connection, guest._received, guest._lost)
        await gather(calls, guest.post, guest._wire)
