"""What linked engines ask and tell each other."""

import kvflow
from kvflow import KVFlowError, ProtocolError
from kvflow.engine.registrations import _describe

from ..doubles import answering
from ..variants import packed, unpacked
from .stage import TARGET, WAIT_TIMEOUT, ask


@TARGET.case(lambda _: [packed({1: ["text", 0.5, b"bytes"]})], raises=[ProtocolError])
async def a_peer_sends_a_message(stage, data):
    await stage.peer._call("sending", kvflow._native.Call.MESSAGE, data, WAIT_TIMEOUT)
    await stage.engine.receive(timeout=WAIT_TIMEOUT)


def queries(_):
    return [packed(["find", "cache", "own", 0], ["find", "region", "later", 60.0], ["regions"], ["moved"])]


@TARGET.case(queries, raises=[KVFlowError])
async def a_peer_asks(stage, data):
    await ask(stage, data)


@TARGET.case(lambda stage: [packed(_describe(stage.alike))], raises=[KVFlowError])
async def a_peer_describes_a_cache(stage, data):
    with answering(stage.peer, unpacked(data)):
        remote = await stage.peer.cache("kv")
    str(remote.layout)  # As an error message would.
    assert remote.block_nbytes >= 0
    await stage.engine.pull_blocks(remote, stage.own, [0, 3], [1, 2])
    await stage.engine.push_blocks(stage.own, remote, [1], [2])


@TARGET.case(lambda stage: [packed(told := _describe(stage.region), {"a": told})], raises=[KVFlowError])
async def a_peer_describes_regions(stage, data):
    with answering(stage.peer, unpacked(data)):
        regions = [await stage.peer.region("a"), *(await stage.peer.regions()).values()]
    for remote in regions:
        await stage.engine.read(remote, stage.region, [(0, 100, 10)])
