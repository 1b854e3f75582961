"""Refuses a hand-off that would write a byte twice, or write one that it reads."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from ..._native import Plan, plans_overlap
from ...errors import InvalidArgumentError
from ...memory.footprint import Sharing, footprint_of, sharing
from ...memory.resharding import Side, add_steps, steps_of
from ...memory.selection import Selection


class _Extent:
    """A side's footprint and block ids, which mostly rule out an overlap with no walk through its plan."""

    def __init__(self, side: Side) -> None:
        self._blocks = side.blocks
        self.footprint = footprint_of(side.holding.geometry, side.grant.addresses)

    @functools.cached_property
    def ids(self) -> set[int]:
        return set(self._blocks.tolist())


def check_destinations(selections: Sequence[Selection]) -> None:
    for selection in selections:
        selection.cache._check_writable()
        selection._blocks.check_distinct(f"the selection of {selection.cache}")
    if len(selections) == 1:
        return
    extents = {each: _Extent(side_of(each)) for each in selections}
    for one, other in itertools.combinations(extents, 2):
        if _may_meet(extents[one], extents[other]) and _overlap(_whole(one), _whole(other)):
            raise InvalidArgumentError(
                f"the selections of {one.cache} and {other.cache} overlap in memory; "
                "caches that share memory need different blocks"
            )


def check_apart(pairs: Iterable[tuple[Side, Side]], what: str) -> None:
    """Both sides of a pair must lie in one process, and have their plans."""
    if any(_may_meet(*map(_Extent, pair)) and _overlap(*pair) for pair in pairs):
        raise InvalidArgumentError(f"{what} overlap in memory")


def side_of(selection: Selection) -> Side:
    return Side(selection._holding, selection.cache._grant, selection._blocks, Plan())


def _whole(selection: Selection) -> Side:
    """Its side, with a plan of all that it selects."""
    side, held = side_of(selection), selection._holding
    add_steps(side_of(selection), side, steps_of(held, held, held.layers, None, held.tokens))
    return side


def _may_meet(one: _Extent, other: _Extent) -> bool:
    shared = sharing(one.footprint, other.footprint)
    return shared is Sharing.ANY or (shared is Sharing.SAME_IDS and not one.ids.isdisjoint(other.ids))


def _overlap(one: Side, other: Side) -> bool:
    return plans_overlap(one.grant, one.plan, other.grant, other.plan)
