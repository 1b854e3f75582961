"""Memory that is known only by address, and happens to touch other memory."""

import contextlib
import ctypes
import mmap

import numpy as np
import pytest
from support import any_transport, both_ways
from support.mappings import faulty
from support.memory import HostMemory, new_memory

from kvflow import blocking
from kvflow.compat.mooncake.store import MooncakeDistributedStore

from .hosts import NBYTES, FarHost, Host, pattern, process
from .stores import join, mooncake

HALF = NBYTES // 2


def ordinary_near(stack, wanted):
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    at, nbytes = ctypes.c_void_p(wanted), ctypes.c_size_t(HALF)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    given = libc.mmap(at, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
    stack.callback(libc.munmap, ctypes.c_void_p(given), nbytes)
    memory = HostMemory(0, np.uint8, "ordinary")
    memory.array = np.frombuffer((ctypes.c_char * HALF).from_address(given), np.uint8)
    return memory


@contextlib.contextmanager
def touching(kinds, contents):
    """Two allocations, such as "npu+pinned", with no byte between them. Each has half of `contents`."""
    lower, upper = kinds.split("+")
    with contextlib.ExitStack() as stack:
        made = []
        while not made or made[-1].address() != made[-2].address() + HALF:
            assert len(made) < 64, "no two allocations touch"
            made.append(new_memory(HALF, np.uint8, lower))
            end = made[-1].address() + HALF
            made.append(ordinary_near(stack, end) if upper == "ordinary" else new_memory(HALF, "u1", upper))
        for memory, half in zip(made[-2:], np.split(contents, 2), strict=True):
            memory.array[:] = half
            memory.upload()
        yield made[-2:]


def addresses(halves):
    return [half.address() for half in halves]


def bytes_of(halves):
    return np.concatenate([half.download() for half in halves])


@pytest.mark.standin
@any_transport
@both_ways
@pytest.mark.parametrize(
    ("kinds", "gap"), [("npu+npu", 0), ("npu+npu_other", 64), ("npu+ordinary", 0), ("pinned+npu", 64)]
)
async def test_a_batch_moves_pieces_of_two_allocations(lab, kinds, gap, way):
    near, far = lab._own(Host("memfabric", 1)), await FarHost.start(lab, "memfabric", 2, "npu")
    assert await far.register() == 0
    call = near.engine.batch_transfer_sync_write if way == "push" else near.engine.batch_transfer_sync_read
    theirs = [far.base, far.base + HALF]
    with touching(kinds, pattern(1)) as halves:
        assert call(far.name, addresses(halves), theirs, [HALF - gap, HALF]) == 0
        here, there = bytes_of(halves), await far.bytes()
    src, dst = (pattern(1), pattern(2)) if way == "push" else (pattern(2), pattern(1))
    expected = np.concatenate([src[: HALF - gap], dst[HALF - gap : HALF], src[HALF:]])
    assert np.array_equal(there if way == "push" else here, expected)


def put_and_get(side, kinds):
    with contextlib.closing(side.store) as store:
        with touching(kinds, pattern(1)) as halves:
            [put] = store.batch_put_from_multi_buffers(["key"], [addresses(halves)], [[HALF] * 2])
        with touching(kinds, pattern(2)) as halves:
            [got] = store.batch_get_into_multi_buffers(["key"], [addresses(halves)], [[HALF] * 2])
            return put, got, bytes_of(halves)


@pytest.mark.standin
@any_transport
@pytest.mark.parametrize("kinds", ["npu+npu", "npu+npu_other", "npu+ordinary"])
async def test_a_value_lies_in_two_allocations(fleet, kinds):
    member = await process(fleet.lab)
    await member.run(join, mooncake, fleet.url)
    put, got, found = await member.run(put_and_get, kinds)
    assert (put, got) == (0, NBYTES) and np.array_equal(found, pattern(1))


def join_with(side, capacity, options):
    """Mooncake's arguments cannot ask for RDMA within one host."""
    side.store = MooncakeDistributedStore()
    side.store._client.join(blocking.Engine(**options), "mooncake/default", capacity, None)


def get_beside_read_only_memory(side):
    page = mmap.PAGESIZE
    with faulty("partly-read-only", 512 * page) as writable, contextlib.closing(side.store) as store:
        read_only = writable + 256 * page
        assert store.register_buffer(writable, 256 * page) == store.register_buffer(read_only, page) == 0
        assert store.put("key", value := pattern(1, 256 * page).tobytes()) == 0
        assert store.get_into("key", writable, 256 * page) == len(value)
        assert ctypes.string_at(writable, len(value)) == value
        assert store.put_from("again", writable, len(value)) == 0
        assert store._client._member().engine.stats()["grants"] == 1  # So a NIC has it once.
        assert store.put_from("sevens", read_only, page) == 0 and store.get("sevens") == bytes([7]) * page


async def test_a_buffer_is_a_destination_beside_a_read_only_one(fleet):
    node, client = await process(fleet.lab), await process(fleet.lab)
    await node.run(join_with, 32 << 20, fleet.lab.options(registry=fleet.url))
    await client.run(join_with, 0, fleet.lab.options(registry=fleet.url))
    await client.run(get_beside_read_only_memory)
    await node.run(lambda side: side.store.close())
