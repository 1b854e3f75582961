"""Memory that an engine relies on cannot be moved, resized, closed or swapped for other memory."""

import contextlib
import copy
import mmap
import multiprocessing
import os
import pickle
import warnings

import numpy as np
import pytest
from support import any_transport, on_npu
from support.torch_device import import_torch_npu

import kvflow

SHAPE = 4, 1024


def through_a_pipe(torch, tensor):
    one, other = multiprocessing.Pipe()
    with one, other:
        one.send(tensor[0, :4])


def assign_data(torch, tensor):
    tensor.data = torch.ones_like(tensor)


RESIZES = {
    "resize_": lambda torch, tensor: tensor.resize_(5, 1024),
    "resize_-of-a-view": lambda torch, tensor: tensor[3].resize_(1025),
    "resize_as_": lambda torch, tensor: tensor.resize_as_(torch.empty(5, 1024, dtype=tensor.dtype)),
    "storage.resize_": lambda torch, tensor: tensor.untyped_storage().resize_(0),
    "set_": lambda torch, tensor: tensor.set_(torch.ones_like(tensor)),
    "set_-to-nothing": lambda torch, tensor: tensor.set_(),
    "data": assign_data,
}
MOVES = RESIZES | {
    "pipe": through_a_pipe,
    "share_memory_": lambda torch, tensor: tensor.share_memory_(),
    "share-by-name": lambda torch, tensor: tensor.untyped_storage()._share_filename_cpu_(),
}


class Exporter:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


ALIASES = {
    "itself": lambda torch, tensor: tensor,
    "view": lambda torch, tensor: tensor.view(-1),
    "numpy": lambda torch, tensor: tensor.numpy(),
    "dlpack": lambda torch, tensor: Exporter(tensor),
    "from_dlpack": lambda torch, tensor: torch.from_dlpack(tensor),
    "pointer": lambda torch, tensor: kvflow.Pointer(tensor.data_ptr(), SHAPE),
}


def sevens(torch):
    return torch.full(SHAPE, 7, dtype=torch.uint8)


@pytest.mark.parametrize("alias", ALIASES)
async def test_every_move_is_refused_and_a_peer_still_reaches_the_tensor(lab, torch, alias):
    owner, reader = await lab.near("owner", listen="127.0.0.1:0"), await lab.near("reader")
    tensor, copied = sevens(torch), np.zeros(SHAPE, np.uint8)
    owner.engine.register_region("flat", ALIASES[alias](torch, tensor), access="rw")
    for move in MOVES.values():
        with pytest.raises(RuntimeError, match="memory that kvflow is using"):
            move(torch, tensor)
        assert tensor.shape == SHAPE

    remote = await (await reader.engine.link(owner.engine.address)).region("flat")
    region, whole = reader.engine.register_region("flat", copied), [(0, 0, copied.nbytes)]
    tensor += 1
    await reader.engine.read(remote, region, whole)
    copied += 1
    await reader.engine.write(region, remote, whole)
    assert (tensor == 9).all()


@pytest.fixture
def engine():
    with kvflow.blocking.Engine() as engine:
        yield engine


@pytest.mark.parametrize("move", [name for name in MOVES if name not in ("pipe", "share-by-name")])
def test_a_tensor_is_free_again_after_its_last_registration(torch, engine, move):
    tensor = sevens(torch)
    with kvflow.blocking.Engine() as other:
        other.register_cache("kv", [tensor])
        engine.unregister(engine.register_cache("kv", [tensor]))
        with pytest.raises(RuntimeError, match="kvflow"):
            MOVES[move](torch, tensor)
        assert not tensor.untyped_storage().resizable()
    assert tensor.untyped_storage().resizable()
    MOVES[move](torch, tensor)


def test_torchs_own_code_cannot_grow_or_swap_it(torch, engine):
    tensor = sevens(torch)
    engine.register_cache("kv", [tensor])
    address = tensor.data_ptr()
    with pytest.raises(RuntimeError, match="not resizable"):
        torch.ones(8192, dtype=torch.uint8, out=tensor[0, :0])
    with pytest.raises(RuntimeError, match="Cannot swap"):
        torch.utils.swap_tensors(tensor, sevens(torch))
    assert tensor.data_ptr() == address and (tensor == 7).all()


