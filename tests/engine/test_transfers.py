"""Pulling, pushing and copying blocks."""

import array
import asyncio

import numpy as np
import pytest
from support import (
    FAR,
    LARGE,
    NEAR,
    Pool,
    any_transport,
    both_sizes,
    both_ways,
    every_path,
    local_only,
    moved,
    started,
    tcp_only,
)
from support.confine import forbid
from support.memory import vendors_of

import kvflow


@every_path
@both_ways
@both_sizes
async def test_the_named_blocks_move_and_no_others(pair, way, transport, block_nbytes):
    src, dst = [0, 1, 2, 15, 7, 7], [4, 5, 6, 0, 15, 9]
    transfer = await pair.move(way, src, dst)
    await pair.assert_moved(way, src, dst)
    assert (transfer.nbytes, transfer.transport) == (2 * 6 * block_nbytes, transport)
    assert transfer.seconds > 0


@every_path
@both_sizes
async def test_the_end_that_listened_can_pull_and_push(lab):
    pair = await lab.pair()

    async def pull_and_push(side):
        remote = await side.peer.cache("kv")
        await side.engine.pull_blocks(remote, side.cache, [0, 1], [2, 3])
        await side.engine.push_blocks(side.cache, remote, [4, 5], [6, 7])

    await pair.engine.stop_listening()
    await pair.far.run(pull_and_push)
    assert await pair.far.received() == moved(NEAR, [0, 1], [2, 3])
    assert pair.pool.received() == moved(FAR, [4, 5], [6, 7])


@every_path
@both_ways
async def test_many_slices_of_shuffled_blocks_land_in_order(lab, way):
    # A block size that divides no power of two puts slice boundaries inside blocks.
    pair = await lab.pair(layers=5, blocks=700, block_nbytes=9000)
    rng = np.random.default_rng(0)
    src, dst = rng.permutation(700)[:650], rng.permutation(700)[:650]
    await pair.move(way, src, dst)
    await pair.assert_moved(way, src, dst)


@both_ways
async def test_empty_lists_succeed(pair, way):
    assert (await pair.move(way, [], [])).nbytes == 0
    await pair.assert_unharmed()


@any_transport
async def test_block_ids_may_be_any_sequence_array_or_tensor(pair, torch):
    forms = [
        tuple,
        lambda ids: range(ids[0], ids[1] + 1),
        lambda ids: array.array("i", ids),
        lambda ids: [np.int64(block) for block in ids],
        lambda ids: np.array(ids, dtype=np.uint8),
        lambda ids: np.array(ids, dtype=">i4"),
        lambda ids: np.repeat(ids, 2)[::2],
        lambda ids: torch.tensor(ids, dtype=torch.int32),
    ]
    for index, form in enumerate(forms):
        await pair.pull(form([14 - 2 * index, 15 - 2 * index]), form([2 * index, 2 * index + 1]))
    await pair.assert_moved("pull", [14, 15, 12, 13, 10, 11, 8, 9, 6, 7, 4, 5, 2, 3, 0, 1], range(16))


@both_sizes
@both_ways
async def test_the_caller_may_reuse_its_id_arrays_once_a_transfer_has_started(pair, way):
    src, dst = np.array([0, 1]), np.array([2, 3])
    await pair.far.freeze()
    moving = await started(pair.move(way, src, dst))
    src[:] = dst[:] = 9
    pair.far.thaw()
    await moving
    await pair.assert_moved(way, [0, 1], [2, 3])


@local_only
async def test_a_pull_behind_a_burst_of_stuck_pushes_still_begins(lab):
    # With heartbeats a minute apart, nothing else stirs the link.
    pair = await lab.pair(options={"liveness": 600}, block_nbytes=LARGE)
    await pair.far.freeze()
    pushes = [await started(pair.move("push", [block], [block])) for block in range(12)]
    await pair.engine.pull_blocks(pair.remote, pair.cache, [14], [15], timeout=20)
    assert pair.pool.received() == moved(FAR, [14], [15])
    pair.far.thaw()
    await asyncio.gather(*pushes)
    assert await pair.far.received() == moved(NEAR, range(12), range(12))


