"""Which objects are taken for a GPU's memory, the errors for those that cannot be, and the lazy start."""

import contextlib
import ctypes
import os
import threading
import types
import weakref

import numpy as np
import pytest
from support import (
    FAR,
    NEAR,
    REUSED,
    Pool,
    any_transport,
    cuda,
    moved,
    on_gpu,
    real,
    standin,
    started,
    still_pending,
)
from support.streams import Stream

import kvflow

pytestmark = [on_gpu, any_transport]


def cuda_array(pointer, **changes):
    interface = {"version": 3, "data": (pointer.address, False), "shape": pointer.shape, "typestr": "|u1"}
    return types.SimpleNamespace(__cuda_array_interface__=interface | changes, keeps=pointer)


class DLPack:
    """NumPy makes the capsule, of memory that it never touches. `working_on` is its library's stream."""

    working_on = None

    def __init__(self, pointer, kind=2):
        self._pointer, self._kind = pointer, kind

    def __dlpack_device__(self):
        return self._kind, real.device()

    def __dlpack__(self, *, stream=None, **options):
        assert stream != 0, "DLPack calls the default stream 1"
        if self.working_on:
            with cuda.on(real.device()):
                cuda.call("cuEventRecord", event := cuda.create("cuEventCreate", 0), self.working_on)
                cuda.call("cuStreamWaitEvent", stream or 1, event, 0)
                cuda.call("cuEventDestroy_v2", event)
        interface = cuda_array(self._pointer).__cuda_array_interface__
        return np.asarray(types.SimpleNamespace(__array_interface__=interface)).__dlpack__()


FORMS = {
    "pointer": lambda layer: layer,
    "detected": lambda layer: kvflow.Pointer(layer.address, layer.shape),
    "no-index": lambda layer: kvflow.Pointer(layer.address, layer.shape, device="cuda"),
    "dlpack": DLPack,
    "managed": lambda layer: DLPack(layer, 13),
    "array": cuda_array,
    "strided": lambda layer: cuda_array(layer, strides=(layer.shape[1], 1)),
}


@pytest.fixture
def other(lab):
    with contextlib.closing(Stream(cuda)) as stream:
        yield stream


@pytest.mark.parametrize("form", FORMS)
async def test_each_form_of_tensor_is_registered_and_stored(fleet, form):
    await fleet.node()
    store, near = await fleet.client()
    src, dst = Pool(FAR, layers=1, memory="cuda"), Pool(NEAR, layers=1, memory="cuda")
    [source], [destination] = (map(FORMS[form], pool.layers) for pool in (src, dst))
    assert await store.batch_put(["all"], [source]) == ["stored"]
    assert await store.batch_get(["all"], [destination]) == [True]
    assert dst.received() == moved(FAR, range(16), range(16))
    host = near.add_cache("host", seed=NEAR, layers=1, memory="ordinary")
    cache = near.engine.register_cache("gpu", [source])
    assert (await near.engine.copy_blocks(cache, host, [1], [2])).transport == "cuda"
    assert near.received("host") == moved(FAR, [1], [2])
    await near.engine.unregister(cache)


@pytest.mark.parametrize("form", ["dlpack", "array"])
@pytest.mark.parametrize("call", ["copy", "copy on a stream", "put_blocks", "batch_put"])
async def test_calls_come_after_the_stream_that_an_array_is_on_by_then(fleet, stream, other, call, form):
    await fleet.node()
    store, near = await fleet.client()
    pool, fresh = (Pool(seed, layers=1, memory="cuda") for seed in (NEAR, REUSED))
    array, host = FORMS[form](pool.layers[0]), near.add_cache(layers=1, memory="ordinary")
    cache = near.engine.register_cache("gpu", [array])
    array.working_on = vars(array).get("__cuda_array_interface__", {})["stream"] = stream.handle
    stream.hold()
    stream.copy(fresh, pool)
    calls = {
        "copy": lambda: near.engine.copy_blocks(cache, host, range(16), range(16)),
        "copy on a stream": lambda: near.engine.copy_blocks(cache, host, range(16), range(16), stream=other),
        "put_blocks": lambda: store.put_blocks(list(map(str, range(16))), cache, range(16)),
        "batch_put": lambda: store.batch_put(["all"], [array], stream=other),
    }
    moving = await started(calls[call]())
    assert await still_pending(moving)
    stream.release()
    await moving
    if call == "put_blocks":
        await store.get_blocks(list(map(str, range(16))), host, range(16))
    elif call == "batch_put":
        await store.batch_get(["all"], near.pool.layers)
    assert near.received() == moved(REUSED, range(16), range(16))


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"mask": object()}, "mask"),
        ({"strides": (1,)}, "strides"),
        ({"data": None}, "__cuda_array_interface__"),
        ({"data": (-1, False)}, "address"),
        ({"typestr": "what"}, "dtype"),
        ({"stream": "default"}, "stream"),
    ],
)
async def test_a_malformed_array_is_refused(lab, changes, error):
    near, [layer, _] = await lab.near(), Pool(NEAR, memory="cuda").layers
    with pytest.raises(kvflow.InvalidArgumentError, match=error):
        near.engine.register_cache("kv", [cuda_array(layer, **changes)])


