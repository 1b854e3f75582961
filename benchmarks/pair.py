"""A row's two drivers, under the row's condition.

The pair and its workers come from `kvflow/cli/harness/`, which kvflow's own commands use too. The peers
import it from the checkout, with none of kvflow's dependencies but NumPy, so only `harness/engine.py` may use
the rest of kvflow.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from benchmarks.conditions import CONDITIONS
from benchmarks.process import RowProcess
from benchmarks.rounds import repeat
from benchmarks.rows import Row
from kvflow.cli.harness.pair import ONE_BY_ONE, Command, Pair
from kvflow.cli.harness.sizes import Geometry
from kvflow.cli.harness.timing import Timing
from kvflow.cli.harness.worker import Request


class RowPair(Pair):
    initiator: RowProcess
    target: RowProcess

    def __init__(self, row: Row, geometry: Geometry, initiator: RowProcess, target: RowProcess) -> None:
        super().__init__(geometry, initiator, target)
        self._row, self.capacity = row, geometry.pool_nbytes
        self.both("extent")  # waits until both have their pools

    def connect(self) -> None:
        ours, theirs = self.both("open")
        our_pids, their_pids = self.both("add_pids")
        self.pids = our_pids + their_pids
        self.initiator.call("add_pids", their_pids)
        self.initiator.send("connect", theirs)
        self.target.send("connect", ours)
        self.initiator.reply()
        self.target.reply()

    def reshape(self, geometry: Geometry) -> None:
        """Give the linked pools another geometry, which fits in their `capacity`."""
        if (geometry.block_nbytes, geometry.blocks) != (self.geometry.block_nbytes, self.geometry.blocks):
            self.both("reshape", geometry)
            self.initiator.call("look_up")
        self.geometry = geometry

    def round(
        self,
        op: str,
        command: Command = ONE_BY_ONE,
        *,
        block_by_block: bool = False,
        watch: AbstractContextManager[object] | None = None,
    ) -> Timing:
        """One checked round. `watch` is entered around the transfer alone."""
        with self.checked(op, block_by_block=block_by_block) as requests, watch or nullcontext():
            timing = self.timed(op, requests, command)
        self.finish_check()
        return timing

    def repeat(self, count: int, one_round: Callable[[], Timing]) -> list[Timing]:
        return repeat(count, one_round)

    def timed(self, op: str, requests: list[Request], command: Command = ONE_BY_ONE) -> Timing:
        if self._row.is_store:
            return super().timed(op, requests, command)
        self.target.send("serve", op, requests)
        timing = super().timed(op, requests, command)
        self.target.reply()
        return timing


@contextmanager
def allocated(row: Row, geometry: Geometry) -> Iterator[RowPair]:
    """A pair that has its pools, but has not started the library yet."""
    with CONDITIONS[row.condition]() as stage:
        row, (near, far) = row.with_options(**stage.options), stage.wrappers
        with (
            RowProcess(row, "Driver", "initiator", geometry, row.options, wrapper=near) as initiator,
            RowProcess(row, "Driver", "target", geometry, row.options, wrapper=far) as target,
        ):
            yield RowPair(row, geometry, initiator, target)


@contextmanager
def linked(row: Row, geometry: Geometry) -> Iterator[RowPair]:
    with allocated(row, geometry) as pair:
        pair.connect()
        yield pair


class Pairs(ExitStack):
    """Keeps a row's linked pair from one workload to the next, for as long as the next pool fits."""

    def __init__(self, row: Row) -> None:
        super().__init__()
        self._row = row
        self._pair: RowPair | None = None

    def close(self) -> None:
        self._pair = None
        super().close()

    def of(self, geometry: Geometry) -> RowPair:
        if self._pair and geometry.pool_nbytes <= self._pair.capacity:
            self._pair.reshape(geometry)
        else:
            self.close()
            self._pair = self.enter_context(linked(self._row, geometry))
        return self._pair
