"""Two containers on one host that share a network namespace, and not their pids."""

import asyncio

import pytest
from support import FAR, LARGE, NEAR, REUSED, any_transport, eventually, moved, standin
from support.confine import two_containers

import kvflow

pytestmark = any_transport
SRC, DST = [9, 1, 2, 3], [0, 5, 6, 7]
BOTH = pytest.mark.parametrize("memory", ["shared", pytest.param("npu", marks=pytest.mark.standin)])


async def linked(lab, **options):
    containers = near, far = await two_containers(lab)
    for name, container in zip(("near", "far"), containers, strict=True):
        await container.start(name, **lab.options(**options))
        await container.add_cache(block_nbytes=LARGE)
    await near.connect(far.address)
    return containers


def pull(side, src=SRC, dst=DST):
    return side.engine.pull_blocks(side.remote, side.cache, src, dst)


@pytest.mark.parametrize(
    ("memory", "wire"),
    [("shared", "local"), ("ordinary", "tcp"), ("npu_expandable", "local"), ("npu_keyless", "local")],
)
async def test_what_can_be_shared_goes_over_local_both_ways(lab, memory, wire):
    near, far = await linked(lab)
    pulled = await near.run(pull)
    pushed = await near.run(lambda side: side.engine.push_blocks(side.cache, side.remote, [10, 12], [15, 14]))
    assert (pulled.transport, pushed.transport) == (wire, wire)
    assert (await near.received(), await far.received()) == (
        moved(FAR, SRC, DST),
        moved(NEAR, [10, 12], [15, 14]),
    )
    if memory == "npu_expandable":
        usage = await near.run(lambda side: (standin.gauge("imports"), standin.gauge("host_nbytes")))
        assert usage == (2, 0)


@pytest.mark.parametrize("memory", ["shared"])
async def test_many_segments_are_passed_at_once(lab):
    def register(side):
        side.regions = [[kvflow.empty((1, LARGE), "uint8") for _ in range(20)] for _ in range(4)]
        for number, layers in enumerate(side.regions):
            for layer, array in enumerate(layers):
                array[:] = 20 * number + layer if side.seed == FAR else 255
            side.caches[number] = side.engine.register_cache(str(number), layers, access="r")

    async def pull_all(side):
        remotes = [await side.peer.cache(str(number)) for number in range(4)]
        pulls = (side.engine.pull_blocks(each, side.caches[at], [0], [0]) for at, each in enumerate(remotes))
        wires = {done.transport for done in await asyncio.gather(*pulls)}
        return wires, [{*array.flat[:: LARGE // 8].tolist()} for layers in side.regions for array in layers]

    near, far = await linked(lab)
    await near.run(register), await far.run(register)
    assert await near.run(pull_all) == ({"local"}, [{value} for value in range(80)])


@BOTH
async def test_memory_that_was_unregistered_is_refused_and_its_successor_is_passed(lab):
    async def replace(side):
        await side.engine.unregister(side.cache)
        side.add_cache(seed=REUSED, block_nbytes=LARGE)

    near, far = await linked(lab)
    await near.run(pull)
    await far.run(replace)
    with pytest.raises(kvflow.NotFoundError):
        await near.run(pull)
    await near.connect(far.address)
    assert ((await near.run(pull)).transport, await near.received()) == ("local", moved(REUSED, SRC, DST))


@BOTH
async def test_a_container_that_dies_fails_the_pull(lab):
    near, far = await linked(lab)
    await near.run(pull)
    await far.kill()
    await near.run(lambda side: eventually(lambda: not side.engine.peers))
    with pytest.raises(kvflow.PeerLostError):
        await near.run(pull)


async def test_with_only_local_ordinary_memory_is_an_error_that_says_what_to_do(lab):
    near, _ = await linked(lab, transports=["local"])
    with pytest.raises(kvflow.InvalidArgumentError, match=r"kvflow\.empty"):
        await near.run(pull)
