"""The engines that the messages are played to."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import msgpack
import numpy

import kvflow
from kvflow import KVFlowError

from ..cases import Target
from ..doubles import SECRET, fixed_nonces, turns
from ..variants import unpacked

WAIT_TIMEOUT = 600  # Only a hang runs out of it.


def register(engine, name, shape, axes, shard=None):
    layers = {key: numpy.zeros(shape, "float16") for key in (0, "last")}
    return engine.register_cache(name, layers, axes=axes, shard=shard, access="rw")


@contextlib.asynccontextmanager
async def stage():
    """An engine that is linked to itself, so that what the fuzzer describes can really be moved."""
    async with (
        kvflow.Engine(transports=["tcp"], timeout=WAIT_TIMEOUT, liveness=WAIT_TIMEOUT) as engine,
        kvflow.Engine(secret=SECRET, encrypt=False, transports=["local", "tcp"]) as listener,
    ):
        context, axes = engine._context, "kv block token head dim"
        with fixed_nonces():
            yield SimpleNamespace(
                engine=engine,
                context=context,
                listener=listener._context,
                peer=context.links.to_self(),
                own=register(engine, "own", (2, 4, 4, 1, 2), axes, kvflow.Shard(0, 4, 2)),
                alike=register(engine, "alike", (2, 4, 4, 1, 2), axes, kvflow.Shard(1, 4, 2)),
                other=register(engine, "other", (8, 2, 2, 2, 2), "block head kv token dim"),
                region=engine.register_region("region", bytearray(1024), access="rw"),
            )


TARGET = Target(stage)


async def ask(stage, data):
    """Put each value to the engine as a query, then seem to unlink. Raises the first refusal."""
    link, refusals = stage.peer._owner.link, []
    with mock.patch("kvflow.engine.queries.Query.refuse", refusals.append):
        for query in [*map(msgpack.packb, unpacked(data))] or [data]:
            try:
                stage.context.queries.arrived(link, 0, query, None)
            except KVFlowError as error:
                raise AssertionError("it would reach the loop, and lose the events after it") from error
    for tell in stage.context.on_unlinked:
        tell(stage.peer)
    await turns()
    if refusals:
        raise refusals[0]
