"""The limits on what one call of an engine or a store is given."""

import itertools
import math

import numpy as np
import pytest
from support import any_transport, outcome
from support.scarcity import MIB, spare_memory

import kvflow
from kvflow import InvalidArgumentError

from .table import most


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
    side.store = await kvflow.Store(side.engine, namespace="model", capacity="1MiB").start()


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
