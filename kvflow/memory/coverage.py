"""Which source gives which heads and tokens of a destination. Pure, and cached."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..errors import InvalidArgumentError
from .geometry import Geometry
from .layout import LayerKeys
from .planner import check_aliases, check_compatible, heads_of, mismatch


class Holding(NamedTuple):
    """The layers and tokens of a selection, without its block ids, so that it can be a cache key."""

    geometry: Geometry
    layers: LayerKeys
    tokens: range


# What moves from one source: its index, layers, heads and tokens. Heads are None if neither side is a shard.
Share = tuple[int, LayerKeys, range | None, range]


class _Box(NamedTuple):
    heads: range
    tokens: range


def overlap(one: range, other: range) -> range:
    start = max(one.start, other.start)
    return range(start, max(start, min(one.stop, other.stop)))


def shared_heads(src: Geometry, dst: Geometry) -> range | None:
    held, wanted = heads_of(src, dst), heads_of(dst, src)
    return overlap(held, wanted) if held and wanted else None


@functools.lru_cache(maxsize=1024)
def check_handoff(src: Geometry, dst: Geometry, wanted: LayerKeys) -> None:
    """What must hold between any source and the destination, whichever part of it one call moves."""
    check_compatible(src, dst)
    for side, whole, other in (("source", src, dst), ("destination", dst, src)):
        if whole.whole_model and (odd := [key for key in other.layers if key not in whole.planes]):
            raise mismatch(
                src,
                dst,
                f"the {side} was registered as a list, so its model has {len(whole.layers)} layers, but the "
                f"other side has layer {odd[0]!r}; a pipeline stage names its layers, in a dict",
            )
    check_aliases(src, dst, zip(wanted, wanted, strict=True))


def cover(wanted: Holding, sources: tuple[Holding, ...], spread: int) -> Iterator[Share]:
    """Give every head and token of every layer exactly one source, or raise.

    Readers whose `spread` differs by one choose different replicas.
    """
    for source in sources:
        check_handoff(source.geometry, wanted.geometry, wanted.layers)
    if not wanted.tokens:
        return
    shards = [shard for holding in (wanted, *sources) if (shard := holding.geometry.layout.shard)]
    if len(totals := {shard.heads for shard in shards} or {1}) > 1:
        raise _refusal(f"the models differ in their number of KV heads, {sorted(totals)}", wanted, sources)
    every_head = range(totals.pop())
    whole = _Box(wanted.geometry.heads or every_head, wanted.tokens)
    boxes = [
        _Box(overlap(source.geometry.heads or every_head, whole.heads), overlap(source.tokens, whole.tokens))
        for source in sources
    ]
    for holders, layers in _by_holders(wanted.layers, tuple(source.layers for source in sources)):
        chosen = _choose_replicas([i for i in holders if all(boxes[i])], boxes, sources, spread)
        if fault := _gap_or_overlap(whole, [boxes[i] for i in chosen], bool(holders), bool(shards)):
            raise _refusal(f"{fault} layer {layers[0]!r}", wanted, sources)
        for i in chosen:
            yield i, layers, shared_heads(sources[i].geometry, wanted.geometry), boxes[i].tokens


@functools.lru_cache(maxsize=1024)
def _by_holders(wanted: LayerKeys, held: tuple[LayerKeys, ...]) -> list[tuple[tuple[int, ...], LayerKeys]]:
    """Group the layers by the sources that have them: one group for each pipeline stage."""
    sets = [set(layers) for layers in held]
    groups: dict[tuple[int, ...], list[int | str]] = {}
    for key in wanted:
        groups.setdefault(tuple(i for i, layers in enumerate(sets) if key in layers), []).append(key)
    return [(holders, tuple(layers)) for holders, layers in groups.items()]


def _choose_replicas(
    useful: list[int], boxes: list[_Box], sources: Sequence[Holding], spread: int
) -> list[int]:
    """Keep one of the ranks that replicate a head. A rank that is given twice is kept, as an overlap."""
    chosen: list[int] = []
    replicas: dict[tuple[_Box, int], dict[int, int]] = {}
    for i in useful:
        shard = sources[i].geometry.layout.shard
        ranks = replicas.setdefault((boxes[i], shard.size), {}) if shard and shard.copies > 1 else None
        if shard is None or ranks is None or shard.rank in ranks:
            chosen.append(i)
        else:
            ranks[shard.rank] = i
    return chosen + [ranks[sorted(ranks)[spread % len(ranks)]] for ranks in replicas.values()]


def _gap_or_overlap(whole: _Box, boxes: list[_Box], anyone_has_it: bool, sharded: bool) -> str | None:
    if not anyone_has_it:
        return "no source has"
    head_cuts = sorted({edge for box in (whole, *boxes) for edge in (box.heads.start, box.heads.stop)})
    for heads in itertools.starmap(range, itertools.pairwise(head_cuts)):
        spans = sorted((box.tokens.start, box.tokens.stop) for box in boxes if heads.start in box.heads)
        reached = whole.tokens.start
        for start, stop in (*spans, (whole.tokens.stop, whole.tokens.stop)):
            if start != reached:
                kind = "a gap: no source has" if start > reached else "an overlap: two sources have"
                tokens = range(reached, start) if start > reached else range(start, min(reached, stop))
                of_heads = f"{_some('head', heads)}, " if sharded else ""
                return f"there is {kind} {of_heads}{_some('token', tokens)} of"
            reached = stop
    return None


def _some(noun: str, numbers: range) -> str:
    return f"{noun} {numbers[0]}" if len(numbers) == 1 else f"{noun}s {numbers[0]} to {numbers[-1]}"


def _refusal(reason: str, wanted: Holding, sources: Sequence[Holding]) -> InvalidArgumentError:
    ranks = [shard.rank for source in sources if (shard := source.geometry.layout.shard)]
    first = sources[0]
    others = f", of sources with ranks {ranks}" if len(ranks) > 1 else ""
    return InvalidArgumentError(
        f"{reason}; the destination has {wanted.geometry.layout}, and wants tokens {wanted.tokens}; "
        f"the first source{others} has {first.geometry.layout}, with tokens {first.tokens}"
    )
