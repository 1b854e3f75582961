"""Which memory is taken for an NPU's, and the errors for what cannot be."""

import ctypes

import numpy as np
import pytest
from support import FAR, NEAR, Pool, acl, any_transport, moved, on_npu, real, standin

import kvflow

pytestmark = any_transport


@pytest.mark.parametrize("memory", ["npu", "npu_other"])
async def test_a_pointers_device_is_detected(lab, memory):
    near, src, dst = await lab.near(), Pool(FAR, memory=memory), Pool(NEAR)
    on_device = [kvflow.Pointer(layer.address, layer.shape) for layer in src.layers]
    on_host = [kvflow.Pointer(layer.ctypes.data, layer.shape) for layer in dst.layers]
    caches = near.engine.register_cache("src", on_device), near.engine.register_cache("dst", on_host)
    assert (await near.engine.copy_blocks(*caches, [1], [2])).transport == "npu"
    assert dst.received() == moved(FAR, [1], [2])
    await near.engine.close()


def load_acl_after_a_look_for_it():
    assert kvflow.Pointer(np.zeros(64, np.uint8).ctypes.data, 64).device == "cpu"
    standin.load()


@on_npu
@pytest.mark.standin
async def test_acl_is_noticed_when_it_is_loaded_late(lab):
    def detect(side):
        pool = Pool(FAR, memory="npu")
        return kvflow.Pointer(pool.layers[0].address, 64).device

    child = await lab.process(prepare=load_acl_after_a_look_for_it)
    assert (await child.run(detect)).startswith("npu:")


@on_npu
@pytest.mark.parametrize("other", ["ordinary", pytest.param("npu_other", marks=pytest.mark.standin)])
async def test_one_registration_cannot_mix_devices(lab, other):
    near, layers = await lab.near(), [Pool(NEAR, memory=kind).layers[0] for kind in ("npu", other)]
    for mixed in (layers, [tuple(layers)]):
        with pytest.raises(kvflow.InvalidArgumentError, match=f"npu:{real.device()}"):
            near.engine.register_cache("kv", mixed)
    near.add_cache()


async def test_npu_memory_without_cann_is_an_error_that_names_it(lab):
    def has_cann(side):
        try:
            return bool(ctypes.CDLL(standin.NAME))
        except OSError:
            return False

    def register(side):
        side.engine.register_region("npu", kvflow.Pointer(1 << 40, 64, device="npu:0"))

    far = await lab.far()
    if await far.run(has_cann):
        pytest.skip("this machine has CANN")
    with pytest.raises(kvflow.DeviceError, match=r"libascendcl.*CANN"):
        await far.run(register)
    await far.add_cache()


@pytest.mark.parametrize("device", ["hip:0", "xpu", "npu:x"])
async def test_another_kind_of_device_is_an_error_that_names_it(lab, device):
    near, backing = await lab.near(), np.zeros(64, np.uint8)
    with pytest.raises(kvflow.DeviceError, match=device):
        near.engine.register_region("flat", kvflow.Pointer(backing.ctypes.data, 64, device=device))


@on_npu
async def test_an_npu_that_is_not_there_is_an_error_with_acls_code(lab):
    near, [layer, _] = await lab.near(), Pool(NEAR, memory="npu").layers
    with pytest.raises(kvflow.DeviceError, match=r"npu:999.*107001"):
        near.engine.register_region("flat", kvflow.Pointer(layer.address, 64, device="npu:999"))


@pytest.mark.standin
async def test_the_callers_thread_stays_in_its_own_context(lab, stream):
    near = await lab.near()
    with acl.on(1):
        before = acl.current_context()
        cache = near.add_cache(memory="npu")
        await near.engine.copy_blocks(cache, cache, [0], [1], stream=stream)
        await near.engine.close()
        assert acl.current_context() == before


@pytest.mark.parametrize("staging", [0, "31MiB", "plenty"])
async def test_staging_needs_room_for_a_buffer_each_way(lab, staging):
    with pytest.raises(kvflow.InvalidArgumentError, match="staging"):
        await lab.near(staging=staging)
