"""The harness notices the faults that the other tests rely on it to notice."""

import asyncio
import os

import pytest
from support import FAR, NEAR, TORN, Pool, any_transport, moved
from support.leaks import holdings, leaked_since

import kvflow


def test_a_pool_names_the_origin_of_each_block():
    src, dst = Pool(FAR), Pool(NEAR)
    for src_layer, dst_layer in zip(src.layers, dst.layers, strict=True):
        dst_layer[[3, 4]] = src_layer[[9, 0]]
    assert dst.touched()
    assert dst.received() == moved(FAR, [9, 0], [3, 4])
    assert not src.touched()
    assert src.received() == {}


def test_a_pool_notices_one_wrong_byte_a_missing_layer_and_swapped_layers():
    src, dst = Pool(FAR), Pool(NEAR)
    dst.layers[1][2, -1] ^= 1
    dst.layers[0][5] = src.layers[0][5]
    dst.layers[0][7], dst.layers[1][7] = src.layers[1][7], src.layers[0][7]
    assert dst.received() == {2: TORN, 5: TORN, 7: TORN}


@any_transport
async def test_the_leak_check_sees_each_kind_of_resource(lab):
    before = holdings()
    async with kvflow.Engine(listen="127.0.0.1:0") as engine:
        engine.register_region("shared", kvflow.empty(4096, "uint8"))
        task = asyncio.create_task(asyncio.Event().wait())
        kinds = {leak.split()[0] for leak in await leaked_since(before, grace=0)}
        task.cancel()
    assert kinds >= {"descriptor", "mapping", "native", "task"}


@any_transport
async def test_a_child_is_another_process_on_the_same_kind_of_loop(lab):
    child = await lab.process()
    assert await child.run(lambda side: os.getpid()) == child.pid != os.getpid()
    assert await child.run(lambda side: type(asyncio.get_running_loop())) is type(asyncio.get_running_loop())
    with pytest.raises(ZeroDivisionError):
        await child.run(lambda side, divisor: 1 / divisor, 0)
