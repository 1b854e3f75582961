"""Two workers, and rounds of checked transfers between them."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from benchmarks.method.sizes import Shape
from benchmarks.method.timing import Timing
from benchmarks.process import Process
from benchmarks.rows import Row

OPS = ("pull", "push")


class Pair:
    """An initiator, which makes the calls, and a target. Each has a pool of the same shape."""

    def __init__(self, row: Row, shape: Shape, initiator: Process, target: Process) -> None:
        self.shape, self.initiator, self.target = shape, initiator, target
        self.rng = random.Random(0)  # every row moves the same blocks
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

    def pick(self) -> list[int]:
        return self.rng.sample(range(self.shape.blocks), self.shape.moved)

    def round(
        self,
        op: str,
        *,
        block_by_block: bool = False,
        style: str | None = None,
        watch: AbstractContextManager[object] | None = None,
    ) -> Timing:
        """Fill random blocks afresh, move them under the clock, then check every byte.

        With a `style`, all requests are in flight at once. `watch` is entered around the move alone.
        """
        local, remote, seed = self.pick(), self.pick(), self.rng.getrandbits(63)
        ends = [(self.initiator, local), (self.target, remote)]
        (source, source_blocks), (sink, sink_blocks) = ends if op == "push" else ends[::-1]
        if block_by_block:
            requests = [([ours], [theirs]) for ours, theirs in zip(local, remote, strict=True)]
        else:
            requests = [(local, remote)]

        source.call("fill", source_blocks, seed)
        with watch or nullcontext():
            self.target.send("serve", op, requests)
            timing: Timing = (
                self.initiator.call("all_at_once", op, requests, style)
                if style
                else self.initiator.call("one_by_one", op, requests)
            )
            self.target.reply()
        sink.call("verify", sink_blocks, seed)
        return timing

    def rounds(
        self, count: int, op: str, *, block_by_block: bool = False, style: str | None = None
    ) -> list[Timing]:
        """One round to warm up, then the `count` that are returned."""
        return [self.round(op, block_by_block=block_by_block, style=style) for _ in range(count + 1)][1:]


@contextmanager
def allocated(row: Row, shape: Shape) -> Iterator[Pair]:
    """A pair that has its pools but has not started the library yet."""
    with Process(row) as initiator, Process(row) as target:
        yield Pair(row, shape, initiator, target)


@contextmanager
def linked(row: Row, shape: Shape) -> Iterator[Pair]:
    with allocated(row, shape) as pair:
        pair.connect()
        yield pair
