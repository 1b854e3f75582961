"""GB/s for scattered blocks, in one request or in many at once."""

from benchmarks.pair import Pairs
from benchmarks.results import Cases
from benchmarks.sizes import Sizes, sweep_rounds
from kvflow.cli.harness import workloads
from kvflow.cli.harness.pair import OPS
from kvflow.cli.harness.sizes import Geometry, size_label
from kvflow.cli.harness.timing import rate


def paged(pairs: Pairs, sizes: Sizes) -> Cases:
    return _one_request(pairs, sizes.paged, sizes.rounds)


def small(pairs: Pairs, sizes: Sizes) -> Cases:
    return _one_request(pairs, sizes.small, sizes.rounds)


def concurrent(pairs: Pairs, sizes: Sizes) -> Cases:
    """Requests of one `paged` block each, all in flight from asyncio.

    A request's time to finish counts from the start of them all. The loop's lateness is against a fixed 1 ms
    schedule, so a long stall counts for every step that it delays. The loop's own timers add up to about 1
    ms.
    """
    return _many_requests(pairs, sizes, "on the loop")


def threaded(pairs: Pairs, sizes: Sizes) -> Cases:
    """`concurrent` for the peers, queued for one thread. They spin while they wait, so more are slower."""
    return _many_requests(pairs, sizes, "in a thread")


def sweep(pairs: Pairs, sizes: Sizes) -> Cases:
    """Pulls of the same number of bytes in blocks of each size, with half as many rounds."""
    for geometry in sizes.sweep:
        figures = rate(pairs.of(geometry).rounds(sweep_rounds(sizes), "pull"))
        yield size_label(geometry.block_nbytes[0]), figures | {"block_nbytes": geometry.block_nbytes[0]}


def _one_request(pairs: Pairs, geometry: Geometry, rounds: int) -> Cases:
    for op in OPS:
        yield op, rate(pairs.of(geometry).rounds(rounds, op))


def _many_requests(pairs: Pairs, sizes: Sizes, style: str) -> Cases:
    for op in OPS:
        pair = pairs.of(sizes.concurrent)
        yield f"{op} {style}", workloads.concurrent(pair, sizes.rounds, op, ("in_style", style))
