"""A call's selections, one for each cache, and how they are described to peers."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import msgpack

from ..._native import Core, Manifest
from ...errors import InvalidArgumentError, ProtocolError
from ...memory.coverage import Holding
from ...memory.geometry import Geometry, peers_geometry
from ...memory.layout import LayerKey, LayerKeys
from ...memory.selection import Selection

Selections = Selection | Sequence[Selection]
Description = tuple[bytes, range, tuple[int, ...] | None]  # As in `ClaimedSelection`.

_ALL_HEADS = 1 << 32


def own_selections(given: object, core: Core) -> list[Selection]:
    selections: list[Any] = list(given) if isinstance(given, (list, tuple)) else [given]
    if not selections:
        raise InvalidArgumentError("the list of selections is empty")
    names = set()
    for selection in selections:
        if not isinstance(selection, Selection):
            raise InvalidArgumentError(
                f"expected cache.select(...) or a list of them, not {selection!r:.200}"
            )
        cache = selection.cache
        if cache._remote or cache._owner.core is not core:
            raise InvalidArgumentError(f"{cache} is not this engine's own")
        if cache.name in names:
            raise InvalidArgumentError(f"{cache} is selected twice")
        names.add(cache.name)
    return selections


@functools.lru_cache(maxsize=1024)
def layer_positions(geometry: Geometry, layers: LayerKeys) -> tuple[int, ...] | None:
    """Where `layers` are in the cache's list of layers, or None if they are that list."""
    positions = {key: position for position, key in enumerate(geometry.layers)}
    return None if layers == geometry.layers else tuple(positions[key] for key in layers)


def holding_of(description: Description) -> Holding:
    encoded, tokens, positions = description
    geometry = peers_geometry(encoded)
    try:
        layers = geometry.layers if positions is None else tuple(map(geometry.layers.__getitem__, positions))
    except IndexError:
        raise ProtocolError("the issuer's answer is malformed: it names a layer that is not there") from None
    return Holding(geometry, layers, tokens)


def manifest_of(selection: Selection) -> Manifest:
    geometry, layers, tokens = selection._holding
    heads, replica = (0, _ALL_HEADS), 0
    if shard := geometry.layout.shard:
        held = shard.held
        heads = held.start * _ALL_HEADS // shard.heads, held.stop * _ALL_HEADS // shard.heads
        replica = shard.rank + 1 if shard.copies > 1 else 0
    return Manifest(name_hash(selection.cache.name), replica, heads, tokens, _layer_hashes(layers))


@functools.lru_cache(maxsize=4096)
def name_hash(name: LayerKey) -> int:
    return int.from_bytes(hashlib.blake2b(msgpack.packb(name), digest_size=8).digest())


@functools.lru_cache(maxsize=1024)
def _layer_hashes(layers: LayerKeys) -> tuple[int, ...]:
    return tuple(map(name_hash, layers))