@both_sizes
async def test_caches_may_differ_in_their_number_of_blocks(pair):
    await pair.far.add_cache("long", blocks=40)
    long = await pair.peer.cache("long")
    await pair.engine.pull_blocks(long, pair.cache, [39], [15])
    await pair.engine.push_blocks(pair.cache, long, [0], [38])
    assert pair.pool.received() == moved(FAR, [39], [15])
    assert await pair.far.received("long") == moved(NEAR, [0], [38])


@both_sizes
@both_ways
async def test_chosen_layers_pair_in_the_order_given(lab, way):
    pair = await lab.pair(layers=4)
    transfer = await pair.move(way, [1], [2], src_layers=[3, 0], dst_layers=range(1, 3))

    def origins(side):
        return [side.pool.origins(layer) for layer in range(4)]

    found, seed = (origins(pair.near), FAR) if way == "pull" else (await pair.far.run(origins), NEAR)
    assert found == [{}, {2: (seed, 3, 1)}, {2: (seed, 0, 1)}, {}]
    assert transfer.nbytes == 2 * lab.block_nbytes


@both_sizes
async def test_layers_pair_by_key_not_by_position(pair, block_nbytes):
    def register(side):
        first, second = side.pool.layers
        side.engine.register_cache("named", {"attn.0": first, "attn.1": second}, access="r")

    await pair.far.run(register)
    first, second = pair.pool.layers
    named = pair.engine.register_cache("named", {"attn.1": second, "attn.0": first})
    remote = await pair.peer.cache("named")
    await pair.engine.pull_blocks(remote, named, [0], [1])
    assert pair.pool.received() == moved(FAR, [0], [1])

    await pair.engine.pull_blocks(remote, named, [2], [3], src_layers=["attn.0"], dst_layers=["attn.1"])
    assert pair.pool.origins(1) == {1: (FAR, 1, 0), 3: (FAR, 0, 2)}


@every_path
@both_sizes
async def test_both_ends_pull_and_push_at_once_with_many_in_flight(lab, block_nbytes, memory):
    # Thousands fill the link's budget. On a device, a hundred already wait for the pinned buffers.
    count = 2000 if block_nbytes < LARGE and not vendors_of(memory) else 100
    pair = await lab.pair(layers=1, blocks=3 * count)

    async def exchange(side):
        remote = await side.peer.cache("kv")
        async with asyncio.TaskGroup() as group:
            for block in range(count):
                group.create_task(side.engine.pull_blocks(remote, side.cache, [block], [count + block]))
                group.create_task(side.engine.push_blocks(side.cache, remote, [block], [2 * count + block]))

    await asyncio.gather(pair.far.run(exchange), exchange(pair.near))
    src, dst = [*range(count)] * 2, range(count, 3 * count)
    assert pair.pool.received() == moved(FAR, src, dst)
    assert await pair.far.received() == moved(NEAR, src, dst)


@both_sizes
async def test_one_cache_fills_from_several_peers_at_once(lab):
    near = await lab.near()
    near.add_cache()

    async def pull_from(seed):
        far = await lab.far(f"far-{seed}", seed=seed)
        await far.add_cache()
        remote = await (await near.engine.link(far.address)).cache("kv")
        await near.engine.pull_blocks(remote, near.cache, [0], [seed])

    await asyncio.gather(*map(pull_from, [10, 11, 12]))
    assert near.received() == {seed: (seed, 0) for seed in [10, 11, 12]}


