"""Tests that pass although a child of theirs is at fault. Only test_sanitizers.py runs them."""

import contextlib
import ctypes

import numpy
from support import plain_tcp_only, started
from support.child import ChildGoneError

import kvflow

BLOCK_NBYTES = 128 << 10  # Too large to be copied on the spot.


async def in_a_child(lab, fault):
    child = await lab.far()
    with contextlib.suppress(ChildGoneError):
        await child.run(fault)
    await child.kill()


@plain_tcp_only
async def test_address(lab):
    async def copy_from_freed_memory(side):
        malloc, free = ctypes.CDLL(None).malloc, ctypes.CDLL(None).free
        malloc.restype = ctypes.c_void_p
        address = malloc(2 * BLOCK_NBYTES)
        cache = side.engine.register_cache(
            "freed", [kvflow.Pointer(address, (2, BLOCK_NBYTES), device="cpu")]
        )
        free(ctypes.c_void_p(address))
        await side.engine.copy_blocks(cache, cache, [0], [1])

    await in_a_child(lab, copy_from_freed_memory)


@plain_tcp_only
async def test_thread(lab):
    async def write_to_a_block_in_flight(side):
        blocks = numpy.zeros((2, BLOCK_NBYTES), "uint8")
        cache = side.engine.register_cache("shared", [blocks])
        for _ in range(50):
            copying = await started(side.engine.copy_blocks(cache, cache, [0], [1]))
            ctypes.memset(blocks[1].ctypes.data, 1, 64)
            await copying

    await in_a_child(lab, write_to_a_block_in_flight)
