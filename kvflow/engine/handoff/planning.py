"""Turns the answers to a call's claims into the transfers that it must make. Nothing here does I/O."""

import functools
import itertools
import math
import zlib
from collections.abc import Callable

from ..._native import Plan
from ..._native.binding import ClaimedSelection
from ...errors import ExpiredError, InvalidArgumentError, ProtocolError
from ...memory.coverage import Holding, check_handoff, cover, overlap, shared_heads
from ...memory.resharding import Side, Step, add_steps, steps_of
from ...memory.selection import Selection
from .overlaps import check_apart, side_of
from .selections import Description, holding_of
from .ticket_call import Answers, Leg, Target


def plan_fetch(
    selections: list[Selection], answers: Answers, reader_index: int, is_registered: Callable[[str], bool]
) -> list[Leg]:
    def is_needed(name: str) -> bool:
        # A pipeline stage may have no layer of some cache.
        return is_registered(name) or any(each.cache._geometry.whole_model for each in selections)

    # All of a request's readers get the same checksum, so that their indices spread them over replicas.
    spread = zlib.crc32(min([target.key for target in answers])) + reader_index
    pulls = []
    for into, offered in _paired(selections, answers, is_needed):
        sources, replicas = _sources(tuple([each.description for each in offered.values()]))
        routes = _routes(into._holding, sources, spread % replicas)
        for (target, claimed), source, steps in zip(offered.items(), sources, routes, strict=True):
            if claimed.grant is None:
                raise ProtocolError("the issuer granted the claim, but opened no blocks")
            if steps:
                src, dst = Side(source, claimed.grant, claimed.blocks, Plan()), side_of(into)
                add_steps(src, dst, steps)
                pulls.append(Leg(target, src, dst))
    if own := [leg for leg in pulls if leg.target.peer._owner.in_process]:
        _check_sources_apart(own, pulls)
    return pulls


def plan_delivery(
    selections: list[Selection], answers: Answers, is_registered: Callable[[str], bool]
) -> list[Leg]:
    # A pipeline stage may have no layer of some cache. The reservation waits for whoever does.
    pushes = [
        push
        for selection, reserved in _paired(selections, answers, is_registered)
        for target, claimed in reserved.items()
        if (push := _push(selection, claimed, target, answers[target].outcome))
    ]
    if own := [leg for leg in pushes if leg.target.peer._owner.in_process]:
        _check_sources_apart(pushes, own)
    if len(answers) > 1:
        _check_reservations_apart(pushes)
    return pushes


def _paired(
    selections: list[Selection], answers: Answers, is_needed: Callable[[str], bool]
) -> list[tuple[Selection, dict[Target, ClaimedSelection]]]:
    """Give each selection the issuers' selections of its cache, by their tickets."""
    if len(selections) == 1:
        lone = {target: each.selections[0] for target, each in answers.items() if len(each.selections) == 1}
        if len(lone) == len(answers):
            return [(selections[0], lone)]  # Lone caches pair whatever their names.
    claimed = [(target, each) for target, answer in answers.items() for each in answer.selections]
    theirs, ours = {each.cache for _, each in claimed}, {each.cache.name: each for each in selections}
    if odd := sorted(set(filter(is_needed, theirs)).symmetric_difference(ours)):
        raise InvalidArgumentError(
            f"cache {odd[0]!r} is left out on one side: the tickets cover {sorted(theirs)}, "
            f"and the selections {sorted(ours)}; to skip a cache on purpose, select no blocks of it"
        )
    return [
        (selection, {target: each for target, each in claimed if each.cache == name})
        for name, selection in ours.items()
    ]


@functools.lru_cache(maxsize=256)
def _sources(descriptions: tuple[Description, ...]) -> tuple[tuple[Holding, ...], int]:
    """Also gives the period after which the choice among their replicas repeats."""
    sources = tuple(map(holding_of, descriptions))
    return sources, math.lcm(*(shard.copies for each in sources if (shard := each.geometry.layout.shard)))


@functools.lru_cache(maxsize=1024)
def _routes(wanted: Holding, sources: tuple[Holding, ...], spread: int) -> list[list[Step]]:
    """What to pull from each source. Only the block ids are left to each call."""
    routes: list[list[Step]] = [[] for _ in sources]
    for source, layers, heads, tokens in cover(wanted, sources, spread):
        routes[source] += steps_of(sources[source], wanted, layers, heads, tokens)
    return routes


def _push(source: Selection, claimed: ClaimedSelection, target: Target, outcome: str | None) -> Leg | None:
    """None if the reservation needs nothing of `source`."""
    held, wanted = source._holding, holding_of(claimed.description)
    check_handoff(held.geometry, wanted.geometry, wanted.layers)
    heads, tokens = shared_heads(held.geometry, wanted.geometry), overlap(held.tokens, wanted.tokens)
    if claimed.grant is None:
        shard = held.geometry.layout.shard
        sent_by_replica = outcome == "done" and shard and shard.copies > 1
        was_wanted = tokens and heads != range(0) and not set(held.layers).isdisjoint(wanted.layers)
        if was_wanted and not sent_by_replica:
            raise target.blame(ExpiredError(f"the reservation has ended ({outcome})"))
        return None
    if not (layers := tuple(itertools.compress(held.layers, claimed.assigned))):
        return None
    src, dst = side_of(source), Side(wanted, claimed.grant, claimed.blocks, Plan())
    add_steps(src, dst, steps_of(held, wanted, layers, heads, tokens))
    return Leg(target, src, dst)


def _check_sources_apart(reading: list[Leg], writing: list[Leg]) -> None:
    """The first read this process's memory, and the second write to it."""
    pairs = ((one.src, other.dst) for one in reading for other in writing)
    check_apart(pairs, "the source blocks and the destination blocks")


def _check_reservations_apart(pushes: list[Leg]) -> None:
    """Each was checked when it was made, but not against its issuer's others."""
    by_issuer: dict[int, list[Leg]] = {}
    for leg in pushes:
        by_issuer.setdefault(leg.target.link, []).append(leg)
    for legs in by_issuer.values():
        pairs = itertools.combinations(legs, 2)
        check_apart(((a.dst, b.dst) for a, b in pairs if a.target is not b.target), "two of the reservations")
