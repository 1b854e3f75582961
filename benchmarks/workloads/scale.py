"""The usual amount of each kind of work, then ten times as much: time, memory and threads.

The kinds are `small` blocks in one call; requests of one such block, all in flight; engines that each link to
the target and pull 4 KiB; and caches that are each registered and pulled into. Memory is the growth since
linking, in the process that grew more.
"""

import os
from dataclasses import replace
from math import ceil
from statistics import median

from benchmarks.pair import RowPair, linked
from benchmarks.results import Cases, Figures
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from benchmarks.workloads.memory import Gauge
from kvflow.cli.harness.pair import ONE_BY_ONE, Command
from kvflow.cli.harness.sizes import KIB, Geometry

AMOUNTS = {"usual": 1, "tenfold": 10}
KINDS = ("blocks", "requests", "peers", "registrations")


def measure(row: Row, sizes: Sizes) -> Cases:
    row, tensors, page = replace(row, driver="kvflow_crowd"), sizes.small.block_nbytes, (4 * KIB,)
    work: dict[str, tuple[tuple[int, ...], int, Command]] = {
        "blocks": (tensors, sizes.small.moved, ONE_BY_ONE),
        "requests": (tensors, sizes.in_flight, ("in_style", "on the loop")),
        "peers": (page, sizes.peers, ("from_new_peers",)),
        "registrations": (page, sizes.registrations, ("into_new_caches",)),
    }
    for kind in KINDS:
        block_nbytes, usual, command = work[kind]
        with linked(row, Geometry(block_nbytes, blocks=12 * usual, moved=usual)) as pair:
            # All the peers are engines in the initiator's process, so there the target is what is measured.
            gauge = Gauge(pair, [pair.target] if kind == "peers" else [pair.initiator, pair.target])
            for amount, factor in AMOUNTS.items():
                pair.geometry = replace(pair.geometry, moved=factor * usual)
                yield f"{kind} {amount}", _figures(pair, gauge, command, sizes.rounds)


def _figures(pair: RowPair, gauge: Gauge, command: Command, rounds: int) -> Figures:
    split = command != ONE_BY_ONE
    # Sampling is slow, so this round's time is not used.
    pair.round("pull", command, block_by_block=split, watch=gauge.sampling())
    threads = max(len(os.listdir(f"/proc/{pid}/task")) for pid in gauge.pids)
    timings = [pair.round("pull", command, block_by_block=split) for _ in range(rounds)]
    return {
        "count": pair.geometry.moved,
        "ms": median(timing.seconds for timing in timings) * 1e3,
        # Rounded up, since a ratio of fractions of a MiB would show only the allocator's noise.
        "grown_mib": max(1, ceil(gauge.peak_kib / 1024)),
        "threads": threads,
    }