@pytest.mark.parametrize("ending", ["unregister", "close"])
async def test_a_handle_does_not_keep_its_array_afterwards(lab, ending):
    near, array = await lab.near(), DLPack(Pool(NEAR, memory="cuda").layers[0])
    cache, array = near.engine.register_cache("kv", [array]), weakref.ref(array)
    assert array()
    await (near.engine.unregister(cache) if ending == "unregister" else near.engine.close())
    assert not array()


@pytest.mark.standin
async def test_other_threads_run_while_a_gpu_is_being_opened(lab):
    def register(side):
        def unblock():
            while not standin.gauge("blocked_calls"):
                os.sched_yield()
            standin.block("cuModuleLoadData", False)

        standin.block("cuModuleLoadData")
        (thread := threading.Thread(target=unblock)).start()
        side.add_cache()
        thread.join()
        return standin.take_violations()

    assert await (await lab.far()).run(register) == []


async def test_a_read_only_array_is_no_destination(lab):
    near, [layer, _] = await lab.near(), Pool(NEAR, memory="cuda").layers
    with pytest.raises(kvflow.InvalidArgumentError, match="read-only"):
        near.engine.register_cache("kv", [cuda_array(layer, data=(layer.address, True))], access="rw")


@pytest.mark.parametrize(
    "mistake", ["host", "pinned", "too long", "nowhere", pytest.param("other GPU", marks=pytest.mark.standin)]
)
async def test_an_address_that_is_not_on_the_named_gpu_is_refused(lab, mistake):
    near, host = await lab.near(), np.zeros(64, np.uint8)
    there = cuda.Allocation(
        64, real.device() ^ (mistake == "other GPU"), "pinned" if mistake == "pinned" else "plain"
    )
    address = {"host": host.ctypes.data, "nowhere": 1 << 20}.get(mistake, there.address)
    pointer = kvflow.Pointer(
        address, 1 << 42 if mistake == "too long" else 64, device=f"cuda:{real.device()}"
    )
    with pytest.raises(
        kvflow.InvalidArgumentError, match=r"not all on cuda:\d+: 0x\w+ (is no device's|lies on cuda:1)"
    ):
        near.engine.register_region("flat", pointer)


async def test_a_gpu_that_is_not_there_is_an_error_with_cudas_name_for_it(lab):
    near, [layer, _] = await lab.near(), Pool(NEAR, memory="cuda").layers
    with pytest.raises(kvflow.DeviceError, match=r"cuda:999.*CUDA_ERROR_INVALID_DEVICE"):
        near.engine.register_region("flat", kvflow.Pointer(layer.address, 64, device="cuda:999"))


def register_on_a_gpu(side):
    side.engine.register_region("gpu", kvflow.Pointer(1 << 40, 64, device="cuda:0"))


async def use_host_memory(side):
    ends = [side.engine.register_cache(name, [np.full((2, 8), len(name), np.uint8)]) for name in ("a", "bb")]
    await side.engine.copy_blocks(*ends, [0], [1])
    return kvflow.Pointer(np.zeros(8).ctypes.data, 8).device


@pytest.mark.standin
async def test_without_the_library_the_error_names_it(lab):
    def has_the_driver(side):
        try:
            return bool(ctypes.CDLL(cuda.NAME))
        except OSError:
            return False

    far = await lab.far()
    if await far.run(has_the_driver):
        pytest.skip("this machine has NVIDIA's driver")
    with pytest.raises(kvflow.DeviceError, match=r"needs libcuda\.so\.1.*driver"):
        await far.run(register_on_a_gpu)
    assert await far.run(use_host_memory) == "cpu"


@pytest.mark.standin
async def test_a_driver_that_is_too_old_is_named_and_leaves_host_memory_alone(lab):
    far = await lab.far()
    await far.do(lambda side: (cuda.load(), standin.configure(driver_version=11080)))
    assert await far.run(use_host_memory) == "cpu"
    with pytest.raises(kvflow.DeviceError, match="CUDA 12; install NVIDIA's driver 525"):
        await far.run(register_on_a_gpu)


async def test_host_memory_does_not_start_the_driver(lab):
    def is_started(side):
        return cuda.load().cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0

    far = await lab.far()
    assert not await far.run(is_started)
    assert await far.run(use_host_memory) == "cpu"
    assert not await far.run(is_started)
    await far.add_cache()
    assert await far.run(is_started)


@pytest.mark.standin
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_child_that_was_forked_too_late_is_told_why(lab):
    def fork_and_open(side):
        if not (pid := os.fork()):
            try:
                kvflow._native.StreamEvent(("cuda", 0), 0)
            except kvflow.DeviceError as error:
                os._exit(7 * ("forked child" in str(error)))
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    far = await lab.far()
    await far.add_cache()
    assert await far.run(fork_and_open) == 7


async def test_the_callers_thread_keeps_its_context_and_its_capture_mode(lab, stream):
    near, before = await lab.near(), cuda.current_context()
    cache = near.add_cache()
    await near.engine.copy_blocks(cache, cache, [0], [1], stream=stream)
    cuda.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode := ctypes.c_int(0)))
    assert (cuda.current_context(), mode.value) == (before, 0)
