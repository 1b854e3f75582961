"""The owner of a test's engines, processes and relays."""

import asyncio
import contextlib
import os
import socket

import kvflow
from kvflow.control.address import Address

from . import standin
from .child import Child
from .leaks import Audit
from .pool import FAR, NEAR, moved
from .ports import holding_a_port
from .relay import Relay
from .side import Side


class Lab:
    """Makes what a test needs. On exit it closes all of it, and fails if any process leaked."""

    def __init__(self, transport, memory, block_nbytes, *, encrypted, audit):
        self.transport = transport
        near, _, far = memory.partition("/")
        self._near_memory, self._far_memory = near, far or near
        self.block_nbytes = block_nbytes
        self._encryption = {"encrypt": "always"} if encrypted else {}
        self._should_audit = audit
        self._owned = []
        self._ports = contextlib.ExitStack()
        self._excused = []

    async def __aenter__(self):
        # libuv opens a spare descriptor with its first stream, and keeps it.
        ours, theirs = socket.socketpair()
        with theirs:
            _, writer = await asyncio.open_connection(sock=ours)
            writer.close()
            await writer.wait_closed()
        standin.reset()
        self._audit = Audit()
        return self

    async def __aexit__(self, *error):
        findings = []
        standin.reset()
        while self._owned:
            try:
                findings += await self._owned.pop().close() or []
            except Exception as failure:
                findings.append(f"closing raised {failure!r}")
        self._ports.close()
        if self._should_audit():
            findings += await self._audit.findings()
            findings = [found for found in findings if not any(rule in found for rule in self._excused)]
            assert not findings, "left behind:\n" + "\n".join(findings)

    def excuse(self, rule):
        """Let any of this test's processes break one of a vendor's rules."""
        self._excused.append(f"device rule: {rule}")

    def options(self, **options):
        """Engine arguments: loopback, any port and this test's transport, unless overridden."""
        return (
            {"listen": "127.0.0.1:0", "transports": self.transport and [self.transport]}
            | self._encryption
            | options
        )

    async def near(self, name="near", *, seed=NEAR, **options):
        """Start an engine in the test's own process."""
        side = self._own(Side(seed, self._shape(seed)))
        await side.start(name, **self.options(**self._cable_end("rxe0") | options))
        return side

    async def far(self, name="far", *, seed=FAR, **options):
        """Start an engine in a new process."""
        child = await self.process(seed=seed)
        await child.start(name, **self.options(**self._cable_end("rxe1") | options))
        return child

    async def process(self, *, seed=FAR, prepare=None):
        """Start a process with no engine yet, to confine or measure it first.

        `prepare()` runs there before anything else, and what it opens is not a leak.
        """
        child = Child()
        await child.launch(seed, self._shape(seed), prepare)
        return self._own(child)

    async def relay(self, target):
        relay = Relay(target)
        await relay.start()
        return self._own(relay)

    async def pair(self, *, relayed=False, options=None, **shape):
        """Link a near engine to a far one. Each has a writable cache "kv" of that shape."""
        far = await self.far(**options or {})
        near = await self.near(**options or {})
        registered = far.add_cache(**shape)
        near.add_cache(**shape)
        await registered
        pair = self._own(Pair(near, far, await self.relay(far.address) if relayed else None, shape))
        await pair.link()
        return pair

    def silent_address(self, host="127.0.0.1"):
        """An address that refuses connections until the test listens there. No other test is given it."""
        return str(Address(host, self._ports.enter_context(holding_a_port(host))))

    def _cable_end(self, device):
        """In the guest, put the two sides on two devices, so that faults on the cable come between them."""
        in_guest = self.transport == "rdma" and "RDMA_VM" in os.environ
        return {"rdma": kvflow.RdmaOptions(devices=[device])} if in_guest else {}

    def _own(self, thing):
        self._owned.append(thing)
        return thing

    def _shape(self, seed):
        memory = self._near_memory if seed == NEAR else self._far_memory
        return {"memory": memory, "block_nbytes": self.block_nbytes}


class Pair:
    """Two linked engines. `engine`, `cache`, `pool`, `peer` and `remote` are as the near one sees them."""

    def __init__(self, near, far, relay, shape):
        self.near, self.far, self.relay, self.shape = near, far, relay, shape
        self.engine, self.cache, self.pool = near.engine, near.cache, near.pool

    async def link(self):
        self.peer = await self.engine.link((self.relay or self.far).address)
        self.remote = await self.peer.cache("kv")

    async def offer(self, blocks, name="job", **options):
        """Have the far side offer blocks, and give the ticket."""
        return await self.far.run(Side.issue, "offer", blocks, name, options)

    async def reserve(self, blocks, name="job", **options):
        return await self.far.run(Side.issue, "reserve", blocks, name, options)

    def ending(self, name="job"):
        """The outcome of what the far side issued, once it has one."""
        return self.far.run(Side.ending, name)

    def fetch(self, tickets, blocks, **options):
        return self.engine.fetch(tickets, self.cache.select(blocks), **options)

    def deliver(self, blocks, tickets, layers=None, **options):
        return self.engine.deliver(self.cache.select(blocks, layers=layers), tickets, **options)

    def pull(self, src_blocks, dst_blocks, **options):
        return self.engine.pull_blocks(self.remote, self.cache, src_blocks, dst_blocks, **options)

    def push(self, src_blocks, dst_blocks, **options):
        return self.engine.push_blocks(self.cache, self.remote, src_blocks, dst_blocks, **options)

    def move(self, way, src_blocks, dst_blocks, **options):
        return {"pull": self.pull, "push": self.push}[way](src_blocks, dst_blocks, **options)

    async def assert_moved(self, way, src_blocks, dst_blocks):
        """Exactly these blocks have changed, on either side."""
        pulled = moved(FAR, src_blocks, dst_blocks) if way == "pull" else {}
        pushed = moved(NEAR, src_blocks, dst_blocks) if way == "push" else {}
        assert self.pool.received() == pulled
        assert await self.far.received() == pushed

    async def assert_unharmed(self):
        """No byte has moved on either side, and the link still carries a pull and a push."""
        await self.pull([0], [1])
        await self.push([2], [3])
        assert self.pool.received() == moved(FAR, [0], [1])
        assert await self.far.received() == moved(NEAR, [2], [3])

    async def close(self):
        vars(self).clear()
