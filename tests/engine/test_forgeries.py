"""Promise 6: requests that skip the caller's own checks are still refused, natively.

These tests alone go below the public API, to hand the core what the Python side would never send.
"""

import struct

import msgpack
import pytest
from support import FAR, NEAR, both_sizes, both_ways, every_path, moved, tcp_only
from support.marks import IPC_PATHS

import kvflow
from kvflow._native import Call, Grant, Pattern, Plan, block_ids, span_plans
from kvflow._native.binding import ClaimAnswer, encode_claim
from kvflow.engine.handoff.selections import manifest_of
from kvflow.engine.handoff.tickets import parse_ticket


def plan(blocks, *, run, block_stride, tensor=0, offset=0, dims=()):
    ids = block_ids([block % 2**32 for block in blocks], 2**32, False, "blocks")
    return Plan().add(Pattern([(tensor, offset, run, block_stride, 0, dims)], 1), ids)


def with_id(grant, number):
    return Grant.decode(struct.pack("<Q", number) + grant.encode()[8:])


async def submit(pair, way, grant, theirs):
    """Move the far side's plan to or from blocks 8 and 9 of the near side's first layer."""
    operations, nbytes = pair.peer._operations, pair.pool.layers[0].shape[1]
    near = pair.cache._grant, plan([8, 9], run=nbytes, block_stride=nbytes)
    ends = (grant, theirs, *near) if way == "pull" else (*near, grant, theirs)
    await operations.finish(getattr(operations.core, way)(pair.peer._owner.link, *ends, b"", 20))


@every_path
@both_sizes
async def test_an_honest_plan_made_this_way_is_accepted(lab, block_nbytes):
    pair = await lab.pair(layers=1)
    await submit(pair, "pull", pair.remote._grant, plan([0, 15], run=block_nbytes, block_stride=block_nbytes))
    assert pair.pool.received() == moved(FAR, [0, 15], [8, 9])


