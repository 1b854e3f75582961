"""Barriers, and gathers of 64 bytes, among two and four ranks."""

from contextlib import ExitStack

from benchmarks.method.sizes import RANKS
from benchmarks.method.timing import percentiles
from benchmarks.ports import free_port
from benchmarks.process import Process
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes


def measure(row: Row, sizes: Sizes) -> Cases:
    for size in RANKS:
        port = free_port()
        with ExitStack() as stack:
            ranks = [stack.enter_context(Process(row)) for _ in range(size)]
            for rank, process in enumerate(ranks):
                process.send("collectives", rank, size, port, 100 * sizes.rounds)
            replies = [process.reply() for process in ranks]
        for name in "barrier", "all_gather":
            yield f"{name} x{size}", percentiles(reply[name] for reply in replies)
