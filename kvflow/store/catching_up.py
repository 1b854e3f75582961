"""Brings a node up to date with what was removed or replaced while it could not be told."""

import asyncio
import functools
import struct
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy

from ..engine.lowlevel import split_fields
from . import wire
from .fleet import Fleet
from .node import Node
from .placement import Member
from .removals import LABELLED
from .session import Session
from .wire import Verb

# For each call on another node. The node that is catching up serves nothing meanwhile.
_TIMEOUT = 4
# How far the clocks of two clients may differ, in nanoseconds.
_SKEW = 60 * 10**9
_REMOVAL = struct.Struct("<dQ")


class Position(NamedTuple):
    """How far a node is known to be up to date."""

    heard: float  # It has applied every removal up to this time.
    stamp: int  # When its latest labelled value was put, or 0.


def position_of(node: Node) -> Position:
    (heard,), (stamp,), _ = _known(node)
    return Position(float(heard), int(stamp))


class Source(NamedTuple):
    """A node that answered."""

    lists_asker: int  # If not, a removal that comes after its answer may pass the asker by.
    behind: int


async def catch_up(
    fleet: Fleet, node: Node, others: Iterable[Member], position: Position
) -> dict[Member, Source]:
    async def learn_from(member: Member) -> Source:
        ask = functools.partial(_ask, fleet, member)
        known, cleared_until, start = numpy.sort(_known(node)[2]), position.heard, None
        while start != 0:
            request = wire.request(Verb.UNHEARD, (node.member.id, start or 0), known)
            times, removals, flags, cursor = wire.parse(await ask(request), "<f8", bytes, "u1", "<u8")
            wire.check_lengths(2, times, flags)
            wire.check_lengths(1, cursor)
            if start is None:
                shift = time.time() - times[0]
            if times[1] and times[1] + shift > cleared_until:
                await _clear(node, cleared_until := times[1] + shift, b"")
            for removal in split_fields(removals):
                await _apply(node, removal, shift)
            start = cursor[0]
        # A put of a name whose holder was away may have given it a second value.
        start = None if position.stamp else 0
        while start != 0:
            request = wire.request(Verb.LABELS, (start or 0, max(position.stamp - _SKEW, 0)), b"")
            cursor, keys, stamps, _ = wire.parse(await ask(request), "<u4", wire.KEY, "<u8", bytes)
            wire.check_lengths(1, cursor)
            node.ask(Verb.SUPERSEDE, (), keys, stamps)
            start = cursor[0]
        return Source(*flags.tolist())

    session = Session(fleet, _TIMEOUT, tuple(others))
    return await session.visit({member: functools.partial(learn_from, member) for member in session.members})


def _known(node: Node) -> list[wire.Array]:
    return wire.parse(node.ask(Verb.KNOWN), "<f8", "<u8", "<u8")


async def _ask(fleet: Fleet, member: Member, request: bytes) -> bytes:
    return await Session(fleet, _TIMEOUT, (member,)).ask_one(member, request)


async def _apply(node: Node, removal: bytes, shift: float) -> None:
    families, keys = wire.parse(removal, "<u8", wire.KEY, start=_REMOVAL.size)
    when, id = _REMOVAL.unpack_from(removal)
    if LABELLED in families:
        for scope in keys:
            await _clear(node, when + shift, scope.tobytes())
    node.ask(Verb.APPLY, (when + shift, id), families, keys)
    await asyncio.sleep(0)


async def _clear(node: Node, when: float, prefix: bytes) -> None:
    start = None
    while start != 0:
        ((start,),) = wire.parse(node.ask(Verb.CLEAR, (start or 0, when), prefix), "<u4")
        await asyncio.sleep(0)
