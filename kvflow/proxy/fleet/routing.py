"""Which rank gets a request: the one that would have its first token soonest, or nearly."""

from collections.abc import Collection
from typing import NamedTuple

from ..._native import PREFIX_BLOCK_NBYTES, Prefixes, PrefixTable
from ..request import Request
from ..urls import ROLES, Role
from .workers import NBYTES_PER_TOKEN, Rank, Worker


class _Costs(NamedTuple):
    """In tokens."""

    call: int  # What any call adds to a load: for prefill a step's overhead, and for decode an answer.
    miss: int  # For each token that is not cached. Above 1 for prefill, since it holds up later requests too.


_COSTS: dict[Role, _Costs] = {"prefill": _Costs(call=256, miss=4), "decode": _Costs(call=1024, miss=1)}
# A load of about one batch delays a request little, so it does not part a chat from its cache.
_SLACK = 2048
# A worker that fails fast is never busy, so each recent error counts as a load.
_ERROR = 4096
# A prefix that many different prompts share is worth another copy for each so many of them.
_FORKS_PER_COPY = 4


def fittest(workers: list[Worker], failed: Collection[object]) -> list[Worker]:
    """Leaves out, while others remain, those that have `failed` this request, and then those in trouble."""
    workers = [each for each in workers if each not in failed] or workers
    workers = [each for each in workers if not each.failing] or workers
    errors = [each.errors for each in workers]
    most = 2 * min(errors) + 1  # Errors that all workers give are no reason to crowd onto one of them.
    workers = [each for each, count in zip(workers, errors, strict=True) if count <= most]
    return [each for each in workers if not each.state.busy] or workers


def keeping_up(workers: list[Worker]) -> set[Worker]:
    """Those whose load is not far above the least."""
    loads = [each.load for each in workers]
    most = 1.25 * min(loads) + 2 * _SLACK
    return {each for each, load in zip(workers, loads, strict=True) if load <= most}


def place(request: Request, workers: list[Worker], table: PrefixTable) -> tuple[Rank, int]:
    """Give a rank of one of `workers`, which have one role, and the load that the request will be there."""
    role, ranks = workers[0].role, [rank for worker in workers for rank in worker.ranks]
    if request.rank is not None:
        ranks = [rank for rank in ranks if rank.number in (request.rank, None)] or ranks
    costs, prefixes = _COSTS[role], Prefixes(table, request.prompt)
    seen = prefixes.match([rank.cache for rank in ranks])
    chosen = _cheapest(ranks, _worth(seen, prefixes, role), costs) if len(ranks) > 1 else 0
    rank, new_nbytes = ranks[chosen], prefixes.nbytes - seen[chosen]
    rank.add_computed(1 + new_nbytes // PREFIX_BLOCK_NBYTES)
    prefixes.remember(rank.cache)
    # Decode reads all of its prompt's KV at each step, cached or not.
    nbytes = new_nbytes if role == "prefill" and prefixes.nbytes else prefixes.nbytes or request.nbytes
    return rank, load_of(role, nbytes)


def load_of(role: Role, nbytes: int) -> int:
    return _COSTS[role].call + nbytes // NBYTES_PER_TOKEN


def _worth(seen: list[int], prefixes: Prefixes, role: Role) -> list[int]:
    """What each rank's match counts for. Or the first to see a system prompt would get every chat."""
    longest = max(seen)
    forks = prefixes.count_fork(longest, ROLES.index(role)) if 0 < longest < prefixes.nbytes else 0
    return seen if forks < _FORKS_PER_COPY * seen.count(longest) else [0] * len(seen)


def _cheapest(ranks: list[Rank], seen: list[int], costs: _Costs) -> int:
    """A tie goes to the one that has computed least, so that the caches fill evenly."""
    longest = max(seen)
    each = [
        rank.load
        + _ERROR * rank.worker.errors
        + (costs.miss * (longest - nbytes) // NBYTES_PER_TOKEN + _SLACK if nbytes < longest else 0)
        for rank, nbytes in zip(ranks, seen, strict=True)
    ]
    least = min(each)
    return min((at for at, cost in enumerate(each) if cost == least), key=lambda at: ranks[at].computed)
