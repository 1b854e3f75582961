"""The table in docs/deployment.md: that it is the code's, and what happens at each limit and past it.

The process that is tried runs under a memory cap. Groups, the registry and the proxy try theirs beside
their other tests.
"""

import asyncio
import itertools
import math
import re
import socket
import struct
import time
from collections import Counter
from pathlib import Path

import msgpack
import numpy as np
import pytest
from support import PATIENCE, any_transport, eventually, outcome, started, tcp_only
from support.scarcity import MIB, cap_memory, spare_memory

import kvflow
from kvflow import CapacityError, InvalidArgumentError, PeerLostError
from kvflow._native import Call
from kvflow._sizes import nbytes_of
from kvflow.control.address import parse_address
from kvflow.engine.handoff import wire
from kvflow.registry import server

ROOT = Path(__file__).parents[1]
LINK = "_native/core/link.cpp"

# Each row's constants, in the order of its figures.
CONSTANTS = {
    "Block ids or spans in one call": "_native/arguments.pxi:MOST_ITEMS",
    "Blocks in a cache": "memory/geometry.py:_MOST_BLOCKS",
    "Layers in a cache or a call": "memory/geometry.py:_MOST_LAYERS",
    "Entries of a `kv` axis, and of a `token` axis": "memory/geometry.py:_MOST_KV,_MOST_TOKENS",
    "Dimensions of a shape": "memory/dimensions.py:_MOST_DIMENSIONS",
    "A name, or a hand-off's key": "engine/settings.py:_MOST_NAME_LENGTH",
    "A message, packed": "engine/mailbox.py:_MOST_MESSAGE_NBYTES",
    "Unread messages": "_native/core/mailbox.h:kMostMessages,kMostNbytes",
    "Registrations, and selections that are offered or reserved": "_native/core/witness.h:kSlots",
    "Look-ups waiting for a name": "engine/registrations.py:_MOST_WAITERS",
    "Look-ups or store calls behind a blocked loop": "_native/core/events.h:kMostQueries,kMostQueryNbytes",
    "Links of an engine, with those being negotiated": "engine/links.py:_MOST_LINKS",
    "Connections not yet authenticated": "control/lobby.py:_MOST_STRANGERS",
    "Time to authenticate": "control/lobby.py:LONGEST_INTRODUCTION",
    "A handshake's frame": "control/handshake.py:MOST_FRAME_NBYTES",
    "A request's or an answer's frame": "_native/core/channel.h:kMostFrameNbytes",
    "Requests in flight on a link": f"{LINK}:kBudgetNbytes,kLeastCost",
    "Calls on a link, with those that wait": f"{LINK}:kMostCalls",
    "Answers that a peer has not read": f"{LINK}:kMostUnreadNbytes",
    "Slices that a peer has not read": "_native/transport/lane.cpp:kMostOutgoing",
    "Tickets in one call": "engine/handoff/errand.py:_MOST_TICKETS",
    "Readers of an offer": "engine/handoff/claimant.py:_MOST_READERS",
    "Token positions": "memory/selection.py:_MOST_POSITIONS",
    "Calls waiting for tickets not yet issued": "_native/handoff/leases.cpp:kMostParked",
    "Ended keys; early declines and renewals": "_native/handoff/remembered.h:kLongest,kMost",
    "A store's key": "store/keys.py:_MOST_KEY_NBYTES",
    "Keys in one call": "store/keys.py:MOST_KEYS",
    "Keys times layouts in one call": "store/store.py:_MOST_KEYS_TIMES_LAYOUTS",
    "Buffers in one call": "store/values.py:MOST_PIECES",
    "Tokens in `block_keys`": "store/keys.py:_MOST_TOKENS",
    "An entry's key and value, in any back end": "registry/entries.py:MOST_KEY_NBYTES,MOST_VALUE_NBYTES",
    "All entries": "registry/table.py:MOST_ENTRIES,MOST_NBYTES",
    "Members": "registry/server.py:_MOST_MEMBERS",
    "Prefixes that one member watches": "registry/table.py:MOST_WATCHES",
    "Changes that one member has not read": "registry/channel.py:_MOST_BUFFERED_NBYTES",
    "Ranks": "group/messages.py:MOST_RANKS",
    "A value, packed": "engine/mailbox.py:_MOST_MESSAGE_NBYTES",
    "A value in `all_gather`": "group/messages.py:_MOST_FAN_OUT_NBYTES",
    "Calls waiting on one rank": "group/calls.py:_MOST_WAITING",
    "Requests at once": "proxy/proxy.py:max_in_flight",
    "A request's body": "proxy/proxy.py:max_body",
    "A pause in that body": "proxy/job.py:_LONGEST_PAUSE_IN_BODY",
    "Choices in a request": "proxy/fanout.py:_MOST_PARTS",
    "The body of an admin call": "proxy/operations.py:_MOST_ADMIN_NBYTES",
    "The body of a worker's callback": "proxy/flows/layerwise.py:_MOST_CALLBACK_NBYTES",
    "An answer that is not a stream": "proxy/upstream.py:_MOST_WHOLE_NBYTES",
    "Time that a client reads nothing": "proxy/completions.py:_LONGEST_PAUSE_IN_READING",
}