@any_transport
@both_sizes
@pytest.mark.parametrize("memory", ["ordinary", "shared"])
async def test_copy_blocks_moves_between_local_caches(lab, block_nbytes):
    near = await lab.near()
    src, dst = near.add_cache("src", seed=FAR, access="private"), near.add_cache("dst", access="private")
    transfer = await near.engine.copy_blocks(src, dst, [0, 1, 9], [5, 6, 0])
    assert near.received("dst") == moved(FAR, [0, 1, 9], [5, 6, 0])
    assert near.received("src") == {}
    assert transfer.nbytes == 2 * 3 * block_nbytes


@any_transport
async def test_copy_blocks_works_within_one_cache_unless_the_blocks_alias(lab):
    near = await lab.near()
    cache = near.add_cache()
    alias = near.engine.register_cache("alias", near.pool.layers)
    for dst in (cache, alias):
        with pytest.raises(kvflow.InvalidArgumentError):
            await near.engine.copy_blocks(cache, dst, [4, 5], [5, 6])
    await near.engine.copy_blocks(cache, cache, [0, 0], [1, 2])
    assert near.received() == moved(NEAR, [0, 0], [1, 2])


@any_transport
@pytest.mark.parametrize(("memory", "expected"), [("ordinary", "tcp"), ("shared", "local")])
async def test_transfers_fall_back_when_process_vm_readv_is_forbidden(lab, expected):
    decode, prefill = await lab.process(seed=NEAR), await lab.process()
    for name, child in {"decode": decode, "prefill": prefill}.items():
        await child.run(forbid, "process_vm_readv")
        await child.start(name, **lab.options())
        await child.add_cache(block_nbytes=LARGE)
    await decode.connect(prefill.address)
    pulled = await decode.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, [0, 1], [2, 3]))
    pushed = await decode.run(lambda side: side.engine.push_blocks(side.cache, side.remote, [4, 5], [6, 7]))
    assert (pulled.transport, pushed.transport) == (expected, expected)
    assert await decode.received() == moved(FAR, [0, 1], [2, 3])
    assert await prefill.received() == moved(NEAR, [4, 5], [6, 7])


@local_only
async def test_a_small_push_is_enclosed_for_a_peer_that_cannot_read_it_in_place(lab):
    far = await lab.process()
    await far.run(forbid, "process_vm_readv")
    await far.start("far", **lab.options())
    near, shape = await lab.near(), {"layers": 1, "block_nbytes": 16 << 10}
    near.add_cache(**shape)
    await far.add_cache(**shape)
    await near.connect(far.address)
    pushed = await near.engine.push_blocks(near.cache, near.remote, [0, 1], [2, 3])
    assert 32 << 10 <= pushed.nbytes <= 64 << 10
    assert await far.received() == moved(NEAR, [0, 1], [2, 3])


@tcp_only
async def test_tcp_copies_when_vmsplice_is_forbidden(lab):
    prefill, decode = await lab.process(), await lab.near()
    await prefill.run(forbid, "vmsplice")
    await prefill.start("prefill", **lab.options())
    await prefill.add_cache(block_nbytes=LARGE)
    decode.add_cache(block_nbytes=LARGE)
    await decode.connect(prefill.address)
    await decode.engine.pull_blocks(decode.remote, decode.cache, range(16), range(16))
    assert decode.received() == moved(FAR, range(16), range(16))


@local_only
async def test_one_cache_may_mix_shared_and_ordinary_layers(lab):
    def register(side):
        side.kinds = [Pool(FAR, block_nbytes=LARGE, memory=kind) for kind in ("shared", "ordinary")]
        layers = [side.kinds[0].layers[0], side.kinds[1].layers[1]]
        side.engine.register_cache("mixed", layers, access="r")

    pair = await lab.pair(block_nbytes=LARGE)
    await pair.far.run(register)
    await pair.engine.pull_blocks(await pair.peer.cache("mixed"), pair.cache, [0, 5], [1, 2])
    assert pair.pool.received() == moved(FAR, [0, 5], [1, 2])
