"""The selections of one hand-off: one for each cache of a hybrid model, paired by name."""

from collections.abc import Callable, Sequence
from typing import Any

from ..._native import Core
from ...errors import InvalidArgumentError
from ...memory.selection import Selection
from .wire import Part

Selections = Selection | Sequence[Selection]


def own_selections(given: object, core: Core) -> list[Selection]:
    selections: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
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


def paired(
    selections: list[Selection], tickets: list[list[Part]], needed: Callable[[str], bool]
) -> list[dict[int, Part]]:
    """For each selection, its parts by the number of their ticket. Lone caches pair whatever their names."""
    if len(selections) == 1 and all(len(parts) == 1 for parts in tickets):
        return [{number: part for number, (part,) in enumerate(tickets)}]
    theirs = {part.name for parts in tickets for part in parts}
    ours = [selection.cache.name for selection in selections]
    if odd := sorted({name for name in theirs if needed(name)}.symmetric_difference(ours)):
        raise InvalidArgumentError(
            f"cache {odd[0]!r} is left out on one side: the tickets cover {sorted(theirs)}, "
            f"and the selections {sorted(ours)}; to skip a cache on purpose, select no blocks of it"
        )
    return [
        {number: part for number, parts in enumerate(tickets) for part in parts if part.name == name}
        for name in ours
    ]
