"""What a store's clients and nodes say to each other."""

from unittest import mock

from kvflow import KVFlowError, PeerLostError
from kvflow.engine.lowlevel import LowLevel
from kvflow.store.arena import rounded
from kvflow.store.client import Client
from kvflow.store.node import Node
from kvflow.store.placement import Member
from kvflow.store.values import Buffers

from ..doubles import answering
from ..variants import packed, unpacked
from .stage import TARGET, WAIT_TIMEOUT, ask

KEYS = [bytes([number]) * 16 for number in range(3)]


def queries(_):
    def node(*queries):
        return packed(*(["node", *query] for query in queries))

    put = [("write", b"loan", 60.0, KEYS[:2], [300, 10], 1.0), ("commit", b"loan", [b"ab", b"ac"])]
    return [
        node(*put, ("has", KEYS, True), ("leased", KEYS, 5.0), ("labels", b"a", 0)),
        node(*put, ("read", b"next", 60.0, KEYS), ("remove", KEYS[:1]), ("return", b"next")),
        node(put[0], ("return", b"loan"), ("write", b"next", 60.0, KEYS[2:], [1000], 0), ("commit", b"next")),
    ]


@TARGET.case(queries, raises=[KVFlowError])
async def a_client_asks_a_node(stage, data):
    node, handlers = Node(LowLevel(stage.engine), bytearray(1024)), stage.context.queries.handlers
    try:
        with mock.patch.dict(handlers, node=handlers[node.name]):
            await ask(stage, data)
    finally:
        assert node.index.used_nbytes == sum(rounded(entry[0]) for entry in node.index._entries.values())
        await node.close()


def node_answers(stage):
    grant, entry = stage.region._grant.encode(), [10, 512, 256]
    put, listing = [[grant, [entry, "exists"]], [True]], [[KEYS[0]], [[b"a"], 0]]
    return [packed([10, -1], [grant, [entry, None]], *put, [True, False], *listing)]


@TARGET.case(node_answers, raises=[KVFlowError])
async def a_store_node_answers(stage, data):
    client, keys = Client(LowLevel(stage.engine)), KEYS[:2]
    client.members = [Member(1, "ab", stage.engine._settings.incarnation, None, 1024)]
    values = Buffers([bytearray(10), bytearray(10)], True, None)

    def afresh():
        client._backoffs.clear()
        return client

    with answering(stage.peer, unpacked(data)):
        async with values.granted(LowLevel(stage.engine)) as grant:
            sizes = await client.sizes(keys, True, WAIT_TIMEOUT) + await afresh().get(
                keys, values, grant, WAIT_TIMEOUT
            )
            stored = await afresh().put(keys, [0, 1], values, grant, 1, 0, WAIT_TIMEOUT)
        removed = await client.remove(keys, WAIT_TIMEOUT)
        leased = await client.ask_all(client.members, ["leased", keys, 1], WAIT_TIMEOUT)
        pages = await client.ask_all(client.members, ["labels", b"", 0], WAIT_TIMEOUT)
    assert len(sizes) == 4 and all(type(nbytes) is int and nbytes >= -1 for nbytes in sizes)
    assert len(stored) == len(removed) == 2 and set(stored.values()) <= {"stored", "exists", "full", "failed"}
    assert all(type(key) is bytes for answer in leased.values() for key in answer)
    assert all(start >= 0 and set(map(type, page)) <= {bytes} for page, start in pages.values())
    if not pages:
        raise PeerLostError("the node was given up on")
