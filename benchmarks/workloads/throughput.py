"""GB/s for scattered blocks, in one request or in many at once."""

from benchmarks.method.sizes import Shape
from benchmarks.method.timing import percentiles, rate
from benchmarks.pair import OPS, linked
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes


def paged(row: Row, sizes: Sizes) -> Cases:
    return _one_request(row, sizes.paged, sizes.rounds)


def small(row: Row, sizes: Sizes) -> Cases:
    return _one_request(row, sizes.small, sizes.rounds)


def concurrent(row: Row, sizes: Sizes) -> Cases:
    with linked(row, sizes.concurrent) as pair:
        for style in pair.initiator.call("styles"):
            for op in OPS:
                rounds = pair.rounds(sizes.rounds, op, block_by_block=True, style=style)
                late = percentiles(timing.samples for timing in rounds)
                yield f"{op} {style}", rate(rounds) | {"late_p99_ms": late["p99_us"] / 1e3}


def _one_request(row: Row, shape: Shape, rounds: int) -> Cases:
    with linked(row, shape) as pair:
        for op in OPS:
            yield op, rate(pair.rounds(rounds, op))
