"""Single pieces, each timed until it is known to be in its destination."""

from dataclasses import replace

from benchmarks.method.sizes import PINGS
from benchmarks.method.timing import percentiles, rate
from benchmarks.pair import OPS, Pairs, linked
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes

_PAUSE_SECONDS = 0.003


def back_to_back(pairs: Pairs, sizes: Sizes) -> Cases:
    for case, (op, nbytes) in PINGS.items():
        rounds = pairs.of(sizes.ping(nbytes)).rounds(sizes.rounds, op, block_by_block=True)
        figures = percentiles(timing.samples for timing in rounds)
        yield case, figures | {"cpu_s_per_gb": rate(rounds)["cpu_s_per_gb"]}


def regions(row: Row, sizes: Sizes) -> Cases:
    """The driver sees the workload's name, and calls read and write."""
    with Pairs(row) as pairs:
        yield from back_to_back(pairs, sizes)


def paused(pairs: Pairs, sizes: Sizes) -> Cases:
    for case, (op, nbytes) in PINGS.items():
        pair = pairs.of(replace(sizes.ping(nbytes), moved=sizes.pings // 8))
        rounds = pair.rounds(sizes.rounds, op, ("after_pauses", _PAUSE_SECONDS), block_by_block=True)
        yield case, percentiles(timing.samples for timing in rounds)


def beside(row: Row, sizes: Sizes) -> Cases:
    """Reads of 4 KiB while one large transfer runs on the same link."""
    with linked(replace(row, driver="kvflow_probes"), sizes.bulk) as pair:
        pair.target.call("open_probes")
        pair.initiator.call("open_probes")
        for op in OPS:
            rounds = pair.rounds(sizes.rounds, op, ("with_probes",))
            reads = [timing.samples for timing in rounds]
            yield op, percentiles(reads) | {"reads": sum(map(len, reads)), "gb_s": rate(rounds)["gb_s"]}
