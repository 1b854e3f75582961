"""The kinds of memory that an engine accepts."""

import array
import ctypes
import mmap

import ml_dtypes
import numpy as np
import pytest
from support import FAR, NEAR, any_transport, both_sizes, moved, noise

import kvflow


class OnlyDLPack:
    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()


@pytest.fixture
async def neighbours(lab):
    """Two linked engines in this process, which spares a child the import of torch."""
    source, reader = await lab.near("source"), await lab.near("reader")
    await reader.engine.link(source.engine.address)

    async def pull(src, dst, src_blocks, dst_blocks):
        caches = (
            source.engine.register_cache("kv", [src], access="r"),
            reader.engine.register_cache("kv", [dst]),
        )
        try:
            await reader.engine.pull_blocks(await reader.peer.cache("kv"), caches[1], src_blocks, dst_blocks)
        finally:
            await source.engine.unregister(caches[0])
            await reader.engine.unregister(caches[1])

    return pull


def raw_blocks():
    """A source, a destination, and what the destination should be once block 3 has gone to block 1."""
    src, dst = noise(FAR, 1024).reshape(4, 256), noise(NEAR, 1024).reshape(4, 256)
    return src, dst, np.stack([dst[0], src[3], dst[2], dst[3]])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
async def test_every_torch_dtype_crosses_bit_for_bit(torch, neighbours):
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    assert {torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2} < dtypes
    for dtype in sorted(dtypes, key=str):
        if str(dtype).startswith(("torch.qint", "torch.quint")):
            continue  # a plain tensor cannot be viewed as a quantised one
        src, dst, expected = raw_blocks()
        await neighbours(torch.from_numpy(src).view(dtype), torch.from_numpy(dst).view(dtype), [3], [1])
        assert np.array_equal(dst, expected), dtype


async def test_every_numpy_dtype_crosses_bit_for_bit(neighbours):
    for dtype in [*"?bBhHiIqQefdFD", ">f4", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]:
        src, dst, expected = raw_blocks()
        await neighbours(src.view(dtype), dst.view(dtype), [3], [1])
        assert np.array_equal(dst, expected), dtype


@any_transport
@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn"])
async def test_a_dtype_is_the_same_in_torch_numpy_and_dlpack(torch, neighbours, name):
    for wrap in (lambda tensor: tensor, OnlyDLPack):
        src, dst, expected = raw_blocks()
        tensor = torch.from_numpy(src).view(getattr(torch, name))
        await neighbours(wrap(tensor), dst.view(getattr(ml_dtypes, name, name)), [3], [1])
        assert np.array_equal(dst, expected)


@any_transport
async def test_dtypes_of_one_size_are_not_confused(torch, neighbours):
    for first, second in [("bfloat16", "float16"), ("float8_e4m3fn", "float8_e5m2")]:
        src, dst = (torch.zeros(4, 8, dtype=getattr(torch, name)) for name in (first, second))
        with pytest.raises(
            kvflow.InvalidArgumentError, match=rf"\b{first}.*\b{second}|\b{second}.*\b{first}"
        ):
            await neighbours(src, dst, [0], [0])
    with pytest.raises(kvflow.InvalidArgumentError):
        await neighbours(np.zeros((4, 8), ">f4"), np.zeros((4, 8), "<f4"), [0], [0])


async def test_torch_views_and_parameters_are_used_in_place(torch, neighbours):
    src = torch.nn.Parameter(torch.arange(2 * 6 * 8, dtype=torch.bfloat16).reshape(2, 6, 8))
    dst = torch.zeros(8, 2, 7, dtype=torch.bfloat16)
    expected = dst.clone()
    expected[:, :, 1] = src.detach()[:, 5, :].T
    await neighbours(src.transpose(0, 1), dst.permute(2, 1, 0)[1:], [5], [0])
    assert torch.equal(dst, expected)


@any_transport
async def test_torch_tensors_without_plain_memory_are_refused(torch, lab):
    near = await lab.near()
    for tensor in (torch.zeros(4, 8, device="meta"), torch.zeros(4, 8).to_sparse()):
        with pytest.raises((kvflow.InvalidArgumentError, kvflow.DeviceError), match=r"meta|sparse"):
            near.engine.register_cache("kv", [tensor])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda blocks: OnlyDLPack(blocks[:, ::2]),
        lambda blocks: memoryview(blocks[:, ::2]),
        lambda blocks: kvflow.Pointer(blocks.ctypes.data, (4, 128), strides=(256, 2)),
    ],
    ids=["dlpack", "buffer", "pointer"],
)
async def test_strides_come_from_each_kind_of_tensor(neighbours, wrap):
    src, dst, _ = raw_blocks()
    expected = dst.copy()
    expected[1, ::2] = src[3, ::2]
    await neighbours(wrap(src), wrap(dst), [3], [1])
    assert np.array_equal(dst, expected)


