"""Memory that the kernel cannot pin, as ACL's pinned memory is, takes another path and fails no call."""

import ctypes

import pytest
from support import FAR, LARGE, NEAR, both_sizes, both_ways, moved, standin

pytestmark = pytest.mark.standin
SRC, DST = [9, 1, 2, 3, 14, 6], [0, 5, 6, 7, 2, 11]
UNAME26 = 0x0020000


def packed_nbytes(side):
    return side.engine.stats()["packed_nbytes"]


def claim_an_old_kernel():
    ctypes.CDLL(None).personality(UNAME26)


def refuse_to_register():
    standin.refuse("aclrtHostRegisterV2")


@both_ways
@both_sizes
@pytest.mark.parametrize("memory", ["pinned", "pinned/ordinary", "shared/pinned", "npu_keyless/pinned"])
async def test_a_users_pinned_memory_moves_over_the_links_own_transport(pair, way, transport):
    assert (await pair.move(way, SRC, DST)).transport == transport
    await pair.assert_moved(way, SRC, DST)


@pytest.mark.parametrize("memory", ["pinned"])
async def test_it_is_handed_off_in_many_slices(lab):
    pair = await lab.pair(block_nbytes=600_000)
    await pair.fetch(await pair.offer(range(8)), range(8))
    await pair.deliver(range(8, 16), await pair.reserve(range(8, 16), "slot"))
    assert pair.pool.received() == moved(FAR, range(8), range(8))
    assert await pair.far.received() == moved(NEAR, range(8, 16), range(8, 16))


@pytest.mark.parametrize("memory", ["npu_keyless"])
@pytest.mark.parametrize(
    "prepare",
    [None, claim_an_old_kernel, refuse_to_register, standin.load_old],
    ids=lambda f: f and f.__name__,
)
async def test_staging_takes_one_more_copy_only_where_its_own_pages_cannot_be_registered(
    lab, transport, prepare
):
    source, receiver = await lab.process(prepare=prepare), await lab.process(seed=NEAR, prepare=prepare)
    for name, side in {"source": source, "receiver": receiver}.items():
        await side.start(name, **lab.options())
        await side.add_cache(block_nbytes=LARGE)
    await receiver.connect(source.address)
    done = await receiver.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, SRC, DST))
    assert (done.transport, await receiver.received()) == (transport, moved(FAR, SRC, DST))
    calls = await source.run(lambda side: standin.take_calls())
    assert calls["aclrtMallocHost"] == bool(prepare)
    # A socket copies from any memory.
    assert await source.run(packed_nbytes) == done.nbytes * (2 if prepare and transport != "tcp" else 1)
