"""Ctrl-C, SIGTERM, a loop closed early and an exit with no close() neither hang nor crash."""

import asyncio
import contextlib
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest
from support import LOOPS, WAIT_TIMEOUT, any_transport, eventually, outcome, tcp_only
from support.fleet import join

import kvflow
import kvflow.blocking
from kvflow._native import Event
from kvflow.control.address import parse_address

LEAVER = Path(__file__).parents[1] / "support" / "leaver.py"
PIPE = asyncio.subprocess.PIPE

# The signal to send, and the exit status.
ENDINGS = {
    "ctrl-c": (signal.SIGINT, -signal.SIGINT),
    "sigterm": (signal.SIGTERM, -signal.SIGTERM),
    "sigterm-cancels": (signal.SIGTERM, 0),
    "sigterm-exits": (signal.SIGTERM, 3),
    "no-close": (None, 0),
    "loop-closed": (None, 0),
    "loop-closed-then-close": (None, 0),
}
NEED_A_LOOP = ("sigterm-cancels", "loop-closed", "loop-closed-then-close")


@contextlib.asynccontextmanager
async def running(*arguments):
    command = sys.executable, "-X", "faulthandler", *map(str, arguments)
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.send_signal(signal.SIGABRT)  # It shows where it is stuck.
            print((await process.communicate())[1].decode())


async def line_from(process):
    return (await asyncio.wait_for(process.stdout.readline(), 3 * WAIT_TIMEOUT)).decode().strip()


async def ended(process):
    _, errors = await asyncio.wait_for(process.communicate(), WAIT_TIMEOUT)
    return process.returncode, errors.decode()


async def join_groups(side, hosted, joined):
    side.groups = [kvflow.Group(hosted, rank=1, size=2), kvflow.Group(joined, rank=0, size=2)]
    await asyncio.gather(*(group.start() for group in side.groups))


async def notice_the_loss(side):
    await eventually(lambda: not side.engine.peers)
    for group in side.groups:
        await eventually_lost(group)
        await group.close()


async def eventually_lost(group):
    # The leaver's own barrier may complete the first.
    while not isinstance(await outcome(group.barrier(timeout=WAIT_TIMEOUT)), kvflow.PeerLostError):
        await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("transport", "frozen"),
    [
        ("tcp", True),
        pytest.param("local", False, marks=pytest.mark.heavy),
        pytest.param("local", True, marks=pytest.mark.heavy),
    ],
    ids=lambda value: {True: "frozen", False: "live"}.get(value),
)
@pytest.mark.parametrize(
    ("style", "ending"),
    [(style, ending) for style in LOOPS for ending in ENDINGS]
    + [("blocking", ending) for ending in ENDINGS if ending not in NEED_A_LOOP],
)
async def test_a_busy_program_ends_at_once_and_its_peer_notices(new_lab, transport, frozen, style, ending):
    async with new_lab as lab, kvflow.Registry() as registry:
        far = await lab.far(registry=registry.url, liveness=600)
        await far.add_cache(layers=1, block_nbytes=1 << 20)
        await far.run(join, "8MiB")
        groups = lab.silent_address(), lab.silent_address()
        joining = far.run(join_groups, *groups)
        async with running(LEAVER, style, ending, transport, registry.url, far.address, *groups) as leaver:
            assert await line_from(leaver) == "busy", await ended(leaver)
            await joining
            if frozen:
                await far.freeze()
            leaver.stdin.write(b"\n")
            assert await line_from(leaver) == "leaving", await ended(leaver)
            number, expected = ENDINGS[ending]
            if number:
                leaver.send_signal(number)
            status, errors = await ended(leaver)
        assert status == expected, errors
        if ending in ("sigterm-cancels", "no-close"):
            assert errors == ""
        far.thaw()
        await asyncio.wait_for(far.run(notice_the_loss), WAIT_TIMEOUT)
        await far.run(lambda side: side.store.close())