@both_sizes
async def test_pointers_stand_for_memory_known_by_address(pair, block_nbytes):
    def register(side, **options):
        shape = (16, block_nbytes // 2)
        layers = [
            kvflow.Pointer(layer.ctypes.data, shape, "bfloat16", **options) for layer in side.pool.layers
        ]
        return side.engine.register_cache("raw", layers, access="rw")

    await pair.far.do(register)
    await pair.engine.pull_blocks(await pair.peer.cache("raw"), register(pair.near, device="cpu"), [15], [0])
    assert pair.pool.received() == moved(FAR, [15], [0])


@any_transport
async def test_impossible_pointers_are_refused(lab):
    near = await lab.near()
    backing = np.zeros(64)
    address = backing.ctypes.data
    for arguments in [
        (0, (4, 8)),
        (-8, (4, 8)),
        (address, (4, -8)),
        (address, (2**40, 2**40)),
        (address, (4,), "x"),
    ]:
        with pytest.raises(kvflow.InvalidArgumentError):
            near.engine.register_cache("raw", [kvflow.Pointer(*arguments)])


async def test_any_buffer_can_be_a_region(pair, torch):
    data = noise(FAR, 4096).tobytes()
    await pair.far.do(lambda side: side.engine.register_region("bytes", data, access="r"))
    remote = await pair.peer.region("bytes")
    tensor = torch.zeros(32, 64, dtype=torch.bfloat16)
    buffers = [bytearray(4096), array.array("d", bytes(4096)), mmap.mmap(-1, 4096), (ctypes.c_int * 1024)()]
    for buffer in [*buffers, np.zeros((8, 128), np.float32), tensor]:
        region = pair.engine.register_region("flat", buffer)
        await pair.engine.read(remote, region, [(0, 0, 4096)])
        await pair.engine.unregister(region)
        assert bytes(tensor.view(torch.uint8).numpy() if buffer is tensor else buffer) == data


@any_transport
async def test_a_registered_buffer_cannot_be_resized_under_the_engine(lab):
    near, buffer = await lab.near(), bytearray(64)
    region = near.engine.register_region("flat", buffer)
    with pytest.raises(BufferError):
        buffer.clear()
    await near.engine.unregister(region)
    buffer.clear()


@both_sizes
async def test_keys_and_values_may_differ_in_shape(pair, block_nbytes):
    def register(side):
        layers = [(layer[:, :64].reshape(16, 4, 16), layer[:, 64:]) for layer in side.pool.layers]
        return side.engine.register_cache("split", layers, access="rw")

    await pair.far.do(register)
    transfer = await pair.engine.pull_blocks(
        await pair.peer.cache("split"), register(pair.near), [3, 4], [1, 0]
    )
    assert pair.pool.received() == moved(FAR, [3, 4], [1, 0])
    assert transfer.nbytes == 4 * block_nbytes


@any_transport
async def test_empty_gives_aligned_memory_of_the_kind_that_its_dtype_names(torch, lab):
    tensor, ndarray = kvflow.empty((3, 5), torch.bfloat16), kvflow.empty(7, "float32")
    assert (type(tensor), tensor.shape, tensor.dtype) == (torch.Tensor, (3, 5), torch.bfloat16)
    assert (type(ndarray), ndarray.shape, ndarray.dtype) == (np.ndarray, (7,), np.float32)
    assert tensor.data_ptr() % 2**21 == ndarray.ctypes.data % 2**21 == 0
    assert kvflow.empty((0, 4), np.int8).shape == kvflow.empty((0, 4), torch.int8).shape == (0, 4)

    # A view is all that keeps the memory mapped.
    tensor, ndarray = tensor[1], ndarray[2:]
    tensor[:] = ndarray[:] = 2
    assert tensor.tolist() == ndarray.tolist() == [2] * 5


async def test_torch_tensors_from_empty_cross(torch, neighbours):
    src, dst = (kvflow.empty((4, 100_000), torch.bfloat16) for _ in range(2))
    src.copy_(torch.rand(src.shape, generator=torch.Generator().manual_seed(0)))
    await neighbours(src, dst, range(4), [3, 2, 1, 0])
    assert torch.equal(dst, src.flip(0))


@any_transport
async def test_empty_refuses_impossible_sizes(lab):
    with pytest.raises(kvflow.CapacityError):
        kvflow.empty((2**30, 2**20), "uint8")
    with pytest.raises(kvflow.InvalidArgumentError):
        kvflow.empty((4, -1), "uint8")
