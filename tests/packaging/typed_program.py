"""A user's program, for `mypy --strict`. It also fails if a mistake marked `ignore` goes unnoticed."""

from typing import assert_type

import numpy as np

import kvflow
import kvflow.blocking


async def decode(address: str, ticket: str) -> None:
    async with kvflow.Engine("decode", timeout=5) as engine, kvflow.Store(engine, namespace="model") as store:
        cache = engine.register_cache("kv", [kvflow.empty((8, 128), np.float16)])
        remote = await (await engine.link(address)).cache("kv")
        assert_type(await engine.pull_blocks(remote, cache, [0], [1]), kvflow.Transfer)
        assert_type((await engine.fetch(ticket, cache.select([0]))).nbytes, int)
        assert_type(engine.offer(cache.select([0]), ttl=30).ticket, str)
        assert_type(await store.get_blocks(["key"], cache, [0]), list[bool])
        await engine.pull_blocks("kv", cache, [0], [1])  # type: ignore[arg-type]


def without_a_loop(address: str) -> None:
    with kvflow.blocking.Engine() as engine:
        cache = engine.register_cache("kv", [np.zeros((8, 128))])
        remote = engine.link(address).cache("kv")
        assert_type(engine.pull_blocks(remote, cache, [0], [1]), kvflow.Transfer)
        assert_type(engine.submit(engine.pull_blocks, remote, cache, [0], [1]).result(), kvflow.Transfer)
        engine.link(address, timeout="soon")  # type: ignore[arg-type]
        engine.pull_blocks("kv", cache, [0], [1])  # type: ignore[arg-type]
        assert_type(engine.offer(cache.select([0])), kvflow.blocking.Offer)
    assert_type(kvflow.blocking.Group(address, rank=0, size=1), kvflow.blocking.Group)
    kvflow.blocking.Engine(timeout="soon")  # type: ignore[arg-type]
