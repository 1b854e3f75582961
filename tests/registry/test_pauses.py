"""Members whose loop is blocked, or whose GIL is held."""

import asyncio
import contextlib
import ctypes
import fcntl
import os
import random
import socket
import time

import pytest
from registry.members import watching
from registry.servers import EtcdServer, TcpServer, make_certificates
from support import eventually
from support.leaks import descriptors

from kvflow.control.trust import Trust
from kvflow.registry import Registry, membership_of, renewer

# The shortest that are safe on a busy host. etcd rounds up to whole seconds.
LEASES = {"tcp": 0.5, "etcd": 1, "etcds": 1}


@pytest.fixture
async def url(lab, kind, tmp_path):
    if kind == "etcds":
        files = make_certificates(tmp_path)
        async with EtcdServer(tmp_path, certificates=files) as server:
            await server.require_user("worker", "password")
            identity = f"ca={files}/ca.pem&cert={files}/client.pem&key={files}/client.key"
            yield f"etcds://worker:password@{server.address}?{identity}"
    else:
        async with {"tcp": TcpServer, "etcd": EtcdServer}[kind](tmp_path) as server:
            yield server.url


async def enter(side, url, lease):
    side.engine = membership_of(url, Trust(), lease)  # A side closes its `engine`.
    side.seen = await watching(side.engine)
    await side.engine.publish("nodes/paused", 1)
    side.returns = []
    side.engine.on_contact.add(lambda: side.returns.append(None))


@contextlib.asynccontextmanager
async def paused(child, folder, turns=0):
    """Hold the child's GIL, from so many turns of its loop into a request."""
    lock, marker = folder / "lock", folder / "paused"

    async def pause(side):
        request = asyncio.create_task(side.engine.publish("other", turns))
        for _ in range(turns):
            await asyncio.sleep(0)
        with lock.open() as file:
            marker.touch()
            ctypes.PyDLL(None).flock(file.fileno(), fcntl.LOCK_EX)
        await request

    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        pausing = child.run(pause)
        await eventually(marker.exists)
        yield
    await pausing


@pytest.mark.parametrize("kind", LEASES)
async def test_a_paused_member_stays_listed_and_keeps_its_session(lab, kind, url, join, tmp_path):
    child, other = await lab.process(), join(url, lease=10)
    await child.run(enter, url, LEASES[kind])
    seen = await watching(other)
    async with paused(child, tmp_path, turns=2):
        await other.publish("nodes/meanwhile", 2)
        assert await seen.stays(4 * LEASES[kind])
    await child.run(lambda side: side.seen.becomes({"paused": 1, "meanwhile": 2}))
    assert await seen.stays(LEASES[kind])
    assert seen.views == [{"paused": 1}, {"paused": 1, "meanwhile": 2}]
    assert await child.run(lambda side: side.returns) == []


@pytest.mark.parametrize("kind", ["tcp", "etcd"])
async def test_a_member_whose_loop_never_runs_goes_in_the_end_and_can_come_back(
    lab, kind, url, join, tmp_path
):
    child = await lab.process()
    await child.run(lambda _: setattr(renewer, "_LEASES_AHEAD", 1))
    await child.run(enter, url, LEASES[kind])
    seen = await watching(join(url, lease=10))
    assert await seen.stays(3 * LEASES[kind])
    async with paused(child, tmp_path):
        await seen.becomes({})
    await seen.becomes({"paused": 1})
    assert await child.run(lambda side: side.returns)


async def test_a_registry_on_the_blocked_loop_keeps_its_members_there(join):
    async with Registry() as registry:
        member, returns = join(registry.url, lease=LEASES["tcp"]), []
        await member.publish("nodes/a", 1)
        member.on_contact.add(lambda: returns.append(None))
        time.sleep(2 * LEASES["tcp"])
        await member.publish("nodes/a", 2)
        assert returns == []


async def test_messages_stay_whole_between_beats_when_the_socket_is_full(lab):
    ours, theirs = socket.socketpair()
    with (
        ours,
        theirs,
        contextlib.closing(
            renewer.Renewer(ours.fileno(), 0.003, lambda: b"\n", discard_replies=False)
        ) as writer,
    ):
        messages = [random.Random(seed).randbytes(1 << 18).hex().encode() for seed in range(3)]
        for message in messages:
            writer.send(message + b"\n")
        reader, stream = await asyncio.open_connection(sock=theirs.dup(), limit=1 << 20)
        with contextlib.closing(stream):
            lines = []
            while len(lines) < len(messages):
                lines += (await reader.readline()).split()
            assert lines == messages
            assert await reader.readline() == b"\n"


async def test_a_forked_child_neither_holds_the_connection_nor_ends_the_beats(lab):
    async def fork(_):
        ours, theirs = socket.socketpair()
        name = f"socket:[{os.fstat(ours.fileno()).st_ino}]"
        with ours:
            writer = renewer.Renewer(ours.fileno(), 0.03, lambda: b".", discard_replies=True)
        with theirs, contextlib.closing(writer):
            if not (pid := os.fork()):
                held = name in descriptors()
                writer.close()
                os._exit(held)
            status = os.waitpid(pid, 0)[1]
            theirs.recv(4096)
            return status, theirs.recv(1)

    assert await (await lab.process()).run(fork) == (0, b".")
