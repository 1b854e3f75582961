"""The usual amount of each kind of work, then ten times as much: time, memory and threads."""

import os
from dataclasses import replace
from math import ceil
from statistics import median

from benchmarks.method.sizes import KIB, Shape
from benchmarks.pair import ONE_BY_ONE, Call, Pair, linked
from benchmarks.results import Cases, Figures
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from benchmarks.workloads.memory import Gauge

KINDS = ("blocks", "requests", "peers", "registrations")
AMOUNTS = {"usual": 1, "tenfold": 10}


def measure(row: Row, sizes: Sizes) -> Cases:
    row, tensors, page = replace(row, driver="kvflow_crowd"), sizes.small.block_nbytes, (4 * KIB,)
    work: dict[str, tuple[tuple[int, ...], int, Call]] = {
        "blocks": (tensors, sizes.small.moved, ONE_BY_ONE),
        "requests": (tensors, sizes.in_flight, ("all_at_once", "on the loop")),
        "peers": (page, sizes.peers, ("from_new_peers",)),
        "registrations": (page, sizes.registrations, ("into_new_caches",)),
    }
    for kind in KINDS:
        block_nbytes, usual, call = work[kind]
        with linked(row, Shape(block_nbytes, blocks=12 * usual, moved=usual)) as pair:
            # All the peers are engines in the initiator's process, so there the target is what is measured.
            gauge = Gauge(pair, [pair.target] if kind == "peers" else [pair.initiator, pair.target])
            for amount, factor in AMOUNTS.items():
                pair.shape = replace(pair.shape, moved=factor * usual)
                yield f"{kind} {amount}", _figures(pair, gauge, call, sizes.rounds)


def _figures(pair: Pair, gauge: Gauge, call: Call, rounds: int) -> Figures:
    split = call != ONE_BY_ONE
    pair.round("pull", call, block_by_block=split, watch=gauge.sampling())  # sampling is slow, so not timed
    threads = max(len(os.listdir(f"/proc/{pid}/task")) for pid in gauge.pids)
    timings = [pair.round("pull", call, block_by_block=split) for _ in range(rounds)]
    return {
        "count": pair.shape.moved,
        "ms": median(timing.seconds for timing in timings) * 1e3,
        "grown_mib": max(
            1, ceil(gauge.peak_kib / 1024)
        ),  # a ratio of fractions would be the allocator's noise
        "threads": threads,
    }
