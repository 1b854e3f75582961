"""What a ticket's issuer answers to a claim."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy

import kvflow
from kvflow import KVFlowError
from kvflow.engine.handoff.ticket_call import TicketCall

from ..variants import packed, unpacked
from .stage import TARGET


def words(values):
    return numpy.array(values, "<u4").tobytes()


def info(cache, tokens, layers=None):
    return [cache._geometry.encoded, cache.name, tokens.start, tokens.stop, not layers, words(layers or [])]


def grants(stage):
    def answer(cache, blocks, *some):
        return packed(["", [[*info(cache, *some), cache._grant.encode(), words(blocks), b"\1\1"]]])

    return [answer(stage.alike, [0, 1], range(8)), answer(stage.other, [7, 0, 1, 2], range(1, 7), [1, 0])]


def grants_and_endings(stage):
    return [*grants(stage), packed(["done", [info(stage.alike, range(8))]])]


def encoded(value):
    """A value as handoff/messages.h would write it. A list of lists is counted; another is a struct."""
    if isinstance(value, list):
        counted = all(isinstance(item, list) for item in value)
        return (encoded(len(value)) if counted else b"") + b"".join(map(encoded, value))
    if isinstance(value, bool):
        return bytes([value])
    if isinstance(value, int):
        return words([value % 2**32])
    text = value.encode() if isinstance(value, str) else value if isinstance(value, bytes) else packed(value)
    return encoded(len(text)) + text


@contextlib.contextmanager
def granting(stage, data):
    """Gives a ticket for each value. Their issuer, which is this engine, seems to answer with those."""
    values = unpacked(data)[:4] or [data]
    replies = [value if isinstance(value, bytes) else bytes(8) + encoded(value) for value in values]

    def send(_, target, *__):
        return SimpleNamespace(payload=replies[int(target.key)], ended=True, error=None)

    with mock.patch.object(TicketCall, "_send", send):
        yield [kvflow.ticket(stage.engine.endpoint, str(number)) for number in range(len(replies))]


@TARGET.case(grants, raises=[KVFlowError])
async def an_issuer_grants_a_fetch(stage, data):
    with granting(stage, data) as tickets:
        await stage.engine.fetch(tickets, stage.own.select([2, 3], tokens=range(1, 7)))


@TARGET.case(grants_and_endings, raises=[KVFlowError])
async def an_issuer_grants_a_delivery(stage, data):
    with granting(stage, data) as tickets:
        await stage.engine.deliver(stage.own.select([2, 3], tokens=range(1, 7)), tickets)
