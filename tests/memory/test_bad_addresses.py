"""Memory that the host cannot read, or cannot write, is refused and never touched."""

import ctypes
import mmap
import resource
import types

import numpy as np
import pytest
from support.mappings import UNREADABLE, address_of, faulty

import kvflow

# Few pages are tried one by one, and many by their mappings.
sizes = pytest.mark.parametrize("nbytes", [3 * mmap.PAGESIZE, 64 * mmap.PAGESIZE, 4100 * mmap.PAGESIZE])


def as_array(address, nbytes):
    interface = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def as_dlpack(address, nbytes):
    array = as_array(address, nbytes)
    return types.SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)


def forms(address, nbytes):
    yield from (form(address, nbytes) for form in (kvflow.Pointer, as_array, as_dlpack))
    yield (ctypes.c_char * nbytes).from_address(address)


@pytest.fixture
def engine():
    with kvflow.blocking.Engine() as engine:
        yield engine


@pytest.fixture
def store(engine):
    with kvflow.blocking.Store(engine, capacity="32MiB") as store:
        yield store


@sizes
@pytest.mark.parametrize("kind", UNREADABLE)
def test_unreadable_memory_is_refused(engine, store, kind, nbytes):
    with faulty(kind, nbytes) as address:
        for memory in forms(address, nbytes):
            for call in engine.register_region, store.put:
                with pytest.raises(kvflow.InvalidArgumentError, match="the host cannot read 0x"):
                    call("name", memory)
        with pytest.raises(kvflow.InvalidArgumentError, match="the host cannot read 0x"):
            engine.register_cache("kv", [kvflow.Pointer(address + nbytes - 1, (nbytes, 1), strides=(-1, 1))])


@sizes
@pytest.mark.parametrize("kind", ["read-only", "partly-read-only"])
def test_read_only_memory_is_a_source_and_no_destination(engine, store, kind, nbytes):
    with faulty(kind, nbytes) as address:
        for memory in forms(address, nbytes):
            assert store.put("key", memory) and store.get("key") == bytes([7]) * nbytes
            with pytest.raises(kvflow.InvalidArgumentError, match="read-only"):
                store.batch_get(["key"], [memory])
            with pytest.raises(kvflow.InvalidArgumentError, match="read-only"):
                engine.register_region("open", memory, access="rw")
        cache = engine.register_cache("kv", [kvflow.Pointer(address, (2, nbytes // 2))])
        with pytest.raises(kvflow.InvalidArgumentError, match="read-only"):
            engine.copy_blocks(cache, cache, [0], [1])
        engine.unregister(cache)


def test_a_torch_tensor_over_such_memory_is_refused(engine, torch):
    nbytes = 3 * mmap.PAGESIZE
    with faulty("hole", nbytes) as address, pytest.raises(kvflow.InvalidArgumentError, match="cannot read"):
        engine.register_region("flat", torch.from_numpy(as_array(address, nbytes)))


def test_registering_tens_of_gibibytes_faults_next_to_nothing_in(engine):
    no_reserve = 0x4000
    with mmap.mmap(-1, 64 << 30, mmap.MAP_PRIVATE | no_reserve) as pages:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        region = engine.register_region("vast", kvflow.Pointer(address_of(pages), len(pages)), access="rw")
        assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 1000
        engine.unregister(region)
