"""Single pieces, each timed until it is known to be in its destination."""

from dataclasses import replace

from benchmarks.pair import Pairs, linked
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from kvflow.cli.harness.pair import OPS
from kvflow.cli.harness.sizes import KIB, PINGS, Geometry
from kvflow.cli.harness.timing import Timing, percentiles, rate
from kvflow.cli.harness.workloads import latency

_PAUSE_SECONDS = 0.003


def back_to_back(pairs: Pairs, sizes: Sizes) -> Cases:
    """kvflow awaits `pull_blocks` and `push_blocks`. The peers block."""
    for case, (op, nbytes) in PINGS.items():
        yield case, latency(pairs.of(sizes.ping(nbytes)), sizes.rounds, op)


def regions(row: Row, sizes: Sizes) -> Cases:
    """`back_to_back`, through kvflow's `read` and `write`."""
    for case, (op, nbytes) in PINGS.items():
        with linked(replace(row, driver="kvflow_regions"), sizes.ping(nbytes)) as pair:
            yield case, latency(pair, sizes.rounds, op)


def pushes(pairs: Pairs, sizes: Sizes) -> Cases:
    """Warm is one block, again and again. Cold is each block of a large pool once, in random order."""
    # A round pushes the blocks in the order in which it filled them, so the rest have evicted each one.
    pair = pairs.of(Geometry((32 * KIB,), blocks=sizes.cold_blocks, moved=sizes.cold_blocks))
    yield "cold", latency(pair, sizes.rounds, "push")
    pair = pairs.of(Geometry((32 * KIB,), blocks=1, moved=1))

    def one_round() -> Timing:
        with pair.checked("push") as requests:
            return pair.timed("push", requests * sizes.pings)

    rounds = pair.repeat(sizes.rounds, one_round)
    pair.finish_check()
    yield "warm", percentiles(timing.samples for timing in rounds)


def paused(pairs: Pairs, sizes: Sizes) -> Cases:
    """`back_to_back`, with a sleep before each call, so that the cores have to wake."""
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
