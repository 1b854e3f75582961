"""Forking a process that has an engine."""

import asyncio
import gc
import os
import signal
import traceback

import pytest
from support import FAR, NEAR, both_sizes, host_paths, moved, started

import kvflow

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def fork(main):
    """Run a coroutine function in a forked process, which exits with 0 if it returns."""
    if pid := os.fork():
        return pid
    try:
        asyncio.run(main())
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


@host_paths
@both_sizes
async def test_a_forked_child_needs_its_own_engine_and_leaves_the_parents_alone(lab):
    options = lab.options()

    async def push_and_fork(side, address):
        async def main():
            with pytest.raises(kvflow.ClosedError, match="fork"):
                await side.engine.pull_blocks(side.remote, side.cache, [0], [0])
            await side.engine.close()
            layers = side.pool.layers
            vars(side).clear()
            gc.collect()
            async with kvflow.Engine("forked", **options) as engine:
                remote = await (await engine.link(address)).cache("kv")
                await engine.push_blocks(engine.register_cache("kv", layers), remote, [4], [5])

        side.pushing = await started(side.engine.push_blocks(side.cache, side.remote, [0, 1], [2, 3]))
        side.forked = fork(main)

    near, decode, prefill = await lab.near(), await lab.far("decode", seed=NEAR), await lab.far("prefill")
    near.add_cache()
    await asyncio.gather(decode.add_cache(), prefill.add_cache())
    await prefill.connect(decode.address)
    await decode.freeze()
    await prefill.run(push_and_fork, near.engine.address)
    assert await prefill.run(lambda side: os.waitpid(side.forked, 0)[1]) == 0
    assert near.received() == moved(FAR, [4], [5])

    decode.thaw()
    await prefill.run(lambda side: side.pushing)
    assert await decode.received() == moved(FAR, [0, 1], [2, 3])
    assert (await near.engine.link(prefill.address)).name == "prefill"


async def test_a_lingering_child_hides_neither_its_parents_death_nor_its_port(lab):
    pair = await lab.pair(options={"liveness": 1000})
    lingering = await pair.far.run(lambda side: fork(lambda: asyncio.sleep(60)))
    try:
        await pair.far.kill()
        await pair.peer.closed(timeout=20)
        with pytest.raises(kvflow.PeerLostError):
            await pair.pull([0], [0])
        assert (await lab.far(listen=pair.far.address)).address == pair.far.address
    finally:
        os.kill(lingering, signal.SIGKILL)
