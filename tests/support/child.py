"""A real process that runs the functions a test sends it."""

import asyncio
import faulthandler
import functools
import gc
import inspect
import itertools
import multiprocessing
import os
import signal
import socket
import traceback
from pathlib import Path

import uvloop

from . import channel, standin
from .leaks import Audit
from .side import Side
from .waiting import WAIT_TIMEOUT, eventually

LOOPS = {"asyncio": asyncio.SelectorEventLoop, "uvloop": uvloop.new_event_loop}

# Children are forked from a server that has done the slow imports and never started an engine.
_context = multiprocessing.get_context("forkserver")


def _open_signal_pipe():
    """libuv opens it with a process's first loop and keeps it, which is no leak of a test's."""
    uvloop.new_event_loop().close()


@functools.cache
def warm_up():
    """Open what lasts as long as the process, so that it is not counted against the first test."""
    _open_signal_pipe()
    _context.set_forkserver_preload(["kvflow.blocking", "numpy.random", "pytest", "uvloop"])
    process = _context.Process(target=int)
    process.start()
    process.join()
    process.close()
    gc.freeze()  # keeps the leak check's collections short


def _main(connection, loop_name, seed, shape, prepare):
    faulthandler.enable()
    _open_signal_pipe()
    if prepare:
        prepare()
    gc.freeze()
    with asyncio.Runner(loop_factory=LOOPS[loop_name]) as runner:
        runner.run(_serve(connection, Side(seed, shape)))


async def _serve(connection, side):
    reader, writer = await asyncio.open_connection(sock=connection)
    audit = Audit()
    calls = set()

    async def answer(number, function, args, kwargs):
        try:
            result = function(side, *args, **kwargs)
            reply = channel.encode((number, await result if inspect.isawaitable(result) else result, None))
        except BaseException as error:
            error.add_note(f"In the child process:\n{traceback.format_exc()}")
            reply = channel.encode((number, None, error))
        writer.write(reply)

    while call := await channel.receive(reader):
        calls.add(task := asyncio.create_task(answer(*call)))
        task.add_done_callback(calls.discard)

    standin.reset()
    await side.close()
    for task in calls:
        task.cancel()
    await asyncio.gather(*calls, return_exceptions=True)
    writer.write(channel.encode(("findings", await audit.findings(), None)))
    writer.close()
    await writer.wait_closed()


class ChildGoneError(Exception):
    """The child ended without answering."""


class Child:
    """The test's handle on a process that holds a `Side`. Make one with `Lab.far` or `Lab.process`."""

    address = None

    async def launch(self, seed, shape, prepare):
        ours, theirs = socket.socketpair()
        loop_name = "uvloop" if isinstance(asyncio.get_running_loop(), uvloop.Loop) else "asyncio"
        self._process = _context.Process(target=_main, args=(theirs, loop_name, seed, shape, prepare))
        with theirs:
            self._process.start()
        self.pid = self._process.pid
        self._killed = False
        self._numbers = itertools.count()
        self._replies = {}
        reader, self._writer = await asyncio.open_connection(sock=ours)
        self._listener = asyncio.create_task(self._listen(reader))

    def run(self, function, *args, **kwargs):
        """Start `function(side, *args, **kwargs)` in the child, and return a future of its result.

        The function may be async, a lambda or a closure; what it captures is copied. Calls start in
        order and may overlap. An exception is raised again here.
        """
        number = next(self._numbers)
        self._writer.write(channel.encode((number, function, args, kwargs)))
        return self._expect(number)

    def do(self, function, *args, **kwargs):
        """As `run`, for a result that cannot leave the child, such as a peer or a cache."""

        async def discard(side):
            if inspect.isawaitable(result := function(side, *args, **kwargs)):
                await result

        return self.run(discard)

    async def start(self, name, **options):
        await self.run(Side.start, name, **options)
        self.address = await self.run(lambda side: side.engine.address)

    def add_cache(self, name="kv", **options):
        return self.do(Side.add_cache, name, **options)

    def received(self, name="kv"):
        return self.run(Side.received, name)

    def connect(self, address, name="kv"):
        return self.run(Side.connect, address, name)

    async def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)
        await self.frozen()

    async def freeze_when_touched(self):
        """Have the child stop itself as the first bytes land in its pool; `frozen` waits for that."""

        async def watch(side):
            await eventually(side.pool.touched, every=0)
            os.kill(os.getpid(), signal.SIGSTOP)

        def arm(side):
            side.watcher = asyncio.create_task(watch(side))

        await self.run(arm)

    async def frozen(self):
        """Wait until every thread has stopped: the signal reaches them one by one."""

        def stopped():
            states = Path(f"/proc/{self.pid}/task").glob("*/stat")
            return all(state.read_text().rpartition(") ")[2][0] == "T" for state in states)

        await eventually(stopped)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    async def kill(self):
        self._killed = True
        self._process.kill()
        await eventually(lambda: self._process.exitcode is not None)

    async def close(self):
        """End the child, and list what it leaked, or how it died if the test did not kill it."""
        findings = []
        try:
            if self._process.is_alive():
                self.thaw()
                self._writer.write(channel.encode(None))
                findings = await asyncio.wait_for(self._expect("findings"), WAIT_TIMEOUT)
        except (ChildGoneError, TimeoutError) as error:
            findings = [f"did not close: {error!r}"]
            self._process.kill()
        self._process.join(WAIT_TIMEOUT)
        if self._process.exitcode != 0 and not self._killed:
            findings.append(f"exit code {self._process.exitcode}")
            await self.kill()
        self._process.close()
        self._writer.transport.abort()
        await self._listener
        return [f"child {self.pid}: {finding}" for finding in findings]

    def _expect(self, number):
        future = self._replies[number] = asyncio.get_running_loop().create_future()
        if self._listener.done():
            self._abandon()
        return future

    async def _listen(self, reader):
        try:
            while await self._take_reply(reader):
                pass
        finally:
            self._abandon()

    async def _take_reply(self, reader):
        if reply := await channel.receive(reader):
            number, result, error = reply
            future = self._replies.pop(number)
            if not future.cancelled():
                future.set_exception(error) if error else future.set_result(result)
        return reply is not None

    def _abandon(self):
        while self._replies:
            _, future = self._replies.popitem()
            if self._killed:
                future.cancel()
            elif not future.cancelled():
                future.set_exception(ChildGoneError(f"process {self.pid} ended without answering"))