SERVERS = {
    "registry": lambda url: ["registry", "--listen", "127.0.0.1:0"],
    "store": lambda url: ["store", "--capacity", "8MiB", "--registry", url],
    "proxy": lambda url: ["proxy", "--port", "0", "--registry", url, "--log-level", "ERROR"],
}


@any_transport
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
@pytest.mark.parametrize("server", SERVERS)
async def test_a_server_ends_quietly_with_its_registry_and_its_clients_frozen(new_lab, server, number):
    async def host(side):
        side.registry = await kvflow.Registry().start()
        return side.registry.url

    async def use_store(side):
        await join(side, 0)
        assert await side.store.put("key", bytes(1 << 20)) == "stored"

    async with new_lab as lab:
        far = await lab.process()
        url = await far.run(host)
        async with running("-m", "kvflow", *SERVERS[server](url)) as process:
            where = (await line_from(process)).split()[-1]
            await far.start("far", **lab.options(registry=where if server == "registry" else url))
            if server == "store":
                await far.run(use_store)
            await far.freeze()
            with socket.create_connection(parse_address(where.removeprefix("http://"))):
                process.send_signal(number)
                result = await ended(process)
        assert result == (130 if number == signal.SIGINT and server != "proxy" else 0, "")
        far.thaw()
        await far.run(lambda side: side.registry.close())


@tcp_only
@pytest.mark.parametrize("new_loop", LOOPS.values(), ids=LOOPS)
def test_a_program_that_goes_on_after_ctrl_c_misses_no_other_event(new_loop, transport):
    def interrupt_once(*event):
        handlers[Event.MESSAGE] = deliver
        deliver(*event)
        raise KeyboardInterrupt

    engine = kvflow.Engine(listen="127.0.0.1:0", transports=[transport])
    with asyncio.Runner(loop_factory=new_loop) as runner, kvflow.blocking.Engine() as sender:
        runner.run(engine.start())
        linking = sender.submit(sender.link, engine.address)
        runner.run(eventually(linking.done))
        handlers = engine._context.operations.handlers
        deliver, handlers[Event.MESSAGE] = handlers[Event.MESSAGE], interrupt_once
        for number in range(3):
            sender.send(linking.result(), number)
        with pytest.raises(KeyboardInterrupt):
            runner.get_loop().run_forever()
        assert [runner.run(engine.receive(timeout=WAIT_TIMEOUT))[1] for _ in range(3)] == [0, 1, 2]
        runner.run(engine.close())


def test_ctrl_c_that_does_not_wake_a_blocked_caller_still_ends_its_call():
    """As when the kernel gives it to another thread, or it comes just before the caller sleeps."""
    other = threading.Timer(0.1, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGINT))
    with kvflow.blocking.Engine() as engine, pytest.raises(KeyboardInterrupt):
        other.start()
        engine.receive()
    other.join()


# The handler that is registered first runs last, so the engine's threads go on after OpenSSL's clean-up.
LINGERS_AT_ITS_EXIT = """
import ctypes
libc, linger = ctypes.CDLL(None), b"echo exiting; read line"
libc.__cxa_atexit(libc.system, linger, None)

import asyncio, kvflow
async def main():
    engine = await kvflow.Engine(listen="127.0.0.1:0", transports="tcp", encrypt="always").start()
    engine.register_region("bytes", bytearray(1 << 20), access="r")
    print(engine.address, flush=True)
    await engine.receive()
    libc.exit(7)
asyncio.run(main())
"""


async def test_a_peers_call_after_openssls_clean_up_does_not_crash_the_exit():
    async with running("-c", LINGERS_AT_ITS_EXIT) as process, kvflow.Engine() as engine:
        peer = await engine.link(await line_from(process))
        theirs, ours = await peer.region("bytes"), engine.register_region("bytes", bytearray(1 << 20))
        await outcome(engine.send(peer, "exit"))
        assert await line_from(process) == "exiting"
        with pytest.raises(kvflow.PeerLostError):
            await engine.read(theirs, ours, [(0, 0, 1 << 20)])
        process.stdin.write(b"\n")
        assert await ended(process) == (7, "")
