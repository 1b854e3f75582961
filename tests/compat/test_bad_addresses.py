"""The layers give a code for an address that the host cannot use, and keep a tensor's memory in place."""

import contextlib
import mmap

import pytest
from support.mappings import UNREADABLE, faulty

from kvflow.compat.mooncake.engine import TransferEngine

from .stores import mooncake, registry

NBYTES = 3 * mmap.PAGESIZE
SEVENS = bytes([7]) * NBYTES


@pytest.fixture
def engines():
    """An engine, its peer's name, the address of a buffer there, and the peer."""
    near, far = TransferEngine(), TransferEngine()
    for engine in near, far:
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    yield near, f"127.0.0.1:{far.get_rpc_port()}", far.allocate_managed_buffer(NBYTES), far
    for engine in near, far:
        engine._opened.close()


@pytest.fixture(scope="module")
def store():
    with registry() as master, contextlib.closing(mooncake(master)) as store:
        assert store.put("held", bytes(NBYTES)) == 0
        yield store


@pytest.mark.parametrize("kind", UNREADABLE)
def test_unreadable_memory_gives_a_code(engines, store, kind):
    near, peer, there, _ = engines
    with faulty(kind, NBYTES) as address:
        assert near.register_memory(address, NBYTES) < 0
        assert near.transfer_sync_write(peer, address, there, NBYTES) < 0
        assert near.transfer_sync_read(peer, address, there, NBYTES) < 0
        assert near.write_bytes_to_buffer(address, SEVENS, NBYTES) < 0
        assert near.read_bytes_from_buffer(address, NBYTES) == b""
        assert store.register_buffer(address, NBYTES) < 0
        assert store.put_from("key", address, NBYTES) < 0
        assert store.get_into("held", address, NBYTES) < 0


@pytest.mark.parametrize("registered", [False, True])
def test_read_only_memory_is_a_source_and_no_destination(engines, store, registered):
    near, peer, there, far = engines
    with faulty("partly-read-only", NBYTES) as address:
        if registered:
            assert near.register_memory(address, NBYTES) == store.register_buffer(address, NBYTES) == 0
        assert near.transfer_sync_read(peer, address, there, NBYTES) < 0
        assert far.transfer_sync_write(f"127.0.0.1:{near.get_rpc_port()}", there, address, NBYTES) < 0
        assert near.write_bytes_to_buffer(address, bytes(NBYTES), NBYTES) < 0
        assert store.get_into("held", address, NBYTES) < 0

        assert near.transfer_sync_write(peer, address, there, NBYTES) == 0
        assert far.read_bytes_from_buffer(there, NBYTES) == SEVENS
        assert near.read_bytes_from_buffer(address, NBYTES) == SEVENS
        assert store.put_from(key := f"copy {registered}", address, NBYTES) == 0 and store.get(key) == SEVENS
        if registered:
            assert near.unregister_memory(address) == store.unregister_buffer(address) == 0


def test_a_tensor_that_is_registered_by_address_cannot_move(engines, store, torch):
    near = engines[0]
    for register, unregister in (
        (near.register_memory, near.unregister_memory),
        (store.register_buffer, store.unregister_buffer),
    ):
        tensor = torch.zeros(NBYTES, dtype=torch.uint8)
        assert register(tensor.data_ptr(), NBYTES) == 0
        with pytest.raises(RuntimeError, match="memory that kvflow is using"):
            tensor.share_memory_()
        assert unregister(tensor.data_ptr()) == 0
        tensor.share_memory_()


def test_a_batch_between_engines_of_one_process_writes_nothing_that_it_reads(engines):
    near, peer, there, far = engines
    here, spare = near.allocate_managed_buffer(NBYTES), far.allocate_managed_buffer(NBYTES)
    assert near.register_memory(there, NBYTES) == near.write_bytes_to_buffer(here, SEVENS, NBYTES) == 0
    assert near.batch_transfer_sync_write(peer, [here, there], [there, spare], [NBYTES] * 2) < 0
    assert near.read_bytes_from_buffer(there, NBYTES) == bytes(NBYTES)
