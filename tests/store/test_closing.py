"""A node's arena outlives every copy into it."""

import asyncio

import pytest
from support import any_transport, outcome

import kvflow


@any_transport
async def test_a_store_may_close_straight_after_a_cancelled_put(lab):
    async def cancel_and_close(side):
        # Runs of one byte keep a worker in its slice for long.
        strided = kvflow.empty(64 << 20, "uint8")[::2]
        for turn in range(12):
            async with kvflow.Store(side.engine, capacity="64MiB") as store:
                await store.put("warm", b"x")
                task = asyncio.ensure_future(store.put("key", strided))
                await asyncio.sleep(turn * 0.001)
                task.cancel()
                await outcome(task)
                await asyncio.sleep(0.0005)
        return side.engine.stats()["grants"]

    far = await lab.far()
    idle = await far.run(lambda side: side.engine.stats()["grants"])
    assert await far.run(cancel_and_close) == idle


@any_transport
async def test_a_cache_that_is_unregistered_during_a_get_is_not_reported_as_the_nodes(lab):
    engine = (await lab.near()).engine
    cache = engine.register_cache("own", [bytearray(8)])
    async with kvflow.Store(engine, namespace="model", capacity="1MiB") as store:
        await store.put_blocks(["key"], cache, [0])
        store._node.pause(True)
        getting = asyncio.ensure_future(store.get_blocks(["key"], cache, [1]))
        await asyncio.sleep(0)
        await engine.unregister(cache)
        store._node.pause(False)
        with pytest.raises(kvflow.NotFoundError, match=r"^the memory was unregistered") as raised:
            await getting
    assert (raised.value.peer, raised.value.name) == (None, None)
