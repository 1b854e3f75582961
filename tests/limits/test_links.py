"""The limits on an engine's links, and on what its peers make it hold."""

import asyncio
import itertools
import math
import socket
import struct
import time
from collections import Counter

import msgpack
import numpy as np
import pytest
from support import WAIT_TIMEOUT, any_transport, eventually, outcome, plain_tcp_only, started
from support.scarcity import MIB, cap_memory

import kvflow
from kvflow import CapacityError, InvalidArgumentError, PeerLostError
from kvflow._native import Access, Call
from kvflow._native.binding import encode_claim, encode_renew
from kvflow.control.address import parse_address
from kvflow.memory.devices import HOST

from .table import LIMITS, most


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
    await full.run(lambda side: setattr(kvflow.engine.links, "_MAX_LINKS", 3))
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
async def test_one_stranger_too_many_costs_the_oldest_its_place(lab):
    def dropped(stranger):
        try:
            while stranger.recv(1024, socket.MSG_DONTWAIT):
                pass
        except BlockingIOError:
            return False
        return True

    async def knock():
        strangers.append(socket.create_connection(parse_address(far.address), WAIT_TIMEOUT))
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
    return peer._operations.core.call(peer._owner.link, kind, payload, math.inf)


async def endings(operations):
    await eventually(lambda: operations[-1].ended and all(operation.ended for operation in operations))
    return Counter(type(operation.error) for operation in operations if operation.error)


@plain_tcp_only
async def test_unread_messages(pair):
    await pair.far.run(cap_memory, 64 * MIB)
    sent = [post(pair.peer, Call.MESSAGE, b"\0") for _ in range(most("Unread messages") + 1)]
    assert await endings(sent) == {CapacityError: 1}
    await pair.far.do(lambda side: side.engine.receive())
    await pair.engine.send(pair.peer, "one more")


@pytest.mark.heavy
@plain_tcp_only
async def test_calls_waiting_their_turn(lab):
    async def queue_up(side, count):
        side.waiting = [post(side.peer, Call.RENEW, encode_renew(b"key", 0)) for _ in range(count)]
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


@plain_tcp_only
async def test_calls_waiting_for_tickets(pair):
    await pair.far.run(cap_memory, 192 * MIB)
    claim = encode_claim(b"late", (0, 1), [])
    claims = [
        post(pair.peer, Call.CLAIM, claim) for _ in range(most("Calls waiting for tickets not yet issued"))
    ]
    with pytest.raises(CapacityError, match="tickets that have not been issued"):
        await pair.peer._call("claiming of", Call.CLAIM, claim, WAIT_TIMEOUT)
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


@plain_tcp_only
async def test_look_ups_waiting_for_a_name(pair):
    await pair.far.run(cap_memory, 128 * MIB)
    query = msgpack.packb(["find", "cache", "late", math.inf])
    await ask_in_vain(pair, query, most("Look-ups waiting for a name") - 1)
    last = await started(pair.peer.cache("late", wait=WAIT_TIMEOUT))
    with pytest.raises(CapacityError, match="look-ups already wait"):
        await pair.peer.cache("later", wait=WAIT_TIMEOUT)
    await pair.far.add_cache("late")
    assert (await last).name == "late"


@plain_tcp_only
@pytest.mark.parametrize("nbytes", [1, MIB], ids=["many", "large"])
async def test_look_ups_behind_a_blocked_loop(pair, nbytes, tmp_path):
    def block(side):
        (tmp_path / "begun").touch()
        while not (tmp_path / "over").exists():
            time.sleep(0.01)

    await pair.far.run(cap_memory, 384 * MIB)
    blocked = pair.far.run(block)
    await eventually((tmp_path / "begun").exists)
    count, total = LIMITS["Look-ups behind a blocked loop"]
    try:
        await ask_in_vain(pair, bytes(nbytes), min(count, total // nbytes) - 1)
        last = post(pair.peer, Call.QUERY, bytes(nbytes))
        with pytest.raises(CapacityError, match="loop is blocked"):
            await pair.peer.regions()
        assert not last.ended
    finally:
        (tmp_path / "over").touch()
    await blocked
    await eventually(lambda: last.ended)
    assert not await pair.peer.regions()


@plain_tcp_only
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
@plain_tcp_only
async def test_registrations_and_selections(lab):
    async def fill(side, count):
        grant, byte = side.engine._context.core.grant, np.zeros(1, "uint8")
        for _ in range(count - 2):
            grant(byte, 1, [(byte.ctypes.data, 0, 1)], Access.PRIVATE, b"", HOST, transient=True)
        offer = side.engine.offer(side.cache.select([0]))
        with pytest.raises(CapacityError, match=f"{count:,} registrations"):
            side.engine.register_region("more", b"x")
        await offer.revoke()
        side.engine.register_region("more", b"x")

    far = await lab.far()
    await far.add_cache()
    await far.run(cap_memory, 2048 * MIB)
    await far.run(fill, most("Registrations, and selections that are offered or reserved"))


@plain_tcp_only
async def test_frames_each_way(pair):
    def answer_with(side):
        side.engine._context.queries.handlers["bytes"] = lambda query, nbytes, _: query.answer(bytes(nbytes))

    def ask(answer_nbytes, request_nbytes):
        return pair.peer._ask("asking", ["bytes", answer_nbytes, bytes(request_nbytes)], WAIT_TIMEOUT)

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
@plain_tcp_only
async def test_calls_served_for_one_peer(lab):
    pair, say = await tapped(lab)
    await pair.far.run(cap_memory, 768 * MIB)
    say(PULL, pull_of(pair, 1, ASKED), most("Calls on a link, with those that wait") - 1)
    await pair.assert_unharmed()
    say(PULL, pull_of(pair, 1, ASKED), 1)
    with pytest.raises(CapacityError, match="already carries"):
        await pair.pull([0], [1])


@plain_tcp_only
async def test_answers_that_a_peer_has_not_read(lab):
    pair, say = await tapped(lab, block_nbytes=4096)
    await pair.far.run(cap_memory, 512 * MIB)
    pair.relay.inbound.pause()
    count = most("Answers that a peer has not read") // (64 << 10)
    say(PULL, pull_of(pair, 64 << 10, ENCLOSED), count - 1)
    sending = await started(pair.engine.send(pair.peer, "still served"))
    await pair.far.do(lambda side: side.engine.receive(timeout=WAIT_TIMEOUT))
    say(PULL, pull_of(pair, 64 << 10, ENCLOSED), count)
    await assert_cut_and_serving(pair)
    assert isinstance(await outcome(sending), PeerLostError)


@plain_tcp_only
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
