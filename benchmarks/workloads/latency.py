"""Single pieces, back to back, each timed until it is known to be in its destination."""

from benchmarks.pair import linked
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import KIB, Shape, Sizes
from benchmarks.timing import percentiles, rate

CASES = {"read 4 KiB": ("pull", 4 * KIB), "write 32 KiB": ("push", 32 * KIB)}


def measure(row: Row, sizes: Sizes) -> Cases:
    for case, (op, nbytes) in CASES.items():
        with linked(row, Shape((nbytes,), blocks=sizes.pings, moved=sizes.pings)) as pair:
            rounds = pair.rounds(sizes.rounds, op, block_by_block=True)
        figures = percentiles(timing.samples for timing in rounds)
        yield case, figures | {"cpu_s_per_gb": rate(rounds)["cpu_s_per_gb"]}
