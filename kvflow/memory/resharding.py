"""Turns a share of a request into the two plans that move it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._native import Blocks, Grant, Plan
from .coverage import Holding
from .layout import LayerKeys
from .planner import Route, route, unit_size


class Side(NamedTuple):
    """One end of a hand-off, and the plan that is being built for it."""

    holding: Holding
    grant: Grant
    blocks: Blocks
    plan: Plan


# Some units of a share: their route, where the first lies in the source's and the destination's blocks, and
# how many there are.
Step = tuple[Route, int, int, int]


def steps_of(
    src: Holding, dst: Holding, layers: LayerKeys, heads: range | None, tokens: range
) -> Iterator[Step]:
    """All of a share's plans but the block ids."""
    unit, pairs = unit_size(src.geometry, dst.geometry), tuple(zip(layers, layers, strict=True))
    for units, within in _unit_runs(tokens, unit):
        patterns = route(src.geometry, dst.geometry, pairs, heads, within)
        yield patterns, units.start - _first_unit(src, unit), units.start - _first_unit(dst, unit), len(units)


def add_steps(src: Side, dst: Side, steps: Iterable[Step]) -> None:
    for patterns, src_first, dst_first, units in steps:
        src.plan.add_units(patterns.src, src.blocks, src_first, units)
        dst.plan.add_units(patterns.dst, dst.blocks, dst_first, units)


def _first_unit(holding: Holding, unit: int) -> int:
    block_size = holding.geometry.block_size
    return holding.tokens.start // block_size * (block_size // unit)


def _unit_runs(tokens: range, unit: int) -> Iterator[tuple[range, range]]:
    """Give a partial first unit, whole units and a partial last one, each with its tokens in a unit."""
    at = tokens.start
    while at < tokens.stop:
        first, offset = divmod(at, unit)
        whole = 0 if offset else (tokens.stop - at) // unit
        within = range(offset, min(unit, offset + tokens.stop - at))
        yield range(first, first + max(whole, 1)), within
        at += max(whole, 1) * len(within)
