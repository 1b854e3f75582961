"""Each mistake raises the right error, naming its cause, before a byte moves; the link still works."""

import numpy as np
import pytest
from support import FAR, NEAR, any_transport, both_sizes, both_ways, moved

import kvflow

# Each begins with a valid pair, which would land if checking and moving were interleaved.
BAD_IDS = [
    ([8, 16], [8, 9], "16"),
    ([8, 9], [8, 1234], "1234"),
    ([8, -1], [8, 9], "-1"),
    ([8, 9], [8, -3], "-3"),
    ([8, 2**32 + 1], [8, 9], str(2**32 + 1)),
    ([8, 9], np.array([8, 2**64 - 1], dtype=np.uint64), "block"),
    ([8, 2**70], [8, 9], "block"),
    ([8, 9, 10], [8, 11, 11], r"11.*(twice|more than once)"),
    ([8, 9, 10], [8, 9], r"3.*2"),
    ([], [8], r"0.*1"),
    ([8, 9.0], [8, 9], r"float|integer"),
    ([8, 9], np.array([8.0, 9.0]), r"float|integer"),
    (np.array([True, False]), [8, 9], r"bool|integer"),
    (["8"], [8], r"str|integer"),
    ([[8, 9]], [[8, 9]], "block"),
    (8, 8, "block"),
    (None, None, "block"),
    (np.zeros(2**20 + 1, dtype=int), np.arange(2**20 + 1), r"1,?048,?57[67]"),
]


def move(pair, way, local):
    if way == "pull":
        return pair.engine.pull_blocks(pair.remote, local, [8], [9])
    return pair.engine.push_blocks(local, pair.remote, [8], [9])


@both_ways
@both_sizes
async def test_bad_block_ids_are_refused(pair, way):
    for src, dst, cause in BAD_IDS:
        with pytest.raises(kvflow.InvalidArgumentError, match=cause):
            await pair.move(way, src, dst)
    await pair.assert_unharmed()


@any_transport
async def test_copy_blocks_refuses_the_same_ids(lab):
    near = await lab.near()
    src, dst = near.add_cache("src", seed=FAR), near.add_cache("dst")
    for src_blocks, dst_blocks, cause in BAD_IDS:
        with pytest.raises(kvflow.InvalidArgumentError, match=cause):
            await near.engine.copy_blocks(src, dst, src_blocks, dst_blocks)
    assert near.received("dst") == {}


@both_ways
async def test_caches_that_do_not_match_are_refused_with_both_descriptions(pair, way):
    layers = pair.pool.layers
    register = pair.engine.register_cache
    for local, causes in [
        (register("dtype", [layer.view(np.int8) for layer in layers]), ["uint8", r"\bint8"]),
        (register("tag", layers, tag="llama/flash"), ["tag", "llama/flash"]),
        (register("size", [layer[:, :512] for layer in layers]), ["512", "1024"]),
        (register("shape", [layer.reshape(16, 4, 256) for layer in layers]), ["256", "1024"]),
        (register("keys", {"first": layers[0], "second": layers[1]}), ["layer"]),
        (register("parts", [(layer, layer) for layer in layers]), ["layer|tensor"]),
    ]:
        with pytest.raises(kvflow.InvalidArgumentError) as caught:
            await move(pair, way, local)
        for cause in causes:
            caught.match(cause)
    await pair.assert_unharmed()


@any_transport
@both_ways
async def test_bad_layer_lists_are_refused(pair, way):
    for src, dst in [([0, 7], [0, 1]), ([0, 1], [0, "x"]), ([0, 1], [0]), ([0, 1], [1, 1]), ([-1], [0])]:
        with pytest.raises(kvflow.InvalidArgumentError, match="layer"):
            await pair.move(way, [8], [9], src_layers=src, dst_layers=dst)
    await pair.assert_unharmed()


async def test_a_destination_that_cannot_be_written_is_refused(pair):
    frozen = [layer.view() for layer in pair.pool.layers]
    for layer in frozen:
        layer.flags.writeable = False
    with pytest.raises(kvflow.InvalidArgumentError, match="read-only"):
        await move(pair, "pull", pair.engine.register_cache("frozen", frozen))
    with pytest.raises(kvflow.InvalidArgumentError, match="read-only"):
        pair.engine.register_cache("open", frozen, access="rw")

    one_row = [np.lib.stride_tricks.as_strided(layer, strides=(0, 1)) for layer in pair.pool.layers]
    with pytest.raises(kvflow.InvalidArgumentError):
        await move(pair, "pull", pair.engine.register_cache("broadcast", one_row))
    await pair.assert_unharmed()


@both_sizes
async def test_a_cache_opened_for_reading_refuses_a_push(pair):
    await pair.far.add_cache("weights", access="r")
    remote = await pair.peer.cache("weights")
    with pytest.raises(kvflow.AccessDeniedError, match=r"weights.*rw"):
        await pair.engine.push_blocks(pair.cache, remote, [8], [9])
    await pair.assert_unharmed()
    await pair.engine.pull_blocks(remote, pair.cache, [5], [1])
    assert pair.pool.received() == moved(FAR, [5], [1])
    assert await pair.far.received("weights") == {}


async def test_an_unknown_name_lists_the_known_ones(pair):
    await pair.far.add_cache("draft")
    with pytest.raises(kvflow.NotFoundError) as caught:
        await pair.peer.cache("vk")
    assert all(name in str(caught.value) for name in ["vk", "'kv'", "draft", "far"])
    await pair.assert_unharmed()