def stated():
    """Each row's figures, by its name."""
    page = (ROOT / "docs/deployment.md").read_text().partition("## Limits")[2].partition("\n## ")[0]
    rows = [line.split("|")[2:4] for line in page.splitlines() if line.startswith("|")][2:]
    return {
        what.strip(): [
            nbytes_of(figure.replace(",", ""), what) for figure in re.findall(r"\d[\d,]*(?: [KMG]iB)?", limit)
        ]
        for what, limit in rows
    }


def constant(source, name):
    """Read from the source, since native constants are not exported."""
    written = re.search(rf"\b{name}(?:: [^=]+)? = ([^,;#\n]+)", (ROOT / "kvflow" / source).read_text())[1]
    value = eval(written, {"MOST_NBYTES": kvflow.registry.table.MOST_NBYTES})
    return nbytes_of(value, name) if isinstance(value, str) else value


LIMITS = stated()


def most(what):
    return LIMITS[what][0]


def test_the_table_states_the_codes_own_figures():
    places = {what: place.split(":") for what, place in CONSTANTS.items()}
    coded = {
        what: [constant(path, name) for name in names.split(",")] for what, (path, names) in places.items()
    }
    coded["Registrations, and selections that are offered or reserved"][0] -= 1  # The table's own slot.
    assert coded == LIMITS


def one_byte_blocks(count):
    return np.broadcast_to(np.uint8(1), (count, 1))


async def registered(side, layers, name="tried"):
    await side.engine.unregister(side.engine.register_cache(name, layers))


def own_tickets(side, count):
    return (kvflow.ticket(side.engine.endpoint, str(number)) for number in range(count))


async def pull_ids(side, count):
    source, landing = (
        await side.peer.cache("tiny"),
        np.zeros((most("Block ids or spans in one call"), 1), np.uint8),
    )
    cache = side.engine.register_cache(f"ids-{count}", [landing])
    await side.engine.pull_blocks(source, cache, range(count), range(count))
    assert landing.all()


async def read_spans(side, count):
    source, landing = await side.peer.region("ones"), np.zeros(count, np.uint8)
    spans = np.column_stack([np.arange(count)] * 2 + [np.ones(count, int)])
    await side.engine.read(source, side.engine.register_region(f"spans-{count}", landing), spans)
    assert landing.all()


async def select_tokens(side, count):
    side.cache.select([0], tokens=range(count - 1, count))


async def store_buffers(side, count):
    assert await side.store.put("many", [b"x"] * count) == "stored"