@every_path
@both_sizes
@both_ways
async def test_plans_that_reach_outside_the_cache_are_refused(pair, way, block_nbytes):
    honest = {"run": block_nbytes, "block_stride": block_nbytes}
    for blocks, forged, cause in [
        ([8, -1], {}, "out of range"),
        ([8, 16], {}, "block 16"),
        ([8, 9], {"tensor": 2}, "tensor"),
        ([8, 0], {"offset": -1}, "outside"),
        ([8, 15], {"offset": 1}, "outside"),
        ([8, 9], {"offset": 2**63 - 1}, "outside"),
        ([0, 1], {"block_stride": -block_nbytes}, "outside"),
        ([0, 4], {"block_stride": 2**62}, "outside"),  # wraps to 0 in 64 bits
        ([8, 9], {"run": block_nbytes // 2, "dims": [(2, -(2**63))]}, "outside"),
    ]:
        with pytest.raises(kvflow.InvalidArgumentError, match=cause):
            await submit(pair, way, pair.remote._grant, plan(blocks, **honest | forged))
    await pair.assert_unharmed()


@every_path
@both_sizes
@both_ways
async def test_spans_that_reach_outside_the_memory_are_refused(pair, way, block_nbytes):
    for offset in (14 * block_nbytes + 1, 2**63 - 1 - 2 * block_nbytes):
        theirs, _ = span_plans([(offset, 0, 2 * block_nbytes)], 2**63 - 1, 2**63 - 1)
        with pytest.raises(kvflow.InvalidArgumentError, match="out of range"):
            await submit(pair, way, pair.remote._grant, theirs)
    await pair.assert_unharmed()


def test_a_length_that_wraps_64_bits_makes_no_plan():
    for blocks, forged in [
        ([0], {"run": 2**32, "dims": [(2**32, 0)]}),
        ([0] * 256, {"run": 2**56}),
        ([0], {"run": -1}),
        ([0], {"run": 1, "dims": [(-1, 1)]}),
    ]:
        with pytest.raises(kvflow.InvalidArgumentError, match=r"larger|malformed"):
            plan(blocks, block_stride=0, **forged)


@pytest.mark.parametrize(
    ("address", "low", "high"),
    [
        (0, 0, 64),
        (64, -64, 8),
        (64, -(2**63), 8),
        (2**64 - 8, 0, 64),
        (64, 0, 2**63 - 1),
        (0, 8, 8),
        (64, 0, -8),
    ],
)
def test_a_peers_tensor_that_meets_null_or_wraps_makes_no_grant(address, low, high):
    def grant(*extent):
        tensor = struct.pack("<Qqq32x", *extent)
        return Grant.decode(struct.pack("<QIQQ8si?I", 1, 1, 1, 1, b"", -1, True, len(tensor)) + tensor)

    grant(64, -8, 8)
    with pytest.raises(kvflow.ProtocolError, match="outside the address space"):
        grant(address, low, high)


@every_path
@both_sizes
@both_ways
async def test_a_grant_that_was_never_given_is_refused(pair, way, block_nbytes, transport, memory):
    for number in (0, 999, 2**64 - 1):
        theirs = plan([8, 9], run=block_nbytes, block_stride=block_nbytes)
        with pytest.raises(kvflow.NotFoundError):
            await submit(pair, way, with_id(pair.remote._grant, number), theirs)
    if way == "pull" and (transport == "rdma" or (transport, memory) in IPC_PATHS):
        pair.pool.fill(NEAR)  # A reader that knows the memory's keys does not wait for the refusal.
    await pair.assert_unharmed()


async def guess_grant(pair, access):
    await pair.far.add_cache("closed", access=access)
    return Grant.decode(await pair.far.run(lambda side: side.caches["closed"]._grant.encode()))


@every_path
@both_sizes
@pytest.mark.parametrize("access", ["private", "r"])
async def test_the_owner_itself_refuses_a_push_that_it_has_not_allowed(pair, access, block_nbytes):
    theirs = plan([8, 9], run=block_nbytes, block_stride=block_nbytes)
    with pytest.raises(kvflow.AccessDeniedError):
        await submit(pair, "push", await guess_grant(pair, access), theirs)
    await pair.assert_unharmed()
    assert await pair.far.received("closed") == {}


@tcp_only  # On one host the reader copies by itself, and the kernel decides what it may read.
@both_sizes
async def test_the_owner_itself_refuses_a_pull_from_a_private_cache(pair, block_nbytes):
    theirs = plan([8, 9], run=block_nbytes, block_stride=block_nbytes)
    with pytest.raises(kvflow.AccessDeniedError):
        await submit(pair, "pull", await guess_grant(pair, "private"), theirs)
    await pair.assert_unharmed()


async def test_malformed_queries_are_refused(pair):
    queries = [7, [], ["unknown"], ["find"], ["find", "cache", [], 0], ["find", "cache", "later", "soon"]]
    for payload in (b"", b"\xc1", *map(msgpack.packb, queries)):
        with pytest.raises((kvflow.PeerLostError, kvflow.InvalidArgumentError)):
            await pair.peer._call("asking", Call.QUERY, payload, 20)
    await pair.assert_unharmed()


@every_path
@both_sizes
@both_ways
async def test_a_ticket_opens_its_own_blocks_only(pair, way, block_nbytes, transport):
    ticket = await (pair.offer if way == "pull" else pair.reserve)([3, 4])
    manifests = [] if way == "pull" else [manifest_of(pair.cache.select([0, 1]))]
    request = encode_claim(parse_ticket(ticket).key, (0, 1), manifests)
    [claimed] = ClaimAnswer(await pair.peer._call("claiming", Call.CLAIM, request, 20)).selections
    honest = {"run": block_nbytes, "block_stride": block_nbytes}
    other_way = "push" if way == "pull" else "pull"
    for direction, blocks in [(way, [3, 5]), (other_way, [3, 4])]:
        if (direction, transport) != ("pull", "local"):  # There the reader copies by itself.
            with pytest.raises(kvflow.AccessDeniedError):
                await submit(pair, direction, claimed.grant, plan(blocks, **honest))
    await pair.assert_unharmed()
    await submit(pair, way, claimed.grant, plan([3, 4], **honest))
