"""The workloads that `kvflow bench` and `benchmarks/` both run. docs/benchmarks.md defines them."""

from collections.abc import Iterable, Sequence
from statistics import median

from kvflow.cli.harness.pair import Command, Pair
from kvflow.cli.harness.process import Process
from kvflow.cli.harness.timing import Timing, percentiles, rate

Cases = Iterable[tuple[str, dict[str, float]]]  # each case's name and figures


def concurrent(pair: Pair, rounds: int, op: str, command: Command = ("all_at_once",)) -> dict[str, float]:
    timings = pair.rounds(rounds, op, command, block_by_block=True)
    return rate(timings) | {
        "mean_finish_ms": median(timing.mean_finish for timing in timings) * 1e3,
        "late_p99_ms": percentiles(timing.samples for timing in timings)["p99_us"] / 1e3,
    }


def latency(pair: Pair, rounds: int, op: str) -> dict[str, float]:
    timings = pair.rounds(rounds, op, block_by_block=True)
    return percentiles(timing.samples for timing in timings) | {"cpu_s_per_gb": rate(timings)["cpu_s_per_gb"]}


def store(pair: Pair, rounds: int) -> Cases:
    put_and_get(pair)  # to warm up
    puts, gets = zip(*(put_and_get(pair) for _ in range(rounds)), strict=True)
    return [("put", rate(puts)), ("get", rate(gets))]


def put_and_get(pair: Pair) -> tuple[Timing, Timing]:
    """The initiator puts blocks into the target's store, then gets them into other blocks."""
    client, source, sink, seed = pair.initiator, pair.pick(), pair.pick(), pair.rng.getrandbits(63)
    keys = list(range(seed, seed + len(source)))
    client.call("fill", source, seed)
    put = pair.timed("push", [(source, keys)])
    client.call("fill", sink, seed + 1)  # the two lists may overlap
    get = pair.timed("pull", [(sink, keys)])
    client.call("verify", sink, seed)
    client.call("clear")
    return put, get


def barrier(ranks: Sequence[Process], size: int, rounds: int) -> Cases:
    """The times of `ranks`, which have joined. The group's others may be on another host."""
    for rank in ranks:
        rank.send("collectives", rounds)
    times = [rank.reply() for rank in ranks]
    return [(f"{name} x{size}", percentiles(each[name] for each in times)) for name in times[0]]
