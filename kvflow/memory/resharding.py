"""Turns a share of a request into the two plans that move it."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from .._native import Blocks, Grant, Plan
from .coverage import Holding
from .layout import LayerKey, LayerKeys
from .planner import route, unit_size


class Side(NamedTuple):
    """One end of a hand-off, and the plan that is being built for it."""

    holding: Holding
    grant: Grant
    blocks: Blocks
    plan: Plan


def add_share(src: Side, dst: Side, layers: LayerKeys, heads: range | None, tokens: range) -> None:
    geometries = src.holding.geometry, dst.holding.geometry
    unit = unit_size(*geometries)
    for units, within in _unit_runs(tokens, unit):
        patterns = route(*geometries, _paired(layers), heads, within)
        for side, pattern in zip((src, dst), patterns, strict=True):
            block_size = side.holding.geometry.block_size
            skipped = side.holding.tokens.start // block_size * (block_size // unit)
            side.plan.add_units(pattern, side.blocks, units.start - skipped, len(units))


def _unit_runs(tokens: range, unit: int) -> Iterator[tuple[range, range]]:
    """Give a partial first unit, whole units and a partial last one, each with its tokens in a unit."""
    at = tokens.start
    while at < tokens.stop:
        first, offset = divmod(at, unit)
        whole = 0 if offset else (tokens.stop - at) // unit
        within = range(offset, min(unit, offset + tokens.stop - at))
        yield range(first, first + max(whole, 1)), within
        at += max(whole, 1) * len(within)


@functools.lru_cache(maxsize=1024)
def _paired(layers: LayerKeys) -> tuple[tuple[LayerKey, LayerKey], ...]:
    return tuple(zip(layers, layers, strict=True))
