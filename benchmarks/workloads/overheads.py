"""What a way of calling adds to a small transfer, and how long large ones hold the engine's lock."""

from dataclasses import replace
from statistics import median

from benchmarks.pair import RowPair, linked
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from benchmarks.workloads.scale import AMOUNTS
from kvflow.cli.harness.pair import ONE_BY_ONE, OPS
from kvflow.cli.harness.sizes import KIB, Geometry
from kvflow.cli.harness.timing import Timing, percentiles


def blocking(row: Row, sizes: Sizes) -> Cases:
    """A 4 KiB read, in turn awaited and through `kvflow.blocking` from a thread with no loop."""
    commands = {"awaited": ONE_BY_ONE, "blocking": ("blocking_pulls",)}
    with linked(replace(row, driver="kvflow_blocking"), sizes.ping(4 * KIB)) as pair:
        rounds = [
            [pair.round("pull", command, block_by_block=True) for command in commands.values()]
            for _ in range(sizes.rounds + 1)
        ]
    return _percentiles(list(commands), rounds[1:])


def tickets(row: Row, sizes: Sizes) -> Cases:
    """A 4 KiB read, in turn by `pull_blocks` and by `fetch`."""
    ops = ["pull", "fetch"]
    with linked(replace(row, driver="kvflow_tickets"), sizes.ping(4 * KIB)) as pair:
        rounds = [[_offered_first(pair, op) for op in ops] for _ in range(sizes.rounds + 1)]
    return _percentiles(ops, rounds[1:])


def registering(row: Row, sizes: Sizes) -> Cases:
    """Regions of 4 KiB, with one `register_memory` call each. A pull into them all follows, untimed."""
    counts = [factor * sizes.layer_regions for factor in AMOUNTS.values()]
    with linked(replace(row, driver="mooncake_regions"), Geometry((4 * KIB,), 2 * max(counts), 0)) as pair:

        def seconds_for(count: int) -> float:
            pair.geometry = replace(pair.geometry, moved=count)
            return pair.round("pull", ("registering",)).seconds

        seconds_for(min(counts))  # to warm up
        rounds = [[seconds_for(count) for count in counts] for _ in range(sizes.rounds)]
    for amount, count, seconds in zip(AMOUNTS, counts, zip(*rounds, strict=True), strict=True):
        yield amount, {"count": count, "ms": median(seconds) * 1e3}


def lock(row: Row, sizes: Sizes) -> Cases:
    """The time for which each engine's lock is held, for each GB.

    Two cores cannot show contention, but this carries over to larger machines: at 1 ms for each GB, the lock
    alone would limit an engine to 1,000 GB/s. A hold over 20 µs counts for no more than its thread's CPU
    time.
    """
    for name, geometry in ("paged", sizes.paged), ("small", sizes.small):
        # Soft-RoCE does not register the whole of the usual pool.
        with linked(row, replace(geometry, blocks=3 * geometry.moved)) as pair:
            pair.both("time_lock")
            for op in OPS:
                rounds = [_lock_ms_per_gb(pair, op) for _ in range(sizes.rounds + 1)]
                initiator, target = map(median, zip(*rounds[1:], strict=True))
                receiver, source = (initiator, target) if op == "pull" else (target, initiator)
                yield f"{name} {op}", {"receiver_ms_per_gb": receiver, "source_ms_per_gb": source}


def _percentiles(cases: list[str], rounds: list[list[Timing]]) -> Cases:
    for case, timings in zip(cases, zip(*rounds, strict=True), strict=True):
        yield case, percentiles(timing.samples for timing in timings)


def _offered_first(pair: RowPair, op: str) -> Timing:
    """A round whose offers are all made before the clock starts."""
    with pair.checked(op, block_by_block=True) as requests:
        pair.target.call("serve", op, requests)
        timing = pair.initiator.call("one_by_one", op, requests)
    pair.finish_check()
    return timing


def _lock_ms_per_gb(pair: RowPair, op: str) -> list[float]:
    """At the initiator, and at the target."""
    with pair.checked(op) as requests:
        before = pair.both("lock_seconds")
        gb = pair.timed(op, requests).nbytes / 1e9
        after = pair.both("lock_seconds")
    pair.finish_check()
    return [(end - start) * 1e3 / gb for start, end in zip(before, after, strict=True)]
