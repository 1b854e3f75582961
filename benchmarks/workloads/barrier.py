"""Barriers, and gathers of 64 bytes, among two and four ranks."""

from contextlib import ExitStack

from benchmarks.process import RowProcess
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from kvflow.cli.harness.pair import free_port
from kvflow.cli.harness.sizes import RANKS
from kvflow.cli.harness.workloads import barrier


def measure(row: Row, sizes: Sizes) -> Cases:
    for size in RANKS:
        with ExitStack() as stack:
            port = free_port()
            ranks = [stack.enter_context(RowProcess(row, "Rank", n, size)) for n in range(size)]
            for rank in ranks:
                rank.send("join", "127.0.0.1", port)
            for rank in ranks:
                rank.reply()
            yield from barrier(ranks, size, sizes.rounds)
