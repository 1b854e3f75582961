"""The initiator puts blocks into a store that the target holds, then gets them into other blocks."""

from benchmarks.pair import Pair, linked
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from benchmarks.timing import Timing, rate
from benchmarks.workloads.idle import idle_cpu


def measure(row: Row, sizes: Sizes) -> Cases:
    with linked(row, sizes.paged) as pair:
        _put_and_get(pair)  # to warm up
        puts, gets = zip(*(_put_and_get(pair) for _ in range(sizes.rounds)), strict=True)
        yield "put", rate(puts)
        yield "get", rate(gets)
        yield "idle", idle_cpu(pair, sizes.idle_seconds)


def _put_and_get(pair: Pair) -> tuple[Timing, Timing]:
    client, source, sink, seed = pair.initiator, pair.pick(), pair.pick(), pair.rng.getrandbits(63)
    keys = list(range(seed, seed + len(source)))
    client.call("fill", source, seed)
    put = client.call("one_by_one", "push", [(source, keys)])
    client.call("fill", sink, seed + 1)  # the two lists may overlap
    get = client.call("one_by_one", "pull", [(sink, keys)])
    client.call("verify", sink, seed)
    client.call("clear")
    return put, get
