"""Two workers, and rounds of checked transfers between them."""

import random
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kvflow.cli.harness.process import Process
from kvflow.cli.harness.sizes import Geometry
from kvflow.cli.harness.timing import Timing
from kvflow.cli.harness.worker import Request
from kvflow.errors import KVFlowError

OPS = "pull", "push"
# A worker's method, and its arguments after the op and the requests.
Command = tuple[str, *tuple[object, ...]]
ONE_BY_ONE: Command = ("one_by_one",)


class Pair:
    """An initiator, which makes the calls, and a target. Their pools have the same geometry."""

    def __init__(self, geometry: Geometry, initiator: Process, target: Process) -> None:
        self.geometry, self.initiator, self.target = geometry, initiator, target
        self.rng = random.Random(0)  # never seeded again, so an earlier round's bytes fail a later check
        self._picker = random.Random(0)
        self._checking: Process | None = None

    def both(self, command: str, *args: object) -> list[Any]:
        self.target.send(command, *args)
        try:
            ours = self.initiator.call(command, *args)
        except KVFlowError:
            self.target.reply()  # or it would be taken for the next command's
            raise
        return [ours, self.target.reply()]

    def pick(self) -> list[int]:
        return self._picker.sample(range(self.geometry.blocks), self.geometry.moved)

    def rounds(
        self, count: int, op: str, command: Command = ONE_BY_ONE, *, block_by_block: bool = False
    ) -> list[Timing]:
        def one_round() -> Timing:
            with self.checked(op, block_by_block=block_by_block) as requests:
                return self.timed(op, requests, command)

        self._picker.seed(op)  # so that every library moves the same blocks
        timings = self.repeat(count, one_round)
        self.finish_check()
        return timings

    def repeat(self, count: int, one_round: Callable[[], Timing]) -> list[Timing]:
        """One round to warm up, then `count` that are returned."""
        return [one_round() for _ in range(count + 1)][1:]

    def timed(self, op: str, requests: list[Request], command: Command = ONE_BY_ONE) -> Timing:
        timing: Timing = self.initiator.call(command[0], op, requests, *command[1:])
        return timing

    @contextmanager
    def checked(self, op: str, *, block_by_block: bool = False) -> Iterator[list[Request]]:
        """Fill random blocks with a new pattern, give the requests that move them, then check every byte.

        The check runs while the next round is filled. Call `finish_check` after the last.
        """
        local, remote, seed = self.pick(), self.pick(), self.rng.getrandbits(63)
        ends = [(self.initiator, local), (self.target, remote)]
        (source, source_blocks), (sink, sink_blocks) = ends if op == "push" else ends[::-1]
        source.send("fill", source_blocks, seed)
        self.finish_check()
        source.reply()
        if block_by_block:
            yield [([ours], [theirs]) for ours, theirs in zip(local, remote, strict=True)]
        else:
            yield [(local, remote)]
        sink.send("verify", sink_blocks, seed)
        self._checking = sink

    def finish_check(self) -> None:
        if sink := self._checking:
            self._checking = None
            sink.reply()


def free_port(host: str = "127.0.0.1") -> int:
    """For a server that cannot report the port that it was given."""
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return int(probe.getsockname()[1])
