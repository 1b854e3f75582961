"""A TCP forwarder that misbehaves on request."""

import asyncio
import contextlib
import itertools
import math
import time

from .waiting import WAIT_TIMEOUT

CHUNK_NBYTES = 64 * 1024


class Direction:
    """One way through a relay, over all its connections. `nbytes` counts what it has passed on."""

    def __init__(self):
        self.nbytes = 0
        self._allowance = math.inf
        self._only = None
        self._numbers = itertools.count()
        self._rate = None
        self._discarding = False
        self._recording = None
        self._edit = None
        self._resumed = asyncio.Event()
        self._holding = asyncio.Event()

    def pause(self, *, after=0, only=None):
        """Pass `after` more bytes, then hold the rest, and any close, until `resume`.

        `only` spares every connection but that one. A link's control connection is 0, and its lanes follow.
        """
        self._allowance, self._only = after, only
        self._resumed.clear()

    async def holding(self):
        """Wait until the pause has caught something."""
        await asyncio.wait_for(self._holding.wait(), WAIT_TIMEOUT)

    def slow(self, nbytes_per_second):
        """Limit the rate of each connection. They pass a chunk at a time, and neighbours take turns."""
        self._rate = nbytes_per_second

    def black_hole(self):
        """Drop everything, closes too, and leave the sockets open."""
        self._discarding = True

    def resume(self):
        """Undo `pause`, `slow` and `black_hole`."""
        self._allowance, self._rate, self._discarding = math.inf, None, False
        self._only = None
        self._holding.clear()
        self._resumed.set()

    def record(self):
        """Return a list that gains a bytearray for each later connection, with all that it carries."""
        self._recording = []
        return self._recording

    def edit(self, change):
        """Pass on `change(data, number)` in the place of each read. `number` is as for `pause`."""
        self._edit = change

    async def pump(self, reader, writer):
        copy, number = None, next(self._numbers)
        if self._recording is not None:
            self._recording.append(copy := bytearray())
        with contextlib.suppress(OSError):
            while data := await reader.read(CHUNK_NBYTES):
                if copy is not None:
                    copy += data
                if self._edit:
                    data = self._edit(data, number)
                if self._only not in (None, number):
                    writer.write(data)
                    continue
                while data and not self._discarding:
                    data = await self._pass_some(data, writer, number)
        await self._wait_for_allowance()
        if not self._discarding and not writer.is_closing():
            with contextlib.suppress(OSError):
                writer.write_eof()

    async def _pass_some(self, data, writer, number):
        await self._wait_for_allowance()
        if writer.is_closing():
            raise ConnectionResetError
        nbytes = min(len(data), self._allowance)
        self._allowance -= nbytes
        self.nbytes += nbytes
        writer.write(data[:nbytes])
        await writer.drain()
        if self._rate:
            period = CHUNK_NBYTES / self._rate
            await asyncio.sleep(period - (time.monotonic() + number * period / 2) % period)
        return data[nbytes:]

    async def _wait_for_allowance(self):
        while not self._allowance:
            self._holding.set()
            await self._resumed.wait()


class Relay:
    """Forwards every connection made to `address` on to `target`.

    `outbound` carries what the dialling side sends, and `inbound` what it receives.

    It cannot hold up a `local` link, whose frames go through shared memory: freeze the peer instead.
    """

    def __init__(self, target):
        self.target = target
        self.outbound = Direction()
        self.inbound = Direction()
        self._is_cut = False
        self._connections = set()

    async def start(self, host="127.0.0.1"):
        self._server = await asyncio.start_server(self._accept, host, 0)
        self.address = f"{host}:{self._server.sockets[0].getsockname()[1]}"

    def refuse(self):
        """Drop each new connection until `restore`."""
        self._is_cut = True

    async def cut(self):
        """Drop every connection, and each new one until `restore`."""
        self.refuse()
        await asyncio.sleep(0)  # a task cancelled before its first step would not close its socket
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def restore(self):
        self._is_cut = False
        self.outbound.resume()
        self.inbound.resume()

    async def close(self):
        self._server.close()
        await self.cut()
        return []

    def _accept(self, reader, writer):
        if self._is_cut:
            writer.transport.abort()
            return
        self._connections.add(task := asyncio.create_task(self._forward(reader, writer)))
        task.add_done_callback(self._connections.discard)

    async def _forward(self, near_reader, near_writer):
        host, _, port = self.target.rpartition(":")
        with contextlib.suppress(OSError), contextlib.ExitStack() as sockets:
            sockets.callback(near_writer.transport.abort)
            far_reader, far_writer = await asyncio.open_connection(host, int(port))
            sockets.callback(far_writer.transport.abort)
            async with asyncio.TaskGroup() as pumps:
                pumps.create_task(self.outbound.pump(near_reader, far_writer))
                pumps.create_task(self.inbound.pump(far_reader, near_writer))
