"""The initiator puts blocks into a store that the target holds, then gets them into other blocks."""

from benchmarks.method.sizes import KIB, Shape
from benchmarks.method.timing import Timing, percentiles, rate
from benchmarks.pair import Pair, linked
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes


def measure(row: Row, sizes: Sizes) -> Cases:
    with linked(row, sizes.paged) as pair:
        put_and_get(pair)  # to warm up
        puts, gets = zip(*(put_and_get(pair) for _ in range(sizes.rounds)), strict=True)
        yield "put", rate(puts)
        yield "get", rate(gets)


def lookups(row: Row, sizes: Sizes) -> Cases:
    """Batches of 256 values of 4 KiB, and asking for their keys."""
    with linked(row, Shape((4 * KIB,), blocks=1024, moved=256)) as pair:
        turns = [put_and_get(pair) for _ in range(4 * sizes.rounds + 1)][1:]
        for case, timings in zip(("put 4 KiB", "get 4 KiB"), zip(*turns, strict=True), strict=True):
            yield case, percentiles(timing.samples for timing in timings)
        batch = pair.pick(), list(range(256))
        pair.initiator.call("one_by_one", "push", [batch])
        yield (
            "match 256",
            percentiles([pair.initiator.call("one_by_one", "match", [batch] * 16 * sizes.rounds).samples]),
        )


def put_and_get(pair: Pair) -> tuple[Timing, Timing]:
    client, source, sink, seed = pair.initiator, pair.pick(), pair.pick(), pair.rng.getrandbits(63)
    keys = list(range(seed, seed + len(source)))
    client.call("fill", source, seed)
    put = client.call("one_by_one", "push", [(source, keys)])
    client.call("fill", sink, seed + 1)  # the two lists may overlap
    get = client.call("one_by_one", "pull", [(sink, keys)])
    client.call("verify", sink, seed)
    client.call("clear")
    return put, get
