"""Single pieces, back to back, each timed until it is known to be in its destination."""

from benchmarks.method.sizes import PINGS
from benchmarks.method.timing import percentiles, rate
from benchmarks.pair import linked
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes


def measure(row: Row, sizes: Sizes) -> Cases:
    for case, (op, nbytes) in PINGS.items():
        with linked(row, sizes.ping(nbytes)) as pair:
            rounds = pair.rounds(sizes.rounds, op, block_by_block=True)
        figures = percentiles(timing.samples for timing in rounds)
        yield case, figures | {"cpu_s_per_gb": rate(rounds)["cpu_s_per_gb"]}
