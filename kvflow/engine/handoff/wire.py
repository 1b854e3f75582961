"""The bodies of hand-off calls and their replies. docs/protocol.md describes them."""

import functools
import hashlib
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import Annotated, NamedTuple

import msgpack
from msgspec import Meta

from ..._native import Blocks, Grant
from ..._util.schema import Schema
from ...memory.coverage import Holding
from ...memory.geometry import Geometry, peers_geometry
from ...memory.layout import LayerKey, LayerKeys
from ...memory.selection import Selection

Seat = tuple[int, int]

_LENGTH = struct.Struct("<I")
_CLAIM_ID = struct.Struct("<Q")
_SEAT = struct.Struct("<II")
_CARGO = struct.Struct("<QI4Q")
_ALL_HEADS = 1 << 32
_OFFER, _RESERVATION = b"\0", b"\1"

_Position = Annotated[int, Meta(ge=0, le=1 << 31)]
_NOTE = Schema("the issuer's answer", tuple[_Position, _Position, LayerKeys | None])
_DESCRIPTION = Schema("the issuer's answer", tuple[str, bytes])
_FIELDS_PER_PART = 5


class Waiver(IntEnum):
    """Mirrors `Waiver` in _native/handoff/leases.cpp."""

    DECLINED = 0
    FETCH_FAILED = 1
    DELIVERY_FAILED = 2


class Part(NamedTuple):
    """One selection of an offer or a reservation, as a claimant sees it."""

    name: str
    holding: Holding
    grant: Grant | None  # None once a reservation has ended. `ours` is then its outcome.
    blocks: Blocks
    ours: bytes  # For each layer that a sender brought, whether it is the one to deliver it.


def text(value: bytes) -> bytes:
    return _LENGTH.pack(len(value)) + value


@functools.lru_cache(maxsize=4096)
def hashed(name: LayerKey) -> int:
    return int.from_bytes(hashlib.blake2b(msgpack.packb(name), digest_size=8).digest())


def note(selection: Selection) -> bytes:
    geometry, layers, tokens = selection._holding
    packed: bytes = msgpack.packb([tokens.start, tokens.stop, None if layers is geometry.layers else layers])
    return packed


def cargo(selections: Sequence[Selection]) -> bytes:
    return _LENGTH.pack(len(selections)) + b"".join(map(_cargo, selections))


def fetching(seat: Seat) -> bytes:
    return _OFFER + _SEAT.pack(*seat)


def delivering(selections: Sequence[Selection]) -> bytes:
    return _RESERVATION + cargo(selections)


def waiving(seat: Seat, why: Waiver) -> bytes:
    return _SEAT.pack(*seat) + bytes([why])


def renewing(ttl: float) -> bytes:
    return struct.pack("<d", ttl)


def arriving(claim: int) -> bytes:
    return _CLAIM_ID.pack(claim)


def claim_id(reply: bytes) -> int:
    return int.from_bytes(reply[: _CLAIM_ID.size], "little")


def parts(reply: bytes) -> list[Part]:
    found = []
    fields = iter(_texts(reply, _CLAIM_ID.size))
    for description, noted, grant, blocks, ours in zip(*[fields] * _FIELDS_PER_PART, strict=True):
        name, geometry = _described(description)
        start, stop, layers = _NOTE.unpack(noted)
        holding = Holding(geometry, geometry.layers if layers is None else layers, range(start, stop))
        found.append(Part(name, holding, Grant.decode(grant) if grant else None, Blocks.decode(blocks), ours))
    return found


def _texts(body: bytes, at: int) -> list[bytes]:
    found = []
    while (start := at + _LENGTH.size) <= len(body):
        at = start + _LENGTH.unpack_from(body, at)[0]
        found.append(body[start:at])
    if at != len(body) or len(found) % _FIELDS_PER_PART:
        raise _NOTE.malformed("it is cut short")
    return found


@functools.lru_cache(maxsize=256)
def _described(description: bytes) -> tuple[str, Geometry]:
    name, geometry = _DESCRIPTION.unpack(description)
    return name, peers_geometry(geometry)


def _cargo(selection: Selection) -> bytes:
    geometry, layers, tokens = selection._holding
    heads, replica = (0, _ALL_HEADS), 0
    if shard := geometry.layout.shard:
        held = shard.held
        heads = held.start * _ALL_HEADS // shard.heads, held.stop * _ALL_HEADS // shard.heads
        replica = shard.rank + 1 if shard.copies > 1 else 0
    box = _CARGO.pack(hashed(selection.cache.name), replica, *heads, tokens.start, tokens.stop)
    return box + _hashed_layers(layers)


@functools.lru_cache(maxsize=1024)
def _hashed_layers(layers: LayerKeys) -> bytes:
    return text(struct.pack(f"<{len(layers)}Q", *map(hashed, layers)))