def test_what_moves_nothing_is_allowed(torch, engine):
    module, shared = torch.nn.Linear(4, 4), sevens(torch).share_memory_()
    engine.register_cache("kv", [module.weight])
    engine.register_cache("shared", [shared])
    module.to(torch.float32)
    shared.resize_(2, 2048).share_memory_().set_(shared.untyped_storage(), 0, SHAPE)
    assert shared.untyped_storage()._share_fd_cpu_()[1] == shared.nbytes
    for twin in copy.deepcopy(shared), pickle.loads(pickle.dumps(shared)), shared.clone():
        assert (twin.resize_(5, 1024)[:4] == 7).all()


def test_other_tensors_behave_as_ever(torch, engine):
    engine.register_cache("kv", [sevens(torch)])
    for tensor in torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.nn.Parameter(torch.ones(2)):
        tensor.data = twice = tensor.data.clone()
        assert tensor.shape == twice.shape
    slab = np.zeros(4096, np.uint8)
    engine.register_region("slab", slab)  # As a program registers an allocator's whole segment.
    assert torch.from_numpy(slab[:64]).set_().numel() == 0


@pytest.mark.heavy
def test_compiled_code_needs_no_graph_break_for_the_guards(torch, engine):
    engine.register_cache("kv", [sevens(torch)])

    def model(tensor):
        tensor.data = tensor + 1
        return tensor.data

    assert torch.compile(model, backend="eager", fullgraph=True)(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.heavy
@pytest.mark.parametrize("move", ["resize_", "resize_as_", "set_", "share_memory_"])
def test_moves_are_refused_between_compiled_graphs(torch, engine, move):
    tensor = sevens(torch)
    engine.register_region("flat", ALIASES["pointer"](torch, tensor))
    with pytest.raises(RuntimeError, match="memory that kvflow is using"):
        torch.compile(MOVES[move], backend="eager")(torch, tensor)


def test_a_lazy_module_still_makes_its_parameters(torch, engine):
    engine.register_cache("kv", [sevens(torch)])
    assert torch.nn.LazyLinear(3).double()(torch.ones(4, dtype=torch.float64)).shape == (3,)


def test_a_subclass_sees_only_its_own_calls(torch, engine):
    handled, assigned = {torch._C.TensorBase.resize_: "handled"}, []

    class Mixin:
        def __setattr__(self, name, value):
            assigned.append(name)

    class Strict(torch.Tensor, Mixin):
        @classmethod
        def __torch_function__(cls, function, *_):
            return handled[function]

    engine.register_cache("kv", [sevens(torch)])
    tensor = torch.ones(2).as_subclass(Strict)
    tensor.note = 1
    assert (tensor.resize_(3), assigned) == ("handled", ["note"])
    assert pickle.loads(pickle.dumps(torch.Tensor.resize_))(torch.ones(2), 3).shape == (3,)


def test_an_array_that_was_taken_meanwhile_still_keeps_its_tensor_from_growing(torch, engine):
    tensor = sevens(torch)
    cache = engine.register_cache("kv", [tensor])
    array = np.asarray(tensor)
    engine.unregister(cache)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(1 << 20)
    assert (array == 7).all()


def test_a_forked_child_may_move_its_copy(torch, engine):
    tensor = sevens(torch)
    engine.register_cache("kv", [tensor])
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if not pid:
        try:
            os._exit(int(tensor.resize_(5, 1024)[0, 0]))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


def test_a_registration_that_failed_holds_nothing(torch, engine):
    tensor = sevens(torch)
    with contextlib.suppress(kvflow.InvalidArgumentError):
        engine.register_cache("kv", [tensor], access="all")
    engine.stats()  # The loop has let go of the call before it runs the next.
    assert tensor.untyped_storage().resizable()


def test_a_failed_call_that_only_a_cycle_keeps_does_not_stop_a_move(torch, engine):
    tensor = sevens(torch)
    cycle = [engine.submit(engine.register_cache, "kv", [tensor], access="all")]
    cycle.append(cycle)
    engine.stats()
    del cycle
    assert tensor.share_memory_().is_shared()


def test_a_tensor_that_wraps_others_is_refused(torch, engine):
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    for offset in 0, 1 << 20:
        tensor = torch.Tensor._make_wrapper_subclass(Wrapper, SHAPE, (1024, 1), offset)
        with pytest.raises(kvflow.InvalidArgumentError, match="Wrapper has no memory of its own"):
            engine.register_cache("kv", [tensor])


def test_a_tensor_that_has_lost_its_storage_is_refused(torch, engine):
    tensor = sevens(torch)
    tensor.untyped_storage().resize_(1024)
    with pytest.raises(kvflow.InvalidArgumentError, match="spans 4,096 bytes, but its storage holds 1,024"):
        engine.register_cache("kv", [tensor])


@pytest.mark.parametrize("alias", ["itself", "numpy", "pointer"])
async def test_a_stores_buffers_stay_put_from_the_call_to_its_end(torch, alias):
    async with kvflow.Engine() as engine, kvflow.Store(engine, capacity="1MiB") as store:
        source, destination = sevens(torch), torch.zeros(SHAPE, dtype=torch.uint8)
        for call, tensor in (store.batch_put, source), (store.batch_get, destination):
            pending = call(["key"], [ALIASES[alias](torch, tensor)])
            with pytest.raises(RuntimeError, match="kvflow"):
                tensor.share_memory_()
            await pending
            tensor.share_memory_()
        assert (destination == 7).all()


def test_a_blocking_stores_buffers_are_free_when_it_returns(torch, engine):
    with kvflow.blocking.Store(engine, capacity="1MiB") as store:
        for key in map(str, range(50)):
            tensor = sevens(torch)
            store.put(key, tensor)
            assert store.get(key) == bytes([7]) * tensor.resize_(5, 1024)[:4].numel()


def array_and_resize(_):
    array = np.zeros(4096, np.uint8)
    return array[8:], lambda: array.resize(1 << 20, refcheck=False)


def strided_and_resize(_):
    array = np.zeros(4096, np.uint8)
    return np.lib.stride_tricks.as_strided(array), lambda: array.resize(1 << 20, refcheck=False)


def array_over_bytearray(_):
    buffer = bytearray(4096)
    return np.ndarray(4096, np.uint8, buffer), buffer.clear


def array_over_mmap(_):
    pages = mmap.mmap(-1, 4096)
    return np.ndarray(4096, np.uint8, pages), pages.close


def memmap(folder):
    array = np.memmap(folder / "file", np.uint8, "w+", shape=4096)
    return array[8:], array._mmap.close


@pytest.mark.parametrize(
    "make", [array_and_resize, strided_and_resize, array_over_bytearray, array_over_mmap, memmap]
)
async def test_what_lies_under_an_array_cannot_be_resized_or_closed(make, tmp_path):
    array, free = make(tmp_path)
    async with kvflow.Engine() as engine, kvflow.Store(engine, capacity="1MiB") as store:
        region = engine.register_region("flat", array)
        with pytest.raises((ValueError, BufferError)):
            free()
        await engine.unregister(region)

        put = store.put("key", array)
        with pytest.raises((ValueError, BufferError)):
            free()
        await put
        free()


@on_npu
@any_transport
async def test_a_tensor_on_an_npu_cannot_move(lab, torch):
    def check(side):
        import torch

        tensor = torch.zeros(SHAPE, dtype=torch.uint8, device="npu")
        side.engine.register_cache("device", [tensor])
        for move in RESIZES.values():
            with pytest.raises(RuntimeError, match="memory that kvflow is using"):
                move(torch, tensor)
        torch.npu.synchronize()

    child = await lab.process(prepare=import_torch_npu)
    await child.start("far", **lab.options())
    await child.run(check)
