"""The resident memory that a library adds to a process, apart from the pools.

kvflow moves the `bulk` pool each way, as one request and as one for each block. The figure is the growth of
either process since just before its engine was made, with `kvflow.Engine` already loaded. It is sampled from
/proc/PID/smaps, so the kernel's socket buffers and page tables are not part of it.
"""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks.pair import RowPair, allocated
from benchmarks.process import RowProcess
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.pair import OPS

File = tuple[str, str]  # device and inode
_ANONYMOUS = ("00:00", "0")
_SAMPLE_SECONDS = 0.005


def measure(row: Row, sizes: Sizes) -> Cases:
    with allocated(row, sizes.bulk) as pair:
        gauge = Gauge(pair, [pair.initiator, pair.target])
        pair.connect()
        for op in OPS:
            pair.round(op, watch=gauge.sampling())
            pair.round(op, ("in_style", "on the loop"), block_by_block=True, watch=gauge.sampling())
        yield "peak", {"own_mib": gauge.peak_kib / 1024}


class Gauge:
    """The most that any of the `watched` processes has grown by since this was made."""

    def __init__(self, pair: RowPair, watched: Sequence[RowProcess]) -> None:
        # A shared pool turns resident in the other process as that reads it, without costing a page.
        self._pools: set[File] = set()
        for process in pair.initiator, pair.target:
            process.call("fill", [0], 0)  # loads the pattern's code before the baseline is taken
            address, _ = process.call("extent")
            self._pools |= {file for span, file, _ in _mappings(process.pid) if address in span}
        self._pools.discard(_ANONYMOUS)
        self.pids = [process.pid for process in watched]
        self._baselines = {pid: self._resident_kib(pid) for pid in self.pids}
        self.peak_kib = 0

    @contextmanager
    def sampling(self) -> Iterator[None]:
        stop = threading.Event()

        def keep_sampling() -> None:
            while not stop.wait(_SAMPLE_SECONDS):
                self._sample()

        with ThreadPoolExecutor(1) as thread:
            sampler = thread.submit(keep_sampling)
            try:
                yield
            finally:
                stop.set()
            sampler.result()
        self._sample()

    def _sample(self) -> None:
        for pid, baseline in self._baselines.items():
            self.peak_kib = max(self.peak_kib, self._resident_kib(pid) - baseline)

    def _resident_kib(self, pid: int) -> int:
        # Keyed by start: a mapping that changes while smaps is being read can be listed twice.
        return sum(
            {span.start: kib for span, file, kib in _mappings(pid) if file not in self._pools}.values()
        )


def _mappings(pid: int) -> Iterator[tuple[range, File, int]]:
    """Each mapping's addresses, file and resident KiB."""
    try:
        lines = Path(f"/proc/{pid}/smaps").read_text().splitlines()
    except OSError as error:
        raise MeasurementError(f"cannot read the mappings of process {pid}: {error}") from error
    for fields in map(str.split, lines):
        if not fields[0].endswith(":"):
            start, end = (int(address, 16) for address in fields[0].split("-"))
            file = fields[3], fields[4]
        elif fields[0] == "Rss:":
            yield range(start, end), file, int(fields[1])