async def test_a_cache_is_private_by_default_and_says_how_to_open_it(pair):
    await pair.far.do(lambda side: side.engine.register_cache("mine", side.pool.layers))
    with pytest.raises(kvflow.AccessDeniedError, match=r"mine.*access="):
        await pair.peer.cache("mine")
    await pair.assert_unharmed()


@any_transport
async def test_caches_in_the_wrong_place_are_refused(lab, pair):
    engine, local, remote = pair.engine, pair.cache, pair.remote
    foreign = (await lab.near("other")).add_cache()
    for call, src, dst in [
        (engine.pull_blocks, local, remote),
        (engine.pull_blocks, remote, remote),
        (engine.pull_blocks, remote, foreign),
        (engine.pull_blocks, "kv", local),
        (engine.push_blocks, remote, local),
        (engine.push_blocks, local, local),
        (engine.copy_blocks, remote, local),
        (engine.copy_blocks, foreign, local),
    ]:
        with pytest.raises(kvflow.InvalidArgumentError):
            await call(src, dst, [8], [9])
    await pair.assert_unharmed()


@any_transport
async def test_bad_registrations_are_refused_and_leave_the_name_free(lab):
    near = await lab.near()
    good = np.zeros((4, 8), dtype=np.float16)
    for layers, options, cause in [
        ([], {}, "layer"),
        ([object()], {}, "object"),
        ([np.zeros((4, 8), dtype=object)], {}, "object"),
        ([np.zeros(())], {}, r"dimension|axes"),
        ([good, np.zeros((5, 8), dtype=np.float16)], {}, "blocks"),
        ([good], {"access": "w"}, "access"),
        ([good], {"axes": "token dim"}, "block"),
        ([good], {"axes": "block block"}, "block"),
        ([good], {"axes": "block page"}, "page"),
        ([good], {"axes": "block token dim"}, r"dimension|axes"),
    ]:
        with pytest.raises(kvflow.InvalidArgumentError, match=cause):
            near.engine.register_cache("kv", layers, **options)
    with pytest.raises(kvflow.InvalidArgumentError, match="contiguous"):
        near.engine.register_region("kv", good[:, ::2])
    assert near.engine.register_cache("kv", [good]).name == "kv"


@any_transport
async def test_bad_engine_options_are_refused(lab):
    for options, cause in [
        ({"transports": ["pigeon"]}, "pigeon"),
        ({"transports": []}, "transport"),
        ({"timeout": -1}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"liveness": 0}, "liveness"),
        ({"listen": "nonsense"}, "nonsense"),
    ]:
        with pytest.raises(kvflow.InvalidArgumentError, match=cause):
            await lab.near(**options)


@any_transport
async def test_a_bad_timeout_is_refused(pair):
    for timeout in (-1, float("nan"), "soon"):
        with pytest.raises(kvflow.InvalidArgumentError, match="timeout"):
            await pair.pull([8], [9], timeout=timeout)
        with pytest.raises(kvflow.InvalidArgumentError, match="timeout"):
            await kvflow.Engine().start(timeout=timeout)
    await pair.assert_unharmed()


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("InvalidArgumentError", ValueError),
        ("NotFoundError", Exception),
        ("AccessDeniedError", Exception),
        ("ExpiredError", Exception),
        ("PeerLostError", ConnectionError),
        ("ProtocolError", kvflow.PeerLostError),
        ("DeadlineError", TimeoutError),
        ("CapacityError", Exception),
        ("DeviceError", Exception),
        ("ClosedError", Exception),
    ],
)
def test_errors_derive_from_kvflow_error_and_the_builtin_that_fits(name, base):
    assert issubclass(getattr(kvflow, name), kvflow.KVFlowError)
    assert issubclass(getattr(kvflow, name), base)


@any_transport
async def test_a_copy_between_overlapping_registrations_is_refused_only_where_they_meet(lab):
    engine, rows = (await lab.near()).engine, np.arange(8, dtype=np.uint8).repeat(4).reshape(8, 4)
    whole, shifted = engine.register_cache("whole", [rows]), engine.register_cache("shifted", [rows[1:]])
    with pytest.raises(kvflow.InvalidArgumentError, match="overlap"):
        await engine.copy_blocks(whole, shifted, [0, 1, 2], [0, 1, 2])
    await engine.copy_blocks(whole, shifted, [0, 2], [0, 2])
    assert rows[:, 0].tolist() == [0, 0, 2, 2, 4, 5, 6, 7]


@both_ways
async def test_layers_share_a_destination_tensor_only_if_their_sources_do(pair, way):
    def register(side):
        side.shared = np.full((16, 1024), side.seed, np.uint8)
        side.tied = side.engine.register_cache("tied", [side.shared] * 2, access="rw")

    register(pair.near)
    await pair.far.run(register)
    ours, theirs = pair.near.tied, await pair.peer.cache("tied")
    with pytest.raises(kvflow.InvalidArgumentError, match="the same tensor"):
        if way == "pull":
            await pair.engine.pull_blocks(pair.remote, ours, [0], [0])
        else:
            await pair.engine.push_blocks(pair.cache, theirs, [0], [0])
    await pair.engine.pull_blocks(theirs, ours, [0], [1])
    assert pair.near.shared[:3, 0].tolist() == [NEAR, FAR, NEAR]


@pytest.mark.parametrize("options", [{"insecure": "maybe"}, {"transports": 5}, {"timeout": -(10**400)}])
def test_options_of_the_wrong_kind_are_refused(options):
    with pytest.raises(kvflow.InvalidArgumentError, match=next(iter(options))):
        kvflow.Engine(**options)
