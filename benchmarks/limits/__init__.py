"""The C programs that show what the machine can do at best.

They have the workloads' shapes, rounds and checks, and list their pieces under the clock. One figure stands
for both pull and push. `memcpy` and non-temporal stores stand for a pool that both processes map. Threads are
started beforehand, and are tried both pinned and free.

Their sockets leave BBR as kvflow's do, and start their receive buffers as kvflow's lanes do: a low-water mark
of 4 MiB, set and then taken back, grows the buffer and leaves autotuning on. The benchmark does neither for
the peers' sockets.
"""

import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from benchmarks.compiled import compiled
from benchmarks.conditions import CONDITIONS
from benchmarks.results import Cases
from benchmarks.rounds import repeat
from benchmarks.rows import Row
from benchmarks.sizes import Sizes, sweep_rounds
from kvflow._util.cores import usable_cores
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.sizes import Geometry, size_label
from kvflow.cli.harness.timing import Timing, rate
from kvflow.engine.settings import _workers

# In the order of throughput.c, each with the path that it stands for.
METHODS = {
    "memcpy": "shared",
    "non-temporal": "shared",
    "vm_readv": "local",
    "vm_writev": "local",
    "tcp writev": "tcp",
    "tcp zerocopy": "tcp",
    "tcp vmsplice": "tcp",
    "aes-gcm direct": "tls",
    "aes-gcm streamed": "tls",
}
# As many as an engine has here.
_THREADS = _workers(usable_cores())
_LANES = min(_THREADS, 16)  # As backends/tcp/backend.cpp does.
# A method, its threads, and whether they are pinned. `sweep` and the conditions try only the first lot.
_LIKELY_WAYS = (
    *((method, _THREADS, True) for method in ("memcpy", "non-temporal", "vm_readv", "vm_writev")),
    ("tcp vmsplice", _LANES, True),
    ("tcp vmsplice", _LANES, False),
    ("tcp writev", _LANES, False),
    *((f"aes-gcm {how}", _LANES, pinned) for how in ("direct", "streamed") for pinned in (True, False)),
)
_OTHER_WAYS = (
    *((method, _THREADS, False) for method in ("non-temporal", "vm_readv", "vm_writev")),
    ("tcp vmsplice", 1, False),
    ("tcp writev", _LANES, True),
    ("tcp zerocopy", _LANES, True),
)


def path_of(case: str) -> str | None:
    return next((path for method, path in METHODS.items() if method in case), None)


class Programs(ExitStack):
    """Keeps throughput.c, with its pools and connections, from one workload to the next."""

    def __init__(self, row: Row) -> None:
        super().__init__()
        self._row = row
        self._child: subprocess.Popen[str] | None = None
        self._network: list[str] | None = None

    def close(self) -> None:
        super().close()
        self._child = self._network = None

    def network(self) -> list[str]:
        """The programs' last arguments, which place their two ends."""
        if self._network is None:
            stage = self.enter_context(CONDITIONS[self._row.condition]())
            self._options = self._row.options | stage.options
            self._network = [self._options["host"], *stage.namespaces] if stage.namespaces else []
        return self._network

    def rates(self, geometry: Geometry, sizes: Sizes, rounds: int, *, every_way: bool) -> Cases:
        self._start(max(each.pool_nbytes for each in (sizes.paged, sizes.small, *sizes.sweep)))
        for method, threads, pinned in self._ways(every_way and not self._row.condition):
            case = f"{method} x{threads}{' pinned' if pinned else ''}"
            figures = rate(repeat(rounds, partial(self._round, geometry, method, threads, pinned)))
            yield case, {**figures, "link": self._options["link"]} if self.network() else figures

    def _ways(self, every_way: bool) -> Iterator[tuple[str, int, bool]]:
        for way in dict.fromkeys((*_LIKELY_WAYS, *_OTHER_WAYS) if every_way else _LIKELY_WAYS):
            if METHODS[way[0]] in ("tcp", "tls") or not self.network():
                yield way

    def _start(self, pool_nbytes: int) -> None:
        if self._child is None:
            network, huge = self.network(), int(self._options.get("thp") != "0")
            command = [
                _program("throughput.c", "-lcrypto"),
                str(pool_nbytes),
                str(huge),
                str(_LANES),
                *network,
            ]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            self.enter_context(suppress(BrokenPipeError))
            self.enter_context(self._child)

    def _round(self, geometry: Geometry, method: str, threads: int, pinned: bool) -> Timing:
        assert self._child and self._child.stdin and self._child.stdout
        way = list(METHODS).index(method), threads, int(pinned)
        work = geometry.blocks, geometry.moved, len(geometry.block_nbytes), *geometry.block_nbytes
        with suppress(BrokenPipeError):
            print(*way, *work, file=self._child.stdin, flush=True)
        if not (line := self._child.stdout.readline()):
            raise MeasurementError(f"the C program failed at {method}")
        seconds, cpu_seconds = map(float, line.split())
        return Timing(geometry.moved_nbytes, seconds, cpu_seconds, [])


def _paged(programs: Programs, sizes: Sizes) -> Cases:
    return programs.rates(sizes.paged, sizes, sizes.rounds, every_way=True)


def _small(programs: Programs, sizes: Sizes) -> Cases:
    return programs.rates(sizes.small, sizes, sizes.rounds, every_way=True)


def _sweep(programs: Programs, sizes: Sizes) -> Cases:
    for geometry in sizes.sweep:
        for case, figures in programs.rates(geometry, sizes, sweep_rounds(sizes), every_way=False):
            yield (
                f"{size_label(geometry.block_nbytes[0])} {case}",
                {**figures, "block_nbytes": geometry.block_nbytes[0]},
            )


def _latency(programs: Programs, _: Sizes) -> Cases:
    try:
        output = subprocess.check_output([_program("latency.c"), *programs.network()])
    except subprocess.CalledProcessError as error:
        raise MeasurementError(str(error)) from error
    for figures in map(json.loads, output.splitlines()):
        yield figures.pop("case"), figures


def _program(source: str, *libraries: str) -> str:
    return compiled(Path(__file__).with_name(source), *libraries)


WORKLOADS: dict[str, Callable[[Programs, Sizes], Cases]] = {
    "paged": _paged,
    "small": _small,
    "latency": _latency,
    "sweep": _sweep,
}
