"""GB/s for scattered blocks, in one request or in many at once."""

from statistics import median

from benchmarks.method.sizes import Shape
from benchmarks.method.timing import percentiles, rate
from benchmarks.pair import OPS, Pairs
from benchmarks.results import Cases
from benchmarks.sizes import Sizes, size_label, sweep_rounds


def paged(pairs: Pairs, sizes: Sizes) -> Cases:
    return _one_request(pairs, sizes.paged, sizes.rounds)


def small(pairs: Pairs, sizes: Sizes) -> Cases:
    return _one_request(pairs, sizes.small, sizes.rounds)


def concurrent(pairs: Pairs, sizes: Sizes) -> Cases:
    return _many_requests(pairs, sizes, "on the loop")


def threaded(pairs: Pairs, sizes: Sizes) -> Cases:
    return _many_requests(pairs, sizes, "in a thread")


def sweep(pairs: Pairs, sizes: Sizes) -> Cases:
    for shape in sizes.sweep:
        figures = rate(pairs.of(shape).rounds(sweep_rounds(sizes), "pull"))
        yield size_label(shape.block_nbytes[0]), figures | {"block_nbytes": shape.block_nbytes[0]}


def _one_request(pairs: Pairs, shape: Shape, rounds: int) -> Cases:
    for op in OPS:
        yield op, rate(pairs.of(shape).rounds(rounds, op))


def _many_requests(pairs: Pairs, sizes: Sizes, style: str) -> Cases:
    for op in OPS:
        rounds = pairs.of(sizes.concurrent).rounds(
            sizes.rounds, op, ("all_at_once", style), block_by_block=True
        )
        late = percentiles(timing.samples for timing in rounds)
        finish_ms = median(timing.mean_finish for timing in rounds) * 1e3
        yield (
            f"{op} {style}",
            rate(rounds) | {"mean_finish_ms": finish_ms, "late_p99_ms": late["p99_us"] / 1e3},
        )
