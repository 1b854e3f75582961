"""The initiator puts blocks into a store that the target holds, then gets them into other blocks."""

from benchmarks.pair import linked
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from kvflow.cli.harness.sizes import KIB, Geometry
from kvflow.cli.harness.timing import percentiles
from kvflow.cli.harness.workloads import put_and_get, store


def measure(row: Row, sizes: Sizes) -> Cases:
    with linked(row, sizes.paged) as pair:
        yield from store(pair, sizes.rounds)


def lookups(row: Row, sizes: Sizes) -> Cases:
    """Batches of 256 values of 4 KiB, and asking for their keys."""
    with linked(row, Geometry((4 * KIB,), blocks=1024, moved=256)) as pair:
        rounds = [put_and_get(pair) for _ in range(4 * sizes.rounds + 1)][1:]
        for case, timings in zip(("put 4 KiB", "get 4 KiB"), zip(*rounds, strict=True), strict=True):
            yield case, percentiles(timing.samples for timing in timings)
        batch = pair.pick(), list(range(256))
        pair.initiator.call("one_by_one", "push", [batch])
        yield (
            "match 256",
            percentiles([pair.initiator.call("one_by_one", "match", [batch] * 16 * sizes.rounds).samples]),
        )
