"""Starting the leader's followers, and replacing one that dies."""

import asyncio
import contextlib
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import NamedTuple

from ..._util.log import log
from ..._util.tasks import Tasks
from ...errors import KVFlowError
from ..failures import Failure
from .channel import Channel
from .shared import new_file
from .team import LEADER, Team

MAX_PROCESSES = 256

_RESTART_DELAY = 1.0
# A follower that has lost its leader releases the blocks of its requests, which may take some seconds.
_EXIT_TIMEOUT = 15.0
# One that answers nothing for so many seconds is killed. They are counted, as the leader may stall too.
_SECONDS_TO_STUCK = 10

# A terminal or a service manager may signal every process, but it is for the leader to drain them all.
_FOLLOWER = """
import pickle, signal, sys
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, signal.SIG_IGN)
import uvloop
main, seat = pickle.load(sys.stdin.buffer)
uvloop.run(main(seat))
"""


class Seat(NamedTuple):
    """What a follower is given. The last three are descriptors."""

    size: int
    number: int
    memory: int
    channel: int
    listeners: list[int]


class Supervisor(Team):
    """Each follower runs `main`, which must be picklable, and calls "serving" in the leader once it is."""

    def __init__(self, size: int, main: Callable[[Seat], Coroutine[None, None, None]]) -> None:
        self._memory = new_file(size)
        super().__init__(size, LEADER, self._memory)
        self._main = main
        self._serving = {index: asyncio.Event() for index in range(1, size)}
        self._started = asyncio.get_running_loop().create_future()
        self.procedures["serving"] = self._now_serving

    @contextlib.asynccontextmanager
    async def followers(self, listeners: list[list[socket.socket]]) -> AsyncIterator[None]:
        """The leader keeps their sockets too, so that connections wait for one that is being replaced."""
        tasks = Tasks("kvflow-proxy")
        try:
            for index in self._serving:
                tasks.start(self._keep_running(index, listeners[index]))
            await self._started
            yield
        finally:
            tasks.cancel()
            await tasks.wait()

    async def _now_serving(self, index: int) -> None:
        self._serving[index].set()
        if not self._started.done() and all(each.is_set() for each in self._serving.values()):
            self._started.set_result(None)

    async def _keep_running(self, index: int, listeners: list[socket.socket]) -> None:
        while True:
            try:
                ending = f"ended with status {await self._run(index, listeners)}"
            except OSError as error:
                ending = f"could not be started: {error.strerror}"
            self.shared.clear(index)
            if not self._started.done():
                return self._started.set_exception(KVFlowError(f"the proxy's process {index} {ending}"))
            log.error("the proxy's process %d %s; its requests are lost, and it is replaced", index, ending)
            await asyncio.sleep(_RESTART_DELAY)

    async def _run(self, index: int, listeners: list[socket.socket]) -> int:
        ours, theirs = socket.socketpair()
        with contextlib.closing(await Channel.open(ours)) as channel:
            with theirs:
                seat = Seat(self.size, index, self._memory, theirs.fileno(), [s.fileno() for s in listeners])
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-c", _FOLLOWER),
                    stdin=subprocess.PIPE,
                    pass_fds=[seat.memory, seat.channel, *seat.listeners],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                )
            self._serving[index].clear()
            watching = asyncio.create_task(_kill_if_stuck(process, channel, self._serving[index]))
            try:
                assert process.stdin
                process.stdin.write(pickle.dumps((self._main, seat)))
                process.stdin.close()
                self.channels[index] = channel
                await channel.serve(self.procedures)
            finally:
                watching.cancel()
                self.channels.pop(index, None)
                await _wait_or_kill(process)
        return await process.wait()


async def _kill_if_stuck(
    process: asyncio.subprocess.Process, channel: Channel, serving: asyncio.Event
) -> None:
    await serving.wait()
    silent = 0
    with contextlib.suppress(Failure, ProcessLookupError):
        while silent < _SECONDS_TO_STUCK:
            try:
                await asyncio.wait_for(channel.call("ping"), 1)
            except TimeoutError:
                silent += 1
            else:
                silent = 0
                await asyncio.sleep(1)
        process.kill()


async def _wait_or_kill(process: asyncio.subprocess.Process) -> None:
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _EXIT_TIMEOUT)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
