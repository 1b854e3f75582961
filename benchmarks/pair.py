"""Two workers, and rounds of checked transfers between them."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from benchmarks.conditions import CONDITIONS
from benchmarks.method.sizes import Shape
from benchmarks.method.timing import Timing
from benchmarks.process import Process
from benchmarks.rounds import repeat
from benchmarks.rows import Row

OPS = ("pull", "push")
Call = tuple[str, *tuple[object, ...]]  # a worker's command, and what it takes after the op and the requests
ONE_BY_ONE: Call = ("one_by_one",)


class Pair:
    """An initiator, which makes the calls, and a target. Each has a pool of the same shape."""

    def __init__(self, row: Row, shape: Shape, initiator: Process, target: Process) -> None:
        self.shape, self.initiator, self.target = shape, initiator, target
        self.room = shape.pool_nbytes
        self.rng = random.Random(0)  # never seeded again, or stale bytes could pass for a round's
        self._picker = random.Random(0)
        self._checking: Process | None = None
        self.pids: list[int] = []
        self.both("allocate", shape, row.options)

    def both(self, command: str, *args: object) -> list[Any]:
        self.initiator.send(command, *args)
        self.target.send(command, *args)
        return [self.initiator.reply(), self.target.reply()]

    def connect(self) -> None:
        self.initiator.send("open", "initiator")
        self.target.send("open", "target")
        (ours, our_pids), (theirs, their_pids) = self.initiator.reply(), self.target.reply()
        self.pids = our_pids + their_pids
        self.initiator.send("connect", theirs, self.pids)
        self.target.send("connect", ours, self.pids)
        self.initiator.reply()
        self.target.reply()

    def recut(self, shape: Shape) -> None:
        """Give the linked pools another shape, which fits in their `room`."""
        if (shape.block_nbytes, shape.blocks) != (self.shape.block_nbytes, self.shape.blocks):
            self.both("recut", shape)
            self.initiator.call("look_up")
        self.shape = shape

    def pick(self) -> list[int]:
        return self._picker.sample(range(self.shape.blocks), self.shape.moved)

    def round(
        self,
        op: str,
        call: Call = ONE_BY_ONE,
        *,
        block_by_block: bool = False,
        watch: AbstractContextManager[object] | None = None,
    ) -> Timing:
        """Fill random blocks afresh, move them under the clock, then check every byte.

        `watch` is entered around the move alone.
        """
        timing = self._move(op, call, block_by_block, watch)
        self._finish_check()
        return timing

    def rounds(
        self, count: int, op: str, call: Call = ONE_BY_ONE, *, block_by_block: bool = False
    ) -> list[Timing]:
        """Rounds as `repeat` counts them. Each is checked while the other process fills for the next."""
        self._picker.seed(op)  # every row moves the same blocks, however many rounds it has had
        timings = repeat(count, partial(self._move, op, call, block_by_block, None))
        self._finish_check()
        return timings

    def _move(
        self, op: str, call: Call, block_by_block: bool, watch: AbstractContextManager[object] | None
    ) -> Timing:
        local, remote, seed = self.pick(), self.pick(), self.rng.getrandbits(63)
        ends = [(self.initiator, local), (self.target, remote)]
        (source, source_blocks), (sink, sink_blocks) = ends if op == "push" else ends[::-1]
        if block_by_block:
            requests = [([ours], [theirs]) for ours, theirs in zip(local, remote, strict=True)]
        else:
            requests = [(local, remote)]

        source.send("fill", source_blocks, seed)
        self._finish_check()
        source.reply()
        with watch or nullcontext():
            self.target.send("serve", op, requests)
            timing: Timing = self.initiator.call(call[0], op, requests, *call[1:])
            self.target.reply()
        sink.send("verify", sink_blocks, seed)
        self._checking = sink
        return timing

    def _finish_check(self) -> None:
        if sink := self._checking:
            self._checking = None
            sink.reply()


@contextmanager
def allocated(row: Row, shape: Shape) -> Iterator[Pair]:
    """A pair, under the row's condition, that has its pools but has not started the library yet."""
    with CONDITIONS[row.condition]() as stage:
        row, (near, far) = row.with_options(**stage.options), stage.wrappers
        with Process(row, near) as initiator, Process(row, far) as target:
            yield Pair(row, shape, initiator, target)


@contextmanager
def linked(row: Row, shape: Shape) -> Iterator[Pair]:
    with allocated(row, shape) as pair:
        pair.connect()
        yield pair


class Pairs(ExitStack):
    """Keeps a row's linked pair from one workload to the next, for as long as the shapes fit in its pools."""

    def __init__(self, row: Row) -> None:
        super().__init__()
        self._row = row
        self._pair: Pair | None = None

    def close(self) -> None:
        self._pair = None
        super().close()

    def of(self, shape: Shape) -> Pair:
        if self._pair and shape.pool_nbytes <= self._pair.room:
            self._pair.recut(shape)
        else:
            self.close()
            self._pair = self.enter_context(linked(self._row, shape))
        return self._pair