async def tokens_to_keys(side, count):
    kvflow.block_keys(np.broadcast_to(np.int8(1), count), count // 2 + 1)


async def shape_of_ones(side, count):
    kvflow.Pointer(4096, [1] * count)


def decline(side, tickets, **options):
    return side.engine.decline(tickets, **options)


# Calls that take the size to try.
ARGUMENTS = [
    ("Block ids or spans in one call", pull_ids),
    ("Block ids or spans in one call", read_spans),
    ("Blocks in a cache", lambda side, n: registered(side, [one_byte_blocks(n)])),
    ("Layers in a cache or a call", lambda side, n: registered(side, [one_byte_blocks(1)] * n)),
    ("Dimensions of a shape", shape_of_ones),
    ("A name, or a hand-off's key", lambda side, n: registered(side, [one_byte_blocks(1)], "n" * n)),
    (
        "A name, or a hand-off's key",
        lambda side, n: side.engine.offer(side.cache.select([0]), key="é" * n).revoke(),
    ),
    ("A message, packed", lambda side, n: side.engine.send(side.peer, bytes(n - 5))),
    ("Tickets in one call", lambda side, n: decline(side, own_tickets(side, n))),
    ("Readers of an offer", lambda side, n: decline(side, own_tickets(side, 1), reader=(0, n))),
    ("Token positions", select_tokens),
    ("A store's key", lambda side, n: side.store.put("k" * n, b"value")),
    ("Keys in one call", lambda side, n: side.store.exists(["key"] * n)),
    (
        "Keys times layouts in one call",
        lambda side, n: side.store.exists(["key"] * math.ceil(n / 32), layouts=[side.cache.layout] * 32),
    ),
    ("Buffers in one call", store_buffers),
    ("Tokens in `block_keys`", tokens_to_keys),
]


async def open_store(side):
    side.store = await kvflow.Store(side.engine, capacity="1MiB").start()


@pytest.mark.heavy
@any_transport
async def test_each_argument_is_taken_at_its_limit_and_refused_just_past_it(pair):
    async def attempt(side, number):
        what, call = ARGUMENTS[number]
        with spare_memory(768 * MIB):
            await call(side, most(what))
            with pytest.raises(InvalidArgumentError):
                await call(side, most(what) + 1)

    ones = np.ones((most("Block ids or spans in one call") + 1, 1), np.uint8)
    pair.engine.register_cache("tiny", [ones], access="r")
    pair.engine.register_region("ones", ones, access="r")
    await pair.far.run(open_store)
    for number, (what, _) in enumerate(ARGUMENTS):
        assert await outcome(pair.far.run(attempt, number)) is None, what
    await pair.assert_unharmed()


def copy(side, src_blocks=(0,), **options):
    return side.engine.copy_blocks(side.cache, side.cache, src_blocks, [1], **options)


ENORMOUS = [
    lambda side, many: copy(side, many),
    lambda side, many: copy(side, src_layers=many),
    lambda side, many: side.cache.select(many),
    lambda side, many: side.cache.select([0], tokens=many),
    lambda side, many: side.cache.select([0], layers=many),
    lambda side, many: side.engine.read(side.theirs, side.ours, many),
    lambda side, many: side.engine.register_cache("many", many),
    lambda side, many: side.engine.offer(many),
    lambda side, many: side.engine.fetch(many, side.cache.select([0])),
    lambda side, many: side.engine.deliver(side.cache.select([0]), many),
    lambda side, many: side.engine.decline(many),
    lambda side, many: side.engine.renew(many, 1),
    lambda side, many: side.engine.send(side.peer, many),
    lambda side, many: side.store.exists(many),
    lambda side, many: side.store.exists(["key"], layouts=many),
    lambda side, many: side.store.batch_put(["key"], many),
    lambda side, many: side.store.put_blocks(["key"], side.cache, many),
    lambda side, many: kvflow.block_keys(many, 16),
    lambda side, many: kvflow.empty(many, "uint8"),
    lambda side, many: kvflow.Pointer(4096, 1, strides=many),
    lambda side, many: kvflow.Engine(transports=many),
    lambda side, many: kvflow.RdmaOptions(devices=many),
]


@any_transport
async def test_enormous_and_endless_arguments_are_refused_before_they_are_materialised(pair):
    async def attempt(side):
        side.theirs, side.ours = (
            await side.peer.region("one"),
            side.engine.register_region("one", bytearray(1)),
        )
        supplies = lambda: range(10**12), itertools.count, lambda: np.broadcast_to(0, 10**12)
        too_long = bytes(256 * MIB)
        with spare_memory(16 * MIB):
            for call, supply in itertools.product(ENORMOUS, supplies):
                with pytest.raises(InvalidArgumentError):
                    await call(side, supply())
            with pytest.raises(InvalidArgumentError, match="1 MiB"):
                await side.engine.send(side.peer, too_long)

    pair.engine.register_region("one", b"x", access="r")
    await pair.far.run(open_store)
    await pair.far.run(attempt)
    await pair.assert_unharmed()


@any_transport
@pytest.mark.parametrize("dialer", ["the full one", "the other"])
async def test_a_link_past_the_limit_is_refused_until_one_ends(lab, dialer):
    def link(side):
        address = side.engine.address
        if dialer == "the other":
            return side.engine.link(full.address)
        return full.do(lambda side: side.engine.link(address))

    full, others = await lab.far("full"), [await lab.near(f"other-{number}") for number in range(4)]
    # Each link needs an engine of its own, and thousands of those would not fit.
    await full.run(lambda side: setattr(kvflow.engine.links, "_MOST_LINKS", 3))
    await full.run(cap_memory, 64 * MIB)
    results = await asyncio.gather(*map(link, others), return_exceptions=True)
    [(refused, error)] = [
        pair for pair in zip(others, results, strict=True) if isinstance(pair[1], Exception)
    ]
    assert isinstance(error, CapacityError) and "'full' has 3 links" in str(error)
    linked = next(side for side in others if side is not refused)
    await link(linked)
    await full.run(lambda side, name: side.engine.unlink(side.engine.peers[name]), linked.engine.name)
    await link(refused)


@any_transport
async def test_a_registry_refuses_a_member_past_the_limit_until_one_leaves(lab, fleet, monkeypatch):
    monkeypatch.setattr(server, "_MOST_MEMBERS", 2)
    first, _ = [await lab.near(name, registry=fleet.url) for name in ("first", "second")]
    with pytest.raises(CapacityError, match="2 members"):
        await lab.near("third", registry=fleet.url)
    await first.engine.close()
    await eventually(lambda: fleet.registry._members < 2)
    await lab.near("third", registry=fleet.url)


@any_transport
async def test_one_stranger_too_many_costs_the_oldest_its_place(lab):
    def dropped(stranger):
        try:
            while stranger.recv(1024, socket.MSG_DONTWAIT):
                pass
        except BlockingIOError:
            return False
        return True

    async def knock():
        strangers.append(socket.create_connection(parse_address(far.address), PATIENCE))
        strangers[-1].recv(1)
        strangers[-1].setblocking(False)

    near, far, strangers = await lab.near(), await lab.far(), []
    await far.run(cap_memory, 32 * MIB)
    try:
        for _ in range(most("Connections not yet authenticated")):
            await knock()
        assert not dropped(strangers[0])
        await knock()
        await eventually(lambda: dropped(strangers[0]))
        assert not any(map(dropped, strangers[1:]))
        await near.engine.link(far.address)
    finally:
        for stranger in strangers:
            stranger.close()


# Tens of thousands of tasks would be slow, so these hand the core what those tasks would.


def post(peer, kind, payload):
    return peer._operations.core.call(peer._home.link, kind, payload, math.inf)


async def endings(operations):
    await eventually(lambda: operations[-1].ended and all(operation.ended for operation in operations))
    return Counter(type(operation.error) for operation in operations if operation.error)


@tcp_only
async def test_unread_messages(pair):
    await pair.far.run(cap_memory, 64 * MIB)
    sent = [post(pair.peer, Call.MESSAGE, b"\0") for _ in range(most("Unread messages") + 1)]
    assert await endings(sent) == {CapacityError: 1}
    await pair.far.do(lambda side: side.engine.receive())
    await pair.engine.send(pair.peer, "one more")


@pytest.mark.heavy
@tcp_only
async def test_calls_waiting_their_turn(lab):
    async def queue_up(side, count):
        side.waiting = [post(side.peer, Call.RENEW, wire.text(b"key") + bytes(8)) for _ in range(count)]
        with pytest.raises(CapacityError, match=f"{count:,} calls"):
            await side.engine.send(side.peer, "one too many")

    caller, frozen = await lab.far("caller", liveness=100), await lab.far("frozen", liveness=100)
    await caller.do(lambda side, address: side.engine.link(address), frozen.address)
    await frozen.freeze()
    await caller.run(cap_memory, 640 * MIB)
    await caller.run(queue_up, most("Calls on a link, with those that wait"))
    frozen.thaw()
    assert await caller.run(lambda side: endings(side.waiting)) == {}
    await caller.run(lambda side: side.engine.send(side.peer, "there is room again"))


@tcp_only
async def test_calls_waiting_for_tickets(pair):
    await pair.far.run(cap_memory, 192 * MIB)
    claim = wire.text(b"late") + wire.fetching((0, 1))
    claims = [
        post(pair.peer, Call.CLAIM, claim) for _ in range(most("Calls waiting for tickets not yet issued"))
    ]
    with pytest.raises(CapacityError, match="tickets that have not been issued"):
        await pair.peer._call("claiming of", Call.CLAIM, claim, PATIENCE)
    assert not any(operation.ended for operation in claims)
    await pair.assert_unharmed()


def abandoned(pair, kind, payloads):
    """Ask and give up, as a caller with a short timeout does, so that the next need not wait its turn."""
    for payload in payloads:
        pair.peer._operations.core.cancel(post(pair.peer, kind, payload))


async def ask_in_vain(pair, query, count):
    batch = max(MIB // max(len(query), 1024), 1)
    for first in range(0, count, batch):
        abandoned(pair, Call.QUERY, [query] * min(batch, count - first))
        await pair.pull([0], [1])


@tcp_only
async def test_look_ups_waiting_for_a_name(pair):
    await pair.far.run(cap_memory, 128 * MIB)
    query = msgpack.packb(["find", "cache", "late", math.inf])
    await ask_in_vain(pair, query, most("Look-ups waiting for a name") - 1)
    last = await started(pair.peer.cache("late", wait=PATIENCE))
    with pytest.raises(CapacityError, match="look-ups already wait"):
        await pair.peer.cache("later", wait=PATIENCE)
    await pair.far.add_cache("late")
    assert (await last).name == "late"


@tcp_only
@pytest.mark.parametrize("nbytes", [1, MIB], ids=["many", "large"])
async def test_look_ups_behind_a_blocked_loop(pair, nbytes, tmp_path):
    def block(side):
        (tmp_path / "begun").touch()
        while not (tmp_path / "over").exists():
            time.sleep(0.01)

    await pair.far.run(cap_memory, 384 * MIB)
    blocked = pair.far.run(block)
    await eventually((tmp_path / "begun").exists)
    count, total = LIMITS["Look-ups or store calls behind a blocked loop"]
    try:
        await ask_in_vain(pair, bytes(nbytes), min(count, total // nbytes) - 1)
        last = post(pair.peer, Call.QUERY, bytes(nbytes))
        with pytest.raises(CapacityError, match="loop is blocked"):
            await pair.peer.regions()
        assert not last.ended
    finally:
        (tmp_path / "over").touch()
    await blocked
    assert not await pair.peer.regions()


@tcp_only
async def test_remembered_tickets(pair):
    def ending(side, key):
        return side.engine.offer(side.cache.select([0]), key=key).outcome

    await pair.far.run(cap_memory, 64 * MIB)
    endpoint = await pair.far.run(lambda side: side.engine.endpoint)
    count, batch = LIMITS["Ended keys; early declines and renewals"][1], most("Tickets in one call")
    tickets = [kvflow.ticket(endpoint, str(number)) for number in range(count + 1)]
    for first in range(0, len(tickets), batch):
        await pair.engine.decline(tickets[first : first + batch])
    assert await pair.far.run(ending, "0") is None
    assert await pair.far.run(ending, "1") == "declined"


@pytest.mark.heavy
@tcp_only
async def test_registrations_and_selections(lab):
    async def fill(side, count):
        lend = side.engine._parts.core.lend
        for _ in range(count - 2):
            lend(side.cache._grant, 1)
        offer = side.engine.offer(side.cache.select([0]))
        with pytest.raises(CapacityError, match=f"{count:,} registrations"):
            side.engine.register_region("more", b"x")
        await offer.revoke()
        side.engine.register_region("more", b"x")

    far = await lab.far()
    await far.add_cache()
    await far.run(cap_memory, 2048 * MIB)
    await far.run(fill, most("Registrations, and selections that are offered or reserved"))


@tcp_only
async def test_frames_each_way(pair):
    def answer_with(side):
        side.engine._parts.queries.handlers["bytes"] = lambda query, nbytes, _: query.answer(bytes(nbytes))

    def ask(answer_nbytes, request_nbytes):
        return pair.peer._ask("asking", ["bytes", answer_nbytes, bytes(request_nbytes)], PATIENCE)

    await pair.far.run(answer_with)
    await pair.far.run(cap_memory, 384 * MIB)
    limit = most("A request's or an answer's frame")
    assert len(await ask(limit - 2048, limit - 2048)) == limit - 2048
    with pytest.raises(InvalidArgumentError, match="32 MiB"):
        await ask(0, limit)
    with pytest.raises(CapacityError, match="32 MiB"):
        await ask(limit, 0)
    await pair.assert_unharmed()


# An engine's own limits keep it from reaching these at its peer, so the requests are written by hand.

PULL, WANT = 0, 2
ENCLOSED, ASKED = 0, 1


async def tapped(lab, **shape):
    """A relayed pair, and a function that adds frames to what the near side says."""

    async def pump(reader, writer):
        writers.append(writer)
        await forward(reader, writer)

    def say(kind, body, count):
        head, numbers = struct.pack("<IB", 9 + len(body), kind), itertools.islice(unused, count)
        writers[0].write(b"".join(head + struct.pack("<Q", number) + body for number in numbers))

    pair, writers, unused = (
        await lab.pair(options={"liveness": 100}, **shape),
        [],
        itertools.count(2**40 + 1, 2),
    )
    await pair.engine.unlink(pair.peer)
    pair.relay = await lab.relay(pair.far.address)
    forward, pair.relay.outbound.pump = pair.relay.outbound.pump, pump
    await pair.link()
    return pair, say


def pull_of(pair, nbytes, carriage):
    return struct.pack("<QIIQQB", pair.remote._grant.id, 0, 16, 0, nbytes, carriage)


async def assert_cut_and_serving(pair):
    await pair.far.run(lambda side: eventually(lambda: not side.engine.peers))
    await pair.engine.unlink(pair.peer, force=True)
    pair.relay = None
    await pair.link()
    await pair.pull([0], [1])


@pytest.mark.heavy
@tcp_only
async def test_calls_served_for_one_peer(lab):
    pair, say = await tapped(lab)
    await pair.far.run(cap_memory, 768 * MIB)
    say(PULL, pull_of(pair, 1, ASKED), most("Calls on a link, with those that wait") - 1)
    await pair.assert_unharmed()
    say(PULL, pull_of(pair, 1, ASKED), 1)
    with pytest.raises(CapacityError, match="already carries"):
        await pair.pull([0], [1])


@tcp_only
async def test_answers_that_a_peer_has_not_read(lab):
    pair, say = await tapped(lab, block_nbytes=4096)
    await pair.far.run(cap_memory, 512 * MIB)
    pair.relay.inbound.pause()
    count = most("Answers that a peer has not read") // (64 << 10)
    say(PULL, pull_of(pair, 64 << 10, ENCLOSED), count - 1)
    sending = await started(pair.engine.send(pair.peer, "still served"))
    await pair.far.do(lambda side: side.engine.receive(timeout=PATIENCE))
    say(PULL, pull_of(pair, 64 << 10, ENCLOSED), count)
    await assert_cut_and_serving(pair)
    assert isinstance(await outcome(sending), PeerLostError)


@tcp_only
async def test_slices_that_a_peer_has_not_read(lab):
    pair, say = await tapped(lab, layers=8, block_nbytes=MIB)
    await pair.far.run(cap_memory, 64 * MIB)
    pair.relay.inbound.pause()
    # The lanes are full of these, so nothing that is asked for later can leave.
    pulling = await started(pair.pull(range(16), range(16)))
    await pair.relay.inbound.holding()
    say(WANT, struct.pack("<QQI", 0, 1, 0), most("Slices that a peer has not read") + 1)
    await assert_cut_and_serving(pair)
    assert isinstance(await outcome(pulling), PeerLostError)
