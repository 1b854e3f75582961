"""What a ticket's issuer answers to a claim."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy

import kvflow
from kvflow import KVFlowError
from kvflow.engine.handoff import wire
from kvflow.engine.handoff.errand import Errand

from ..variants import packed, unpacked
from .stage import TARGET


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
