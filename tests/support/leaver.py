"""A program that is busy with an engine, a store, two groups and a registry when its end comes.

    leaver.py STYLE ENDING TRANSPORT REGISTRY PEER HOSTED_GROUP JOINED_GROUP

It prints "busy", waits for a line of input, and prints "leaving". Then it ends, or waits for its signal.
"""

import asyncio
import contextlib
import signal
import sys

import numpy as np
import uvloop

import kvflow
import kvflow.blocking

style, ending, transport, registry, address, hosted, joined = sys.argv[1:]
SIGNALLED = ("ctrl-c", "sigterm", "sigterm-cancels", "sigterm-exits")
# Nothing here ends for lack of time.
PATIENT = {"timeout": 600}
OPTIONS = {"transports": [transport], "registry": registry, "liveness": 600, **PATIENT}
BLOCKS, KEYS = range(16), ["a", "b"]
LAYERS = [np.zeros((16, 1 << 20), np.uint8)]


def work(engine, cache, remote, store, groups):
    """Calls and their arguments. The last four never complete."""
    return [
        (engine.pull_blocks, remote, cache, BLOCKS, BLOCKS),
        (engine.push_blocks, cache, remote, BLOCKS, BLOCKS),
        (store.put_blocks, KEYS, cache, [0, 1]),
        (store.get_blocks, KEYS, cache, [0, 1]),
        (engine.receive,),
        (next(iter(engine.peers.values())).closed,),
        *((group.barrier,) for group in groups),
    ]


async def again_and_again(call, *arguments):
    while True:
        await call(*arguments)
        await asyncio.sleep(0.001)


async def told():
    heard, loop = asyncio.Event(), asyncio.get_running_loop()
    loop.add_reader(sys.stdin, heard.set)
    await heard.wait()
    loop.remove_reader(sys.stdin)


async def main(stack):
    enter = stack.enter_async_context
    own_registry = await enter(kvflow.Registry())
    await enter(kvflow.Engine(registry=own_registry.url, transports=[transport]))
    engine = await enter(kvflow.Engine("leaver", listen="127.0.0.1:0", **OPTIONS))
    store = await enter(kvflow.Store(engine, namespace="model"))
    groups = [
        await enter(kvflow.Group(at, rank=rank, size=2, **PATIENT))
        for rank, at in enumerate([hosted, joined])
    ]
    cache = engine.register_cache("kv", LAYERS, access="rw")
    remote = await (await engine.link(address)).cache("kv")
    await store.put_blocks(KEYS, cache, [0, 1])
    engine.offer(cache.select([0]), ttl=600)
    async with asyncio.TaskGroup() if ending in SIGNALLED else contextlib.nullcontext(asyncio) as tasks:
        stack.tasks = [
            tasks.create_task(again_and_again(*job)) for job in work(engine, cache, remote, store, groups)
        ]
        print("busy", flush=True)
        await told()
        await asyncio.sleep(0.01)  # Calls reach the peer, which may be frozen by now.
        print("leaving", flush=True)
    # With a signal to wait for, the task group never lets it get here.


async def tidy_main():
    if ending == "sigterm-cancels":
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    with contextlib.suppress(*[asyncio.CancelledError] * (ending == "sigterm-cancels")):
        async with contextlib.AsyncExitStack() as stack:
            await main(stack)


def with_a_loop(new_loop):
    stack = contextlib.AsyncExitStack()
    if ending.startswith("loop-closed"):
        loop = new_loop()
        loop.run_until_complete(main(stack))
        loop.close()
        if ending == "loop-closed-then-close":
            asyncio.run(stack.aclose())
        return
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(tidy_main() if ending in SIGNALLED else main(stack))


def blocking_main(stack):
    enter = stack.enter_context
    engine = enter(kvflow.blocking.Engine("leaver", listen="127.0.0.1:0", **OPTIONS))
    store = enter(kvflow.blocking.Store(engine, namespace="model"))
    groups = [
        enter(kvflow.blocking.Group(at, rank=rank, size=2, **PATIENT))
        for rank, at in enumerate([hosted, joined])
    ]
    cache = engine.register_cache("kv", LAYERS, access="rw")
    remote = engine.link(address).cache("kv")
    store.put_blocks(KEYS, cache, [0, 1])
    engine.offer(cache.select([0]), ttl=600)
    print("busy", flush=True)
    sys.stdin.readline()
    for call, *arguments in work(engine, cache, remote, store, groups):
        engine.submit(call, *arguments)
    print("leaving", flush=True)
    while ending in SIGNALLED:
        engine.push_blocks(cache, remote, BLOCKS, BLOCKS)


if ending == "sigterm-exits":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
if style != "blocking":
    with_a_loop(uvloop.new_event_loop if style == "uvloop" else asyncio.new_event_loop)
elif ending in SIGNALLED:
    with contextlib.ExitStack() as stack:
        blocking_main(stack)
else:
    blocking_main(contextlib.ExitStack())
