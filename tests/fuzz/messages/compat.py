"""What the drop-in APIs ask their peers, and are told."""

from unittest import mock

import numpy

from kvflow import KVFlowError
from kvflow.compat._addresses.peers import Peers, Remote
from kvflow.compat.llm_datadist import BlocksCacheKey, CacheDesc, DataType
from kvflow.compat.llm_datadist._local_caches import FIND, LOCATE, PULLED, LocalCaches
from kvflow.compat.llm_datadist._remote_caches import RemoteCaches
from kvflow.engine.lowlevel import AddressMap, LowLevel
from kvflow.engine.registrations import _describe

from ..doubles import answering
from ..variants import packed, unpacked
from .stage import TARGET, WAIT_TIMEOUT, ask


@TARGET.case(lambda stage: [packed({"0x1000 #0": _describe(stage.region)})], raises=[KVFlowError])
async def a_peer_lists_addresses(stage, data):
    remote = Remote(stage.peer)
    with answering(stage.peer, unpacked(data)):
        addresses = await remote.refresh()
    for region in remote.regions.values:
        address = int(region.name.split()[0], 16)
        assert (not address or address in addresses) and remote.regions.get(address, region.nbytes)


@TARGET.case(lambda _: [packed(["region_at", 4096, 8])], raises=[KVFlowError])
async def a_peer_asks_for_a_region(stage, data):
    regions = AddressMap()
    regions.add(4096, 16, stage.region)
    with (
        mock.patch.dict(stage.context.queries.handlers),
        mock.patch.object(stage.context, "on_unlinked", set()),
    ):
        Peers(LowLevel(stage.engine), set(), regions)
        await ask(stage, data)


def queries(_):
    return [packed([FIND, "request", 7, 0], [FIND, "row", 1, 1], [LOCATE, []], [PULLED, 1, 0, 0, 1])]


@TARGET.case(queries, raises=[KVFlowError])
async def a_cluster_asks(stage, data):
    memory = numpy.zeros((2, 8), "uint8")
    with mock.patch.dict(stage.context.queries.handlers):
        caches = LocalCaches(LowLevel(stage.engine), pulls_use_up_keys=True)
        desc, rows = CacheDesc(1, memory.shape, DataType.DT_UINT8), {("request", 7, 0): 0}
        cache = await caches.add(
            desc, [memory.ctypes.data], rows, paged=False, access="rw", allocation=mock.Mock()
        )
        try:
            await ask(stage, data)
        finally:
            await caches.unregister(cache.cache_id)


def answers(stage):
    described = _describe(stage.alike)
    return [packed(["kv", 1, None], described, [["kv", 0, 16]], described)]


@TARGET.case(answers, raises=[KVFlowError])
async def a_cluster_answers(stage, data):
    remotes = RemoteCaches(LowLevel(stage.engine), None, WAIT_TIMEOUT)
    with answering(stage.peer, unpacked(data)):
        found = await remotes.find(stage.peer, BlocksCacheKey(1, 0))
        ((_, tensor, offset),) = await remotes.locate(stage.peer, [4096])
    assert all(type(number) is int and number >= 0 for number in (found.row, tensor, offset))
